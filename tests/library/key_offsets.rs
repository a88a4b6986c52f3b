//! Keys that share a large offset cost no accuracy. Centring adds four features, so with 12 the GPU
//! runs the shaders of other tests.

use crate::support::Owned;
use crate::support::backends::default_backends;
use crate::support::inputs::{Shape, WITH_WEIGHTS, normal, plain, shard};
use crate::support::runs::{assert_close, assert_passes, assert_same_bits};
use attnscope::ndarray::{Array2, ArrayD, Axis, s};
use attnscope::{
    Attention, Backend, Cpu, DType, Expected, Inputs, Mask, Measure, Reference, Stats, Tensor,
    finish, merge,
};

const TOKENS: usize = 96;
const FEATURES: usize = 12;

fn offset(seed: u64) -> ArrayD<f32> {
    normal(seed, &[FEATURES]) * 3000.0
}

fn shape() -> Shape {
    Shape::new(TOKENS, TOKENS).batch(2).heads(4, 2).features(FEATURES, 16)
}

fn edit(tensor: &mut Option<Tensor<'static>>, change: impl FnOnce(&mut ArrayD<f32>)) {
    let mut values = tensor.as_ref().unwrap().to_f32();
    change(&mut values);
    *tensor = Some(values.into());
}

/// Logits of about 10,000 that differ by about 1. The first key is unlike the rest.
fn with_offset(mut inputs: Owned) -> Owned {
    edit(&mut inputs.k, |k| {
        let mut rest = k.slice_axis_mut(Axis(2), (1..).into());
        rest += &offset(20);
    });
    inputs
}

/// The offset adds so little to every third row's logits that a sink or the first key competes.
fn with_close_rows(mut inputs: Owned) -> Owned {
    let offset = offset(20).into_dimensionality().unwrap();
    edit(&mut inputs.q, |q| {
        for mut q in q.rows_mut().into_iter().step_by(3) {
            let along: f32 =
                q.dot::<attnscope::ndarray::Array1<f32>>(&offset) / offset.dot(&offset);
            q.scaled_add(-along, &offset);
        }
    });
    inputs
}

#[track_caller]
fn assert_accurate_on(backend: &dyn Backend, attn: &Attention, inputs: &Owned) {
    let output = attn.run(backend, inputs).unwrap();
    assert_passes(
        &format!("{backend:?}, {attn:?}"),
        &output,
        &Expected::strict(attn, inputs).unwrap(),
    );
}

#[test]
fn every_backend_keeps_the_accuracy_table() {
    let inputs = with_close_rows(with_offset(shape().qkv()));
    for (_, backend) in default_backends() {
        for attn in [plain(), plain().mask(Mask::causal().window(20).keep_first(2)).softmax_1()] {
            assert_accurate_on(&*backend, &attn, &inputs);
        }
    }
}

#[test]
fn so_does_every_option_statistic_and_gradient() {
    let attn = Attention::new().mask(Mask::causal().window(50)).scale(0.3).stats(Stats::all());
    let inputs = with_close_rows(with_offset(shape().every_tensor()))
        .d_out(normal(21, &[2, 4, TOKENS, 16]))
        .d_entropy(normal(22, &[TOKENS]));
    let mut without_sink = inputs.clone().temperature(normal(23, &[4, 1]).mapv(f32::cosh));
    without_sink.sink = None;
    for inputs in [inputs, without_sink] {
        assert_accurate_on(&Cpu, &attn, &inputs);
        assert_accurate_on(&Cpu, &attn.clone().softcap(5.0), &inputs);
        assert_accurate_on(&Cpu, &attn, &inputs.d_lse(normal(24, &[4, TOKENS])));
    }
}

#[test]
fn half_types_and_the_largest_head_keep_it() {
    let attn = plain().mask(Mask::causal());
    let inputs = with_offset(shape().qkv()).d_out(normal(21, &[2, 4, TOKENS, 16]));
    assert_accurate_on(&Cpu, &attn, &inputs.map(|tensor| tensor.cast(DType::F16)));

    let k = normal(25, &[40, 512]) + normal(26, &[512]) * 3000.0;
    assert_accurate_on(&Cpu, &attn, &Inputs::from_qk(normal(27, &[40, 512]), k));
}

#[test]
fn each_document_may_have_an_offset_of_its_own() {
    let mut inputs = shape().qkv();
    edit(&mut inputs.k, |k| {
        for (document, mut keys) in k.axis_chunks_iter_mut(Axis(2), 16).enumerate().skip(1) {
            keys += &(offset(document as u64 / 2) * (1.0 + document as f32 / 50.0));
        }
    });
    let same = Array2::from_shape_fn((TOKENS, TOKENS), |(i, j)| i / 16 == j / 16);
    let attn = Attention::new().stats(WITH_WEIGHTS);
    assert_accurate_on(&Cpu, &attn, &inputs.clone().mask(same.clone()));
    assert_accurate_on(&Cpu, &attn, &inputs.bias(same.mapv(|same| if same { 0f32 } else { -1e4 })));
}

#[test]
fn hidden_keys_have_no_effect() {
    let is_real = |key: usize| (30..50).contains(&key);
    let clean = with_offset(shape().qkv()).mask(Vec::from_iter((0..TOKENS).map(is_real)));
    assert_accurate_on(&Cpu, &plain(), &clean);
    let expected = plain().run(&Cpu, &clean).unwrap();
    for fill in [0.0, f32::NAN, 1e30, -7e3] {
        let mut inputs = clean.clone();
        edit(&mut inputs.k, |k| {
            k.slice_mut(s![.., .., ..30, ..]).fill(fill);
            k.slice_mut(s![.., .., 50.., ..]).fill(fill);
        });
        assert_same_bits(&format!("{fill}"), &plain().run(&Cpu, &inputs).unwrap(), &expected);
    }
}

