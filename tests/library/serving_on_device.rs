//! Pages, packed sequences and partial results whose tables and tensors stay on the device.

use crate::device::{engine_gpu, prepare, submit, upload};
use crate::errors::assert_names;
use crate::support::Owned;
use crate::support::backends::{borrowed_gpu, kernels};
use crate::support::inputs::{FEATURES, normal, plain};
use crate::support::runs::{assert_close, assert_passes};
use attnscope::ndarray::{Array2, Axis, array};
use attnscope::{
    Attention, DType, DeviceTensor, Expected, Gpu, Inputs, Mask, Reference, Stats, Tensor, wgpu,
};

const PAGE: usize = 5;

fn causal() -> Attention {
    plain().mask(Mask::causal())
}

/// Three packed sequences with 12 rows between them, on a pool of 9 pages.
fn traffic(starts: [i32; 4], table: Array2<i32>, lengths: [i32; 3]) -> Owned {
    let [k, v] = [1, 2].map(|seed| normal(seed, &[9, 2, PAGE, FEATURES]));
    (Inputs::new(normal(0, &[4, 12, FEATURES]), k, v).query_starts(starts.to_vec()))
        .page_table(table)
        .key_lengths(lengths.to_vec())
}

fn overwrite(gpu: &Gpu, bound: &Inputs<DeviceTensor>, with: &Owned) {
    for name in ["query_starts", "page_table", "key_lengths"] {
        let (to, values) = (bound.get(name).unwrap(), with.get(name).unwrap());
        let bytes =
            Vec::from_iter(values.as_array::<i32>().unwrap().iter().flat_map(|x| x.to_le_bytes()));
        gpu.queue().write_buffer(to.buffer(), to.offset(), &bytes);
    }
}

#[test]
fn one_binding_serves_every_step_and_bad_tables_give_nan() {
    let table = || array![[8, 0, 3], [2, 2, -7], [5, 6, 1]];
    let good = [
        traffic([0, 9, 10, 11], table(), [14, 7, 3]),
        traffic([0, 0, 1, 12], table(), [0, 10, 15]),
    ];
    // The rows that must be NaN. In the others, the results are those of the first call.
    let bad = [
        (traffic([0, 9, 10, 11], table(), [14, 11, 3]), 9..10),
        (traffic([0, 9, 10, 11], array![[8, i32::MAX, 3], [2, 2, 0], [5, 6, 1]], [14, 7, 3]), 0..9),
        (traffic([0, 9, 10, 11], array![[8, 0, 3], [2, 2, 0], [9, 6, 1]], [14, 7, 3]), 10..11),
        (traffic([0, 10, 9, 11], table(), [14, 7, 3]), 0..12),
        (traffic([1, 9, 10, 11], table(), [14, 7, 3]), 0..12),
        (traffic([0, -1, i32::MIN, i32::MAX], table(), [i32::MAX, -1, 3]), 0..12),
    ];
    let first = causal().run(&Reference, &good[0]).unwrap().out::<f32>().unwrap().mapv(f64::from);
    for (name, gpu) in kernels(engine_gpu(), &causal(), &good[0]) {
        let inputs = upload(&gpu, &good[0]);
        let (plan, outputs, bound) = prepare(&gpu, &causal(), &inputs);
        let run = |values: &Owned| {
            overwrite(&gpu, &inputs, values);
            submit(&gpu, |encoder| {
                bound.record_in_pass(&mut encoder.begin_compute_pass(&Default::default()))
            });
            plan.read(&outputs).unwrap()
        };
        for (values, rows) in &bad {
            causal().run(&Reference, values).unwrap_err();
            let mut expected = first.clone();
            expected.slice_axis_mut(Axis(1), rows.clone().into()).fill(f64::NAN);
            assert_close(
                &format!("{name}, rows {rows:?}"),
                &run(values).get("out").unwrap(),
                &expected,
                1e-5,
            );
        }
        for values in &good {
            assert_passes(&name, &run(values), &Expected::strict(&causal(), values).unwrap());
        }
    }
}

#[test]
fn a_sequence_longer_than_promised_is_refused_or_nan() {
    let x = normal(0, &[1, 12, FEATURES]);
    let (inputs, attention) =
        (Inputs::new(&x, &x, &x).query_starts(vec![0, 4, 12]), causal().most_keys(7));
    assert_names(&attention.run(&Reference, &inputs).unwrap_err(), "most_keys", "7");
    let (plan, outputs, bound) = prepare(engine_gpu(), &attention, &upload(engine_gpu(), &inputs));
    engine_gpu().submit(&bound).unwrap();
    assert!(plan.read(&outputs).unwrap().out::<f32>().unwrap().iter().all(|x| x.is_nan()));
}

