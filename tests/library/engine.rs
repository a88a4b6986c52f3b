//! Plan, bind and record on a caller's own device.

use crate::device::{buffer, engine_gpu, prepare, submit, upload};
use crate::errors::assert_names;
use crate::support::backends::kernels;
use crate::support::inputs::{FEATURES, Shape, every_option, normal, plain};
use crate::support::runs::{assert_passes, assert_same_bits};
use attnscope::{DType, DeviceTensor, Error, Expected, Inputs, Layout, Mask, Tensor};

#[test]
fn every_option_at_once_fits_the_default_limits() {
    let attn = every_option();
    let (tiled, split) =
        (Shape::new(131, 203).batch(2).heads(4, 2), Shape::new(2, 9000).heads(4, 2));
    for inputs in [
        tiled.every_tensor(),
        split.every_tensor(),
        Shape::new(9, 40).features(512, 512).every_tensor(),
        tiled.with_every_tensor(tiled.scores()),
        split.with_every_tensor(split.scores()),
    ] {
        let expected = Expected::strict(&attn, &inputs).unwrap();
        for (name, gpu) in kernels(engine_gpu(), &attn, &inputs) {
            let (plan, outputs, bound) = prepare(&gpu, &attn, &upload(&gpu, &inputs));
            submit(&gpu, |encoder| bound.record(encoder));
            assert_passes(&name, &plan.read(&outputs).unwrap(), &expected);
        }
    }
}

#[test]
fn layers_in_one_encoder_feed_each_other_and_keep_their_own_options() {
    let host = Shape::new(3, 600).heads(4, 2).qkv();
    for (name, gpu) in kernels(engine_gpu(), &plain(), &host) {
        let mut inputs = upload(&gpu, &host);
        let mut layers = Vec::new();
        for layer in 1..=12 {
            let attn = plain()
                .temperature(0.5 + layer as f32 / 8.0)
                .mask(Mask::causal().window(50 * layer));
            let (plan, outputs, bound) = prepare(&gpu, &attn, &inputs);
            inputs.q = outputs.out.clone();
            layers.push((attn, plan, outputs, bound));
        }
        submit(&gpu, |encoder| layers.iter().for_each(|(.., bound)| bound.record(encoder)));

        let mut host = host.clone();
        for (attn, plan, outputs, _) in &layers {
            let output = plan.read(outputs).unwrap();
            assert_passes(
                &format!("{name}, {attn:?}"),
                &output,
                &Expected::strict(attn, &host).unwrap(),
            );
            host.q = output.get("out").map(Tensor::into_owned);
        }
    }
}

#[test]
fn steps_in_submissions_of_their_own_give_the_same_bits() {
    let (attn, host) =
        (every_option().mask(Mask::causal()), Shape::new(2, 9000).heads(4, 2).every_tensor());
    for (name, gpu) in kernels(engine_gpu(), &attn, &host) {
        let inputs = upload(&gpu, &host);
        let (plan, at_once, bound) = prepare(&gpu, &attn, &inputs);
        submit(&gpu, |encoder| bound.record(encoder));

        let (_, stepwise, bound) = prepare(&gpu, &attn, &inputs);
        assert!(bound.steps() > 1, "{name}");
        for step in 0..bound.steps() {
            submit(&gpu, |encoder| bound.record_steps(step..step + 1, encoder).unwrap());
        }
        assert_same_bits(&name, &plan.read(&stepwise).unwrap(), &plan.read(&at_once).unwrap());
        submit(&gpu, |encoder| {
            let past_the_end = bound.record_steps(0..bound.steps() + 1, encoder);
            assert!(
                matches!(past_the_end, Err(Error::Argument { .. })),
                "{name}: {past_the_end:?}"
            );
        });
    }
}

#[test]
fn one_binding_follows_key_lengths_that_change_on_the_device() {
    let attn = every_option().mask(Mask::causal());
    let host = Shape::new(1, 1100).batch(2).heads(4, 2).every_tensor();
    for (name, gpu) in kernels(engine_gpu(), &attn, &host) {
        let lengths_buffer = buffer(&gpu, 8);
        let on_device =
            DeviceTensor::new(lengths_buffer.clone(), 0, Layout::new(DType::I32, &[2])).unwrap();
        let (plan, outputs, bound) =
            prepare(&gpu, &attn, &upload(&gpu, &host).key_lengths(on_device));
        // Shrinking too: nothing of an earlier submission may be left in the results.
        for lengths in [[1i32, 513], [1100, 1099], [129, 0]] {
            gpu.queue().write_buffer(&lengths_buffer, 0, bytemuck::cast_slice(&lengths));
            submit(&gpu, |encoder| bound.record(encoder));
            let host = host.clone().key_lengths(lengths.to_vec());
            let expected = Expected::strict(&attn, &host).unwrap();
            assert_passes(
                &format!("{name}, {lengths:?}"),
                &plan.read(&outputs).unwrap(),
                &expected,
            );
        }
    }
}