#[test]
fn the_future_does_not_harm_earlier_rows() {
    let (attn, clean) = (plain().mask(Mask::causal()), with_offset(shape().qkv()));
    let early = |tensor: Tensor<'_>| tensor.slice(2, 0..40).unwrap().into_owned();
    let entropy = |backend: &dyn Backend, inputs: &Owned| {
        early(attn.run(backend, inputs).unwrap().get("entropy").unwrap())
    };
    let expected = entropy(&Reference, &clean).to_f32().mapv(f64::from);
    for factor in [f32::NAN, 1e30, 1e9, -1.0, 0.0] {
        let mut inputs = clean.clone();
        edit(&mut inputs.k, |k| k.slice_mut(s![.., .., 40.., ..]).mapv_inplace(|x| x * factor));
        assert_close(&format!("{factor}"), &entropy(&Cpu, &inputs), &expected, 1e-5);
    }
}

#[test]
fn measures_and_a_target_entropy_keep_it() {
    let (attn, inputs) = (plain().mask(Mask::causal()), with_offset(shape().qk()));
    for measure in [
        Measure::Weights { heads: 1..3, queries: 40..60 },
        Measure::PooledWeights { rows: 48, columns: 48 },
        Measure::TotalVariation(Attention::new().mask(Mask::causal().window(30)).temperature(2.0)),
    ] {
        let expected = attn.measure(&Reference, &inputs, &measure).unwrap().mapv(f64::from);
        let found = attn.measure(&Cpu, &inputs, &measure).unwrap();
        assert_close(&format!("{measure:?}"), &found.into(), &expected, 1e-5);
    }

    let solved = attn.solve_temperature(&Cpu, &inputs, 1.0).unwrap();
    let exact = attn.run(&Reference, &inputs.temperature(solved.temperature)).unwrap();
    assert_close(
        "entropy",
        &solved.entropy.into(),
        &exact.entropy().unwrap().mapv(f64::from),
        3e-5,
    );
}

#[test]
fn partial_results_keep_it() {
    let inputs = with_close_rows(with_offset(shape().qkv()));
    for attn in [plain().mask(Mask::causal()), plain().softmax_1().temperature(0.8)] {
        let parts = [0..1, 1..40, 40..TOKENS].map(|keys| {
            attn.partial(&Cpu, &shard(&inputs, keys.clone()), keys.start, TOKENS).unwrap()
        });
        let joined = [parts[2].clone(), merge(&Cpu, &parts[..2]).unwrap()];
        let expected = Expected::strict(&attn, &inputs).unwrap();
        assert_passes(&format!("{attn:?}"), &finish(&Cpu, &joined).unwrap(), &expected);
    }
}

#[test]
fn an_ordinary_request_keeps_its_bits_beside_a_centred_one() {
    let batch = [shape().qkv(), with_offset(shape().qkv())];
    let outputs = plain().run_batch(&Cpu, &batch).unwrap();
    assert_same_bits("ordinary", &outputs[0], &plain().run(&Cpu, &batch[0]).unwrap());
    assert_passes("centred", &outputs[1], &Expected::strict(&plain(), &batch[1]).unwrap());
}

/// Its first pass is too large to be left to the CPU.
#[test]
fn a_large_call_keeps_it_on_the_gpu() {
    let (queries, keys) = (32, 300_000);
    let inputs = with_offset(Shape::new(queries, keys).features(FEATURES, 16).qkv());
    let entropy = |backend: &dyn Backend, inputs: &Inputs<Tensor<'_>>| {
        plain().run(backend, inputs).unwrap().entropy().unwrap().to_owned()
    };
    // With the first key hidden, the offset can be taken off beforehand. That subtraction is exact.
    let mut inputs = shard(&inputs, 1..keys).map(|tensor| tensor.clone().into_owned());
    edit(&mut inputs.q, |q| *q *= 4.0);
    let found = entropy(crate::support::backends::gpu(), &inputs);
    edit(&mut inputs.k, |k| *k -= &offset(20));
    assert_close("entropy", &found.into(), &entropy(&Cpu, &inputs).mapv(f64::from), 1e-5);
}

#[test]
fn keys_that_no_row_sees_play_no_part_however_they_lie_among_the_rest() {
    let is_seen = |key: usize| key % 5 == 3;
    let mut inputs = with_offset(shape().qkv()).mask(Vec::from_iter((0..TOKENS).map(is_seen)));
    let before = plain().run(&Cpu, &inputs).unwrap();
    edit(&mut inputs.k, |k| {
        k.indexed_iter_mut().filter(|(at, _)| !is_seen(at[2])).for_each(|(_, x)| *x = 0.0)
    });
    assert_accurate_on(&Cpu, &plain(), &inputs);
    assert_same_bits("hidden keys", &plain().run(&Cpu, &inputs).unwrap(), &before);
}

#[test]
fn an_offset_in_a_fifth_of_a_text_is_found() {
    let mut inputs = shape().qkv();
    edit(&mut inputs.k, |k| {
        let mut part = k.slice_axis_mut(Axis(2), (73..93).into());
        part += &offset(20);
    });
    assert_accurate_on(&Cpu, &plain().mask(Mask::causal()), &inputs);
}
