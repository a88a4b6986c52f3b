//! A forward plan that saves, then a backward plan, on a caller's device with the default limits.

use super::both_operations;
use crate::device::{buffer, engine_gpu, prepare, submit, upload};
use crate::one_buffer::{FILLER, bytes_of, first_stray_byte, place};
use crate::support::backends::kernels;
use crate::support::gradients::{keeping_gradients, with_gradients};
use crate::support::inputs::{Shape, every_option, normal};
use crate::support::runs::{assert_passes, assert_same_bits};
use attnscope::{DType, DeviceTensor, Expected, Gpu, Inputs, Layout, Mask, Output, Outputs};

/// What two plans give, with each output wherever `allocate` puts it.
fn forward_then_backward(
    gpu: &Gpu,
    inputs: &Inputs<DeviceTensor>,
    mut allocate: impl FnMut(Layout) -> DeviceTensor,
) -> [Output; 2] {
    let mut run = |attn, inputs: &Inputs<DeviceTensor>| {
        let plan = gpu.plan(&attn, inputs).unwrap();
        let (x, mut y) = (plan.output_layouts(), Outputs::default());
        [y.out, y.stats, y.weights, y.saved] =
            [x.out, x.stats, x.weights, x.saved].map(|layout| layout.map(&mut allocate));
        [y.d_q, y.d_k, y.d_v, y.d_scores, y.d_sink, y.d_temperature] =
            [x.d_q, x.d_k, x.d_v, x.d_scores, x.d_sink, x.d_temperature]
                .map(|layout| layout.map(&mut allocate));
        let bound = plan.bind(inputs, &y).unwrap();
        // Twice, since nothing may add to what an earlier run left.
        submit(gpu, |encoder| (0..2).for_each(|_| bound.record(encoder)));
        (plan.read(&y).unwrap(), y.saved)
    };
    let (results, saved) = run(every_option().save_for_backward(), &keeping_gradients(inputs, &[]));
    let (gradients, _) = run(every_option(), &inputs.clone().saved(saved.unwrap()));
    [results, gradients]
}

/// A tensor that holds NaN, and at rank 4 is stored with its tokens before its heads.
fn token_major_garbage(gpu: &Gpu, layout: Layout) -> DeviceTensor {
    let mut axes: Vec<_> = (0..layout.shape().len()).collect();
    if axes.len() == 4 {
        axes.swap(1, 2);
    }
    let stored = Layout::new(layout.dtype(), layout.permute(&axes).unwrap().shape());
    let own = buffer(gpu, stored.bytes().max(1).next_multiple_of(4));
    gpu.queue().write_buffer(&own, 0, &vec![FILLER; own.size() as usize]);
    DeviceTensor::new(own, 0, stored).unwrap().permute(&axes).unwrap()
}

#[test]
fn two_plans_into_strided_garbage_give_the_bits_of_one_call() {
    for (queries, keys) in [(131, 203), (2, 4201), (2201, 7), (3, 0), (0, 3)] {
        for host in both_operations(Shape::new(queries, keys).batch(2).heads(4, 2)) {
            let host = host.temperature(normal(1, &[4, 1]).mapv(|x| 0.7 + x.abs()));
            let expected = Expected::strict(&every_option(), &host).unwrap();
            for (name, gpu) in kernels(engine_gpu(), &every_option(), &host) {
                let label = format!("{name}, {queries} queries, {keys} keys");
                let at_once = every_option().run(&gpu, &host).unwrap();
                assert_passes(&label, &at_once, &expected);

                let garbage = |layout| token_major_garbage(&gpu, layout);
                let [results, gradients] =
                    forward_then_backward(&gpu, &upload(&gpu, &host), garbage);
                assert!(gradients.iter().all(|(name, _)| name.starts_with("d_")), "{label}");
                for (result, once) in at_once.iter() {
                    let apart = gradients.get(result).or(results.get(result)).expect(result);
                    let [apart, once] = [apart, once].map(|x| x.to_f32().mapv(f32::to_bits));
                    assert!(apart == once, "{label}: the bits of `{result}` differ");
                }
            }
        }
    }
}

