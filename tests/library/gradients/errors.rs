//! Bad incoming gradients, a wrong `saved`, and calls that have no backward pass.

use crate::device::{engine_gpu, prepare, upload};
use crate::errors::{assert_names, assert_refused_from_layouts, error_everywhere};
use crate::support::backends::{default_backends, gpu};
use crate::support::gradients::{keeping_gradients, with_gradients};
use crate::support::inputs::{FEATURES, Shape, every_option, normal, plain};
use crate::support::runs::assert_same_bits;
use attnscope::{Attention, CacheConfig, DType, Inputs, Layout, Measure, Stats, Stream, Tensor};

fn shape() -> Shape {
    Shape::new(3, 5).batch(2).heads(4, 2)
}

#[test]
fn incoming_gradients_of_the_wrong_shape_or_type() {
    let (attention, softmax) = (with_gradients(shape().qkv()), with_gradients(shape().scores()));
    let cases: [(_, _, &[usize], _); 10] = [
        (&attention, "d_out", &[2, 4, 3, 8], DType::F32),
        (&attention, "d_out", &[2, 4, 1, FEATURES], DType::F32),
        (&attention, "d_out", &[4, 3, FEATURES], DType::F32),
        (&attention, "d_out", &[2, 4, 3, FEATURES], DType::I32),
        (&attention, "d_entropy", &[4], DType::F32),
        (&attention, "d_entropy", &[3], DType::Bool),
        (&attention, "d_lse", &[2, 4, 3, 1], DType::F32),
        (&softmax, "d_weights", &[2, 4, 3, 1], DType::F32),
        (&softmax, "d_weights", &[2, 4, 3, 5], DType::I32),
        (&softmax, "d_lse", &[5], DType::F32),
    ];
    for (valid, name, shape, dtype) in cases {
        let mut inputs = valid.clone();
        *inputs.field_mut(name).unwrap() = Some(Tensor::from(normal(0, shape)).cast(dtype));
        assert_refused_from_layouts(&plain(), &inputs, name, &format!("{dtype} {shape:?}"));
    }
}

#[test]
fn gradients_of_results_that_the_operation_does_not_have() {
    let (of_out, of_weights) = (normal(0, &[2, 4, 3, FEATURES]), normal(0, &[2, 4, 3, 5]));
    for (inputs, name) in [
        (shape().qk().d_out(of_out), "d_out"),
        (shape().scores().d_out(of_weights.clone()), "d_out"),
        (shape().qkv().d_weights(of_weights), "d_weights"),
        (Inputs::from_weights(vec![1f32]).d_entropy(vec![1f32]), "d_entropy"),
    ] {
        assert_refused_from_layouts(&Attention::new().stats(Stats::ENTROPY), &inputs, name, "f32");
    }
}

#[test]
fn gradients_that_were_not_computed() {
    for (_, backend) in default_backends() {
        let output = plain().run(&*backend, &shape().qkv()).unwrap();
        assert_names(&output.d_q::<f32>().unwrap_err(), "d_q", "no such result");
        assert_names(&output.d_scores().unwrap_err(), "d_scores", "no such result");
    }
}

#[test]
fn saved_must_be_what_the_forward_plan_wrote_and_go_with_a_gradient() {
    let (attn, host) = (plain(), with_gradients(shape().qkv()));
    let (inputs, qkv) = (host.map(Tensor::layout), shape().qkv().map(Tensor::layout));
    let forward = gpu().plan(&attn.clone().save_for_backward(), &qkv).unwrap();
    let saved = forward.output_layouts().saved.unwrap();
    assert_eq!((saved.dtype(), &saved.shape()[..3]), (DType::F32, &[2, 4, 3][..]));

    let width = saved.shape()[3];
    for wrong in [
        Layout::new(DType::F32, &[2, 4, 3, width - 1]),
        Layout::new(DType::F32, &[2, 4, 5, width]),
        Layout::new(DType::F16, saved.shape()),
    ] {
        let error = gpu().plan(&attn, &inputs.clone().saved(wrong.clone())).unwrap_err();
        assert_names(&error, "saved", &wrong.to_string());
    }
    assert_names(&gpu().plan(&attn, &qkv.saved(saved.clone())).unwrap_err(), "saved", "f32");
    let on_host = host.saved(normal(0, saved.shape()));
    assert_names(&error_everywhere(&attn, &on_host), "saved", "f32");
}

#[test]
fn binding_needs_each_planned_gradient_in_a_place_of_its_own() {
    let (gpu, attn) = (engine_gpu(), every_option());
    let inputs = upload(gpu, &with_gradients(shape().every_tensor()));
    let (plan, outputs, _) = prepare(gpu, &attn, &inputs);
    let without_d_lse = keeping_gradients(&inputs, &["d_out", "d_entropy"]);
    assert_names(&plan.bind(&without_d_lse, &outputs).unwrap_err(), "d_lse", "none");

    let mut wrong = outputs.clone();
    wrong.d_sink = None;
    assert_names(&plan.bind(&inputs, &wrong).unwrap_err(), "d_sink", "none");
    (wrong.d_sink, wrong.d_q) = (outputs.d_sink, inputs.d_out.clone());
    assert_names(&plan.bind(&inputs, &wrong).unwrap_err(), "d_q", "overlap `d_out`");
}

#[test]
fn partial_results_and_caches_refuse_gradients() {
    let inputs = with_gradients(Shape::new(3, 3).qkv());
    for (_, backend) in default_backends() {
        assert_names(&plain().partial(&*backend, &inputs, 0, 3).unwrap_err(), "d_out", "f32");
        let config = CacheConfig::new(DType::F32, 1, FEATURES).window(4);
        let mut stream = Stream::new(&*backend, &config).unwrap();
        assert_names(&stream.push(&plain(), &inputs).unwrap_err(), "d_out", "f32");
    }
}

#[test]
fn measures_ignore_gradients_and_host_calls_save_nothing() {
    let (attn, qkv) = (plain(), shape().qkv());
    let inputs = with_gradients(qkv.clone());
    for (name, backend) in default_backends() {
        let pooled = Measure::PooledWeights { rows: 2, columns: 2 };
        let [with, without] = [&inputs, &qkv].map(|inputs| {
            let solved = attn.solve_temperature(&*backend, inputs, 1.0).unwrap();
            (attn.measure(&*backend, inputs, &pooled).unwrap(), solved.temperature)
        });
        assert_eq!(with, without, "{name}");
        let saving = attn.clone().save_for_backward().run(&*backend, &qkv).unwrap();
        assert_same_bits(&name, &saving, &attn.run(&*backend, &qkv).unwrap());
    }
}