#[test]
fn a_pool_larger_than_a_binding_runs_in_parts() {
    let limits = wgpu::Limits { max_storage_buffer_binding_size: 16 << 10, ..Default::default() };
    let gpu = borrowed_gpu(limits);
    // Each has some 40 KiB, and the packed keys that much in one head.
    let [k, v] = [1, 2].map(|seed| normal(seed, &[64, 2, PAGE, FEATURES]));
    let table =
        Array2::from_shape_fn((2, 8), |(sequence, entry)| (37 * entry + 11 * sequence) as i32 % 64);
    let paged = (Inputs::new(normal(0, &[2, 2, 3, FEATURES]), k, v).page_table(table))
        .key_lengths(vec![40, 23]);
    let [k, v] = [1, 2].map(|seed| normal(seed, &[1, 640, FEATURES]));
    let packed = (Inputs::new(normal(0, &[2, 9, FEATURES]), k, v).query_starts(vec![0, 2, 3, 8]))
        .key_starts(vec![0, 300, 301, 630]);
    for (inputs, more) in [(paged, Stats::KEY_MASS | Stats::WEIGHTS), (packed, Stats::KEY_MASS)] {
        let attention = causal().stats(Stats::all().per_row() | more);
        let expected = Expected::strict(&attention, &inputs).unwrap();
        for (name, gpu) in kernels(&gpu, &attention, &inputs) {
            assert_passes(&name, &attention.run(&gpu, &inputs).unwrap(), &expected);
        }
    }
}

#[test]
fn scales_a_mask_and_a_bias_fit_the_default_eight_bindings() {
    let stored = |seed, dtype| Tensor::from(normal(seed, &[2, 40, 64]) * 20.0).cast(dtype);
    let inputs = Inputs::new(normal(0, &[2, 3, 64]), stored(1, DType::I8), stored(2, DType::FP8))
        .k_scale(normal(3, &[2, 40, 2]) / 20.0)
        .v_scale(normal(4, &[2, 1, 1]) / 20.0)
        .mask(normal(5, &[3, 40]).mapv(|x| x > -1.0))
        .bias(normal(6, &[40]));
    let output = plain().run(engine_gpu(), &inputs).unwrap();
    assert_passes("packed scales", &output, &Expected::strict(&plain(), &inputs).unwrap());
}

#[test]
fn a_shared_prefix_is_read_once_and_merged_with_each_sequences_own_keys() {
    let gpu = engine_gpu();
    // Three sequences of one query each share the first two pages.
    let whole = traffic([0, 1, 2, 3], array![[4, 5, 0], [4, 5, 7], [4, 5, 2]], [11, 15, 13]);
    let mut whole = whole.sink(normal(3, &[4]));
    whole.q = Some(normal(0, &[4, 3, FEATURES]).into());
    let attention =
        Attention::new().stats(Stats::ENTROPY | Stats::LSE | Stats::ARGMAX | Stats::SINK_MASS);

    let mut own = upload(gpu, &whole);
    own.page_table = own.page_table.map(|table| table.slice(1, 2..3).unwrap());
    let mut shared = own.clone().page_table(gpu.upload(array![[4, 5]]).unwrap());
    (shared.query_starts, shared.key_lengths) = (None, Some(gpu.upload(vec![10]).unwrap()));
    let (mut plans, mut partials) = (Vec::new(), Vec::new());
    for (inputs, first_key) in [(&shared, 0), (&own, 2 * PAGE)] {
        let plan = gpu.plan_partial(&attention, inputs, first_key, 3 * PAGE).unwrap();
        let outputs = plan.allocate_outputs().unwrap();
        gpu.submit(&plan.bind(inputs, &outputs).unwrap()).unwrap();
        partials.extend(outputs.partial);
        plans.push(plan);
    }

    let (finishing, merged) = (plans[1].finishing().unwrap(), plans[1].allocate_outputs().unwrap());
    gpu.submit(&plans[1].bind_merge(&partials, None, &merged).unwrap()).unwrap();
    let expected = Expected::strict(&attention, &whole).unwrap();
    for partials in [&partials[..], merged.partial.as_slice()] {
        let outputs = finishing.allocate_outputs().unwrap();
        gpu.submit(&finishing.bind_merge(partials, own.sink.as_ref(), &outputs).unwrap()).unwrap();
        assert_passes("merged", &finishing.read(&outputs).unwrap(), &expected);

        assert_names(&finishing.bind_merge(partials, None, &outputs).unwrap_err(), "sink", "none");
        let fewer_rows = [partials[0].slice(1, 0..2).unwrap()];
        assert_names(
            &finishing.bind_merge(&fewer_rows, None, &outputs).unwrap_err(),
            "partials",
            "[4, 2,",
        );
        assert_names(&finishing.bind(&own, &outputs).unwrap_err(), "plan", "finishing");
    }
}