#[test]
fn one_plan_gives_results_and_gradients_in_submissions_of_its_own() {
    let attn = every_option().mask(Mask::causal());
    for host in both_operations(Shape::new(2, 4201).heads(4, 2)) {
        for (name, gpu) in kernels(engine_gpu(), &attn, &host) {
            let (plan, outputs, bound) = prepare(&gpu, &attn, &upload(&gpu, &host));
            for step in 0..bound.steps() {
                submit(&gpu, |encoder| bound.record_steps(step..step + 1, encoder).unwrap());
            }
            assert_same_bits(&name, &plan.read(&outputs).unwrap(), &attn.run(&gpu, &host).unwrap());
        }
    }
}

/// Layers of one shape share their plans, and so the scratch memory of each.
#[test]
fn two_layers_go_forward_and_back_through_one_pair_of_plans() {
    let (attn, shape) = (every_option(), Shape::new(37, 71).heads(4, 2));
    let hosts = [1, 2].map(|seed| with_gradients(shape.seed(seed).every_tensor()));
    for (name, gpu) in kernels(engine_gpu(), &attn, &hosts[0]) {
        let mut layers = hosts.each_ref().map(|host| upload(&gpu, host));
        let saving = attn.clone().save_for_backward();
        let forward = gpu.plan(&saving, &keeping_gradients(&layers[0], &[])).unwrap();
        let mut passes = Vec::new();
        for layer in &mut layers {
            let results = forward.allocate_outputs().unwrap();
            passes.push(forward.bind(&keeping_gradients(layer, &[]), &results).unwrap());
            layer.saved = results.saved;
        }
        let backward = gpu.plan(&attn, &layers[0]).unwrap();
        let gradients = [0, 1].map(|_| backward.allocate_outputs().unwrap());
        passes.extend([1, 0].map(|at| backward.bind(&layers[at], &gradients[at]).unwrap()));
        submit(&gpu, |encoder| passes.iter().for_each(|pass| pass.record(encoder)));
        for (host, gradients) in hosts.iter().zip(&gradients) {
            let expected = Expected::strict(&attn, host).unwrap();
            assert_passes(&name, &backward.read(gradients).unwrap(), &expected);
        }
    }
}

/// In f16 at odd offsets, the first and last elements of a gradient share words with neighbours.
#[test]
fn everything_in_one_buffer_leaves_the_rest_of_it_untouched() {
    const POOL_BYTES: usize = 1 << 20;
    let shape = Shape::new(37, 71).batch(2).heads(3, 1);
    let [attention, _] = both_operations(shape.features(8, 5).dtype(DType::F16));
    let [_, softmax] = both_operations(shape);
    for host in [attention, softmax] {
        let expected = Expected::strict(&every_option(), &host).unwrap();
        for (name, gpu) in kernels(engine_gpu(), &every_option(), &host) {
            let pool = buffer(&gpu, POOL_BYTES as u64);
            let (mut before, mut end, mut written) = (vec![FILLER; POOL_BYTES], 0, Vec::new());
            let at = |start, layout| DeviceTensor::new(pool.clone(), start as u64, layout).unwrap();
            let inputs = host.map(|tensor| {
                let range = place(&mut end, &tensor.layout());
                before[range.clone()].copy_from_slice(&bytes_of(tensor));
                at(range.start, tensor.layout())
            });
            gpu.queue().write_buffer(&pool, 0, &before);
            let outputs = forward_then_backward(&gpu, &inputs, |layout| {
                let range = place(&mut end, &layout);
                written.push(range.clone());
                at(range.start, layout)
            });
            outputs.iter().for_each(|output| assert_passes(&name, output, &expected));
            let stray = first_stray_byte(&gpu, &pool, &before, &written);
            assert_eq!(stray, None, "{name} wrote outside {written:?}");
        }
    }
}
