//! Bad input gets a typed error that names the argument, the same from every backend.

use crate::support::Owned;
use crate::support::backends::{default_backends, gpu};
use crate::support::inputs::{Shape, normal, plain};
use attnscope::half::f16;
use attnscope::ndarray::{ArrayD, arr0};
use attnscope::{Attention, DType, Error, Inputs, Layout, Mask, Reference, Stats, Tensor};

/// The error is about `argument`, and quotes `value`.
#[track_caller]
pub fn assert_names(error: &Error, argument: &str, value: &str) {
    let Error::Argument { name, found, expected, .. } = error else {
        panic!("not an error about `{argument}`: {error:?}");
    };
    assert!(*name == argument && found.contains(value) && !expected.is_empty(), "{error}");
}

#[track_caller]
pub fn error_everywhere(attn: &Attention, inputs: &Inputs<Tensor<'_>>) -> Error {
    let error = attn.run(&Reference, inputs).unwrap_err();
    for (name, backend) in default_backends() {
        assert_eq!(attn.run(&*backend, inputs).unwrap_err(), error, "{name}");
    }
    error
}

/// 2 sequences, 4 heads on 2, 3 queries, 5 keys and 16 features.
fn valid() -> Owned {
    Shape::new(3, 5).batch(2).heads(4, 2).qkv()
}

fn replacing(name: &str, tensor: Option<Tensor<'static>>) -> Owned {
    let mut inputs = valid();
    *inputs.field_mut(name).unwrap() = tensor;
    inputs
}

/// Planning sees no values, but must refuse all else as a run does.
#[track_caller]
pub fn assert_refused_from_layouts(attn: &Attention, inputs: &Owned, argument: &str, value: &str) {
    let error = error_everywhere(attn, inputs);
    assert_names(&error, argument, value);
    assert_eq!(gpu().plan(attn, &inputs.map(Tensor::layout)).err(), Some(error));
}

#[test]
fn options_out_of_range() {
    for (attn, argument, value) in [
        (plain().scale(f32::NAN), "scale", "NaN"),
        (plain().scale(f32::INFINITY), "scale", "inf"),
        (plain().softcap(0.0), "softcap", "0"),
        (plain().softcap(-2.0), "softcap", "-2"),
        (plain().temperature(0.0), "temperature", "0"),
        (plain().temperature(-1.0), "temperature", "-1"),
        (plain().temperature(f32::INFINITY), "temperature", "inf"),
        (plain().mask(Mask::causal().window(0)), "window", "0"),
    ] {
        assert_refused_from_layouts(&attn, &valid(), argument, value);
    }
}

#[test]
fn tensors_of_the_wrong_shape() {
    let cases: [(&str, &[usize]); 16] = [
        ("q", &[16]),
        ("q", &[1, 2, 4, 3, 16]),
        ("q", &[2, 4, 3, 0]),
        ("q", &[2, 4, 3, 1025]),
        ("k", &[2, 5, 16]),
        ("k", &[1, 2, 5, 16]),
        ("k", &[2, 3, 5, 16]),
        ("k", &[2, 0, 5, 16]),
        ("k", &[2, 2, 5, 8]),
        ("v", &[2, 2, 6, 16]),
        ("v", &[2, 2, 5, 1025]),
        ("bias", &[5, 3]),
        ("bias", &[1, 2, 4, 3, 5]),
        ("temperature", &[4]),
        ("sink", &[2]),
        ("alibi", &[4, 1]),
    ];
    for (name, shape) in cases {
        let inputs = replacing(name, Some(normal(0, shape).into()));
        assert_refused_from_layouts(&plain(), &inputs, name, &format!("{shape:?}"));
    }
    assert_refused_from_layouts(&plain(), &valid().mask(vec![true; 4]), "mask", "[4]");
    assert_refused_from_layouts(&plain(), &valid().key_lengths(vec![5]), "key_lengths", "[1]");
    assert_refused_from_layouts(&plain(), &Inputs::from_scores(arr0(1.0f32)), "scores", "[]");
}