#[test]
fn slices_of_a_token_major_cache_are_read_and_written_in_place() {
    let (attn, axes) = (plain().mask(Mask::causal()), [0, 2, 1, 3]);
    let stored = |seed, heads| Tensor::from(normal(seed, &[2, 100, heads, FEATURES]));
    let caches = Inputs::<Tensor>::new(stored(1, 4), stored(2, 2), stored(3, 2));
    let tokens = |name| if name == "q" { 61..70 } else { 3..70 };
    let host = caches.try_map(|name, x| x.view().slice(1, tokens(name))?.permute(&axes)).unwrap();
    let expected = Expected::strict(&attn, &host).unwrap();
    for (name, gpu) in kernels(engine_gpu(), &attn, &host) {
        let whole = upload(&gpu, &caches);
        let inputs = whole.try_map(|name, x| x.slice(1, tokens(name))?.permute(&axes)).unwrap();
        let plan = gpu.plan(&attn, &inputs).unwrap();
        let token_major = gpu.zeros(Layout::new(DType::F32, &[2, 9, 4, FEATURES])).unwrap();
        let mut outputs = plan.allocate_outputs().unwrap();
        outputs.out = Some(token_major.permute(&axes).unwrap());
        let bound = plan.bind(&inputs, &outputs).unwrap();
        submit(&gpu, |encoder| bound.record(encoder));

        let out = gpu.download(&token_major).unwrap().permute(&axes).unwrap();
        let validation = expected.check([("out", out)]).unwrap();
        assert!(validation.passed(), "{name}\n{validation}");
    }
}

#[test]
fn binding_tensors_other_than_those_planned_is_an_error() {
    let (gpu, shape) = (engine_gpu(), Shape::new(3, 5));
    let inputs = upload(gpu, &shape.qkv());
    let (plan, outputs, _) = prepare(gpu, &plain(), &inputs);
    let error = |inputs, outputs| plan.bind(inputs, outputs).expect_err("an error");

    let longer = upload(gpu, &Shape::new(3, 6).qkv());
    assert_names(&error(&longer, &outputs), "k", "[1, 1, 6, 16]");
    let masked = upload(gpu, &shape.qkv().mask(vec![true]));
    assert_names(&error(&masked, &outputs), "mask", "");
    let without_v = upload(gpu, &shape.qk());
    assert_names(&error(&without_v, &outputs), "v", "");
    let mut without_out = plan.allocate_outputs().unwrap();
    without_out.out = None;
    assert_names(&error(&inputs, &without_out), "out", "");
}

#[test]
fn a_tensor_must_lie_within_its_buffer_on_a_whole_element() {
    let tensor =
        |offset| DeviceTensor::new(buffer(engine_gpu(), 64), offset, Layout::new(DType::F32, &[8]));
    assert!(tensor(32).is_ok());
    for offset in [2, 36, u64::MAX - 3] {
        assert!(matches!(tensor(offset), Err(Error::Argument { .. })), "offset {offset}");
    }
}

#[test]
fn requests_of_a_batch_may_not_write_over_each_other() {
    let gpu = engine_gpu();
    let mut inputs = [0, 1].map(|_| upload(gpu, &Shape::new(3, 5).qkv()));
    let plan = gpu.plan_batch(&plain(), &inputs).unwrap();
    let outputs = plan.allocate_batch_outputs().unwrap();
    assert!(plan.bind_batch(&inputs, &outputs).is_ok());

    let twice = [outputs[0].clone(), outputs[0].clone()];
    let error = plan.bind_batch(&inputs, &twice).unwrap_err();
    assert!(error.to_string().contains("overlap"), "{error}");
    inputs[1].q = outputs[0].out.clone();
    assert_names(&plan.bind_batch(&inputs, &outputs).unwrap_err(), "out", "overlap `q`");
}