#[test]
fn tensors_of_the_wrong_type() {
    let complete = Shape::new(3, 5).batch(2).heads(4, 2).every_tensor();
    for (name, dtype) in [
        ("q", DType::I32),
        ("k", DType::I32),
        ("v", DType::Bool),
        ("mask", DType::F32),
        ("bias", DType::Bool),
        ("temperature", DType::I32),
        ("key_lengths", DType::F32),
        ("query_lengths", DType::Bool),
    ] {
        let mut inputs = complete.clone();
        let field = inputs.field_mut(name).unwrap();
        *field = field.as_ref().map(|tensor| tensor.cast(dtype));
        assert_refused_from_layouts(&plain(), &inputs, name, &dtype.to_string());
    }
}

#[test]
fn tensors_that_are_missing_or_do_not_go_together() {
    let given = || Inputs::from_weights(vec![1.0f32]);
    for (attn, inputs, argument, value) in [
        (plain(), Inputs::default(), "q", "none"),
        (plain(), replacing("k", None), "k", "none"),
        (Attention::new(), replacing("v", None), "stats", "none"),
        (plain(), replacing("scores", Some(vec![0.0f32].into())), "scores", "[1]"),
        (plain().softmax_1(), valid().sink(vec![0.0f32; 4]), "sink", "softmax_1"),
        (plain().temperature(2.0), valid().temperature(vec![2.0f32]), "temperature", "option"),
        (Attention::new(), given().mask(vec![true]), "mask", "[1]"),
        (Attention::new().temperature(2.0), given(), "weights", "options"),
    ] {
        assert_refused_from_layouts(&attn, &inputs, argument, value);
    }
}

#[test]
fn values_out_of_range() {
    for (inputs, argument, value) in [
        (valid().temperature(vec![1.0f32, 0.0, 1.0]), "temperature", "0 at [1]"),
        (valid().temperature(vec![f32::NAN]), "temperature", "NaN"),
        (valid().sink(vec![0.0, 0.0, f32::NAN, 0.0]), "sink", "NaN at [2]"),
        (valid().alibi(vec![f32::INFINITY; 4]), "alibi", "inf"),
        (valid().key_lengths(vec![5, 6]), "key_lengths", "6 at [1]"),
        (valid().query_lengths(vec![-1, 3]), "query_lengths", "-1 at [0]"),
    ] {
        assert_names(&error_everywhere(&plain(), &inputs), argument, value);
    }
}

#[test]
fn an_index_past_2_to_the_31_is_an_error_that_names_the_limit() {
    let one = ArrayD::<f32>::zeros(&[1, 1][..]);
    let endless = one.broadcast(((1 << 31) + 1, 1)).unwrap();
    let far = plain().mask(Mask::causal().query_offset(i64::MIN));
    for error in [
        error_everywhere(&plain(), &Inputs::new(&one, endless, endless)),
        error_everywhere(&plain(), &Inputs::new(endless, &one, &one)),
        error_everywhere(&plain(), &Inputs::from_scores(endless.t())),
        error_everywhere(&far, &valid()),
    ] {
        assert!(matches!(error, Error::Limit { limit: "max_position", .. }), "{error}");
    }
}

#[test]
fn a_tensor_past_the_largest_buffer_is_an_error_that_names_the_limit() {
    let error = gpu().zeros(Layout::new(DType::F32, &[1 << 25, 1 << 30])).err();
    assert!(matches!(error, Some(Error::Limit { limit: "max_buffer_size", .. })), "{error:?}");
}

#[test]
fn results_that_were_not_computed() {
    for (_, backend) in default_backends() {
        let output = Attention::new().run(&*backend, &valid()).unwrap();
        assert_names(&output.entropy().unwrap_err(), "entropy", "no such result");
        assert_names(&output.out::<f16>().unwrap_err(), "T", "f16");
    }
    assert_names(&"entropy,width".parse::<Stats>().unwrap_err(), "stats", "width");
}
