//! `validate` passes right results and rejects wrong ones. Most other tests rely on it.

use crate::errors::assert_names;
use crate::support::backends::default_backends;
use crate::support::inputs::{Shape, WITH_WEIGHTS, normal, plain};
use attnscope::ndarray::{Array2, ArrayD};
use attnscope::{Attention, Check, Cpu, DType, Expected, Inputs, Reference, Stats, Tensor};

fn check(expected: &Expected<'_>, name: &'static str, result: impl Into<Tensor<'static>>) -> Check {
    let validation = expected.check([(name, result.into())]).unwrap();
    assert_eq!(validation.passed(), validation.checks()[0].passed());
    validation.checks()[0].clone()
}

fn exact(expected: &Expected<'_>, name: &str) -> ArrayD<f32> {
    expected.get(name).unwrap().mapv(|x| x as f32)
}

#[test]
fn right_results_pass_with_a_check_for_each() {
    let inputs = Shape::new(9, 70).qkv();
    for (name, backend) in default_backends() {
        let validation = plain().validate(&*backend, &inputs).unwrap();
        assert!(validation.passed(), "{name}\n{validation}");
        let checked: Vec<_> = validation.checks().iter().map(|check| check.name).collect();
        assert_eq!(checked[0], "out");
        assert_eq!(checked[1..], Stats::all().per_row().names().collect::<Vec<_>>());
    }
}

#[test]
fn one_wrong_element_fails_and_is_located() {
    let inputs = Shape::new(9, 70).heads(2, 1).qkv();
    let expected = Expected::new(&plain(), &inputs).unwrap();
    let mut out = exact(&expected, "out");
    out[[0, 1, 7, 3]] += 1e-4;
    let wrong = check(&expected, "out", out.clone());
    assert!(!wrong.passed() && (wrong.error - 1e-4).abs() < 1e-6, "{wrong}");
    assert_eq!(wrong.index, [0, 1, 7, 3]);

    let mixed = [("entropy", exact(&expected, "entropy").into()), ("out", out.into())];
    let validation = expected.check(mixed).unwrap();
    assert!(!validation.passed() && validation.to_string().contains("FAIL"), "{validation}");
}

#[test]
fn an_unexpected_nan_or_infinity_never_passes() {
    let (attn, inputs) = (Attention::new().stats(WITH_WEIGHTS), Shape::new(9, 70).qkv());
    let expected = Expected::new(&attn, &inputs).unwrap();
    for name in ["out", "entropy", "lse", "weights"] {
        for poison in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let mut result = exact(&expected, name);
            *result.iter_mut().nth(4).unwrap() = poison;
            assert!(!check(&expected, name, result).passed(), "{poison} in `{name}`");
        }
    }
}

#[test]
fn a_nan_that_should_be_there_must_be() {
    let inputs = Inputs::from_scores(vec![0.0, f32::NAN]);
    let expected = Expected::new(&Attention::new(), &inputs).unwrap();
    assert!(check(&expected, "weights", vec![f32::NAN; 2]).passed());
    assert!(!check(&expected, "weights", vec![1.0f32, 0.0]).passed());
}

#[test]
fn argmax_may_name_only_a_visible_key_that_nearly_ties() {
    let scores = Array2::from_shape_vec((1, 4), vec![1.0f32, 0.99999, 0.999, 1.0]).unwrap();
    let inputs = Inputs::from_scores(scores).mask(vec![true, true, true, false]);
    let expected = Expected::new(&Attention::new().stats(Stats::ARGMAX), &inputs).unwrap();
    let passes = [0, 1, 2, 3, 4, -1].map(|key| check(&expected, "argmax", vec![key]).passed());
    assert_eq!(passes, [true, true, false, false, false, false]);
}

#[test]
fn strict_tolerances_are_those_of_the_accuracy_table() {
    let tolerance = |name, dtype, keys: usize, value: f32| {
        let filled = |rows, x| Tensor::from(Array2::from_elem((rows, 1), x)).cast(dtype);
        let inputs = Inputs::new(filled(1, 0.0), filled(keys, 0.0), filled(keys, value));
        let expected = Expected::strict(&plain(), &inputs).unwrap();
        check(&expected, name, exact(&expected, name)).tolerance
    };
    assert_eq!(tolerance("out", DType::F32, 2, 0.5), 1e-5);
    assert_eq!(tolerance("out", DType::F32, 2, 8.0), 8e-5);
    assert_eq!(tolerance("max_weight", DType::F32, 16_384, 0.5), 3e-5);
    assert_eq!(tolerance("max_weight", DType::F32, 16_385, 0.5), 1e-4);
    assert_eq!(tolerance("max_weight", DType::F16, 2, 0.5), 1e-3);
}

#[test]
fn large_logits_widen_the_tolerance_by_what_f32_loses() {
    let mut inputs = Shape::new(9, 70).qkv();
    inputs.k = inputs.k.map(|k| (k.to_f32() + 10_000.0).into());
    let tolerance =
        |expected: Expected<'_>| check(&expected, "out", exact(&expected, "out")).tolerance;
    let strict = tolerance(Expected::strict(&plain(), &inputs).unwrap());
    assert!(tolerance(Expected::new(&plain(), &inputs).unwrap()) > 10.0 * strict);
    for (name, backend) in default_backends() {
        let validation = plain().validate(&*backend, &inputs).unwrap();
        assert!(validation.passed(), "{name}\n{validation}");
    }
}

#[test]
fn nothing_passes_for_want_of_a_comparison() {
    let inputs = Shape::new(9, 70).qkv();
    let expected = Expected::new(&plain(), &inputs).unwrap();
    assert_names(&expected.check([]).unwrap_err(), "results", "none");
    assert_names(
        &expected.check([("weights", vec![0.0f32].into())]).unwrap_err(),
        "results",
        "weights",
    );
    let shorter = plain().run(&Reference, &Shape::new(8, 70).qkv()).unwrap();
    assert_names(&expected.check(shorter.iter()).unwrap_err(), "out", "[1, 1, 8, 16]");
}

/// f32 holds these rows' logits only to the nearest 8, though their bias hides no key.
fn with_coarse_rows(shape: Shape, rows: usize) -> Inputs<Tensor<'static>> {
    let bias = |(row, _)| if row < rows { -9e7f32 } else { 0.0 };
    shape.qkv().bias(Array2::from_shape_fn((shape.queries, shape.keys), bias))
}

#[test]
fn an_ill_conditioned_row_widens_no_other_tolerance() {
    let attn = Attention::new().stats(Stats::all());
    let inputs = with_coarse_rows(Shape::new(32, 32), 1).d_out(normal(9, &[1, 1, 32, 16]));
    let expected = Expected::new(&attn, &inputs).unwrap();
    for name in ["out", "entropy", "lse", "max_logit", "weights", "d_q"] {
        let mut result = exact(&expected, name);
        *result.last_mut().unwrap() += 1e-3;
        let wrong = check(&expected, name, result);
        assert!(!wrong.passed() && wrong.index[2] == 31, "{wrong}");
    }

    let validation = expected.check(attn.run(&Cpu, &inputs).unwrap().iter()).unwrap();
    assert!(validation.passed(), "{validation}");
    let out = &validation.checks()[0];
    assert_eq!((out.undecided, out.rows), (1, 32));
    assert!(out.to_string().ends_with("pass, with 1 of 32 rows undecided"), "{out}");
}

#[test]
fn a_key_that_no_ill_conditioned_row_sees_keeps_its_tolerance() {
    let attn = Attention::new().mask(attnscope::Mask::causal()).stats(Stats::KEY_MASS);
    let inputs = with_coarse_rows(Shape::new(32, 32), 8).d_out(normal(9, &[1, 1, 32, 16]));
    let expected = Expected::new(&attn, &inputs).unwrap();
    for name in ["key_mass", "d_k", "d_v"] {
        let mut result = exact(&expected, name);
        *result.last_mut().unwrap() += 1e-3;
        assert!(!check(&expected, name, result).passed(), "`{name}`");
    }
}

#[test]
fn random_numbers_do_not_pass_where_no_row_can_be_decided() {
    let inputs = with_coarse_rows(Shape::new(32, 32), 32);
    let expected = Expected::new(&plain(), &inputs).unwrap();
    let right = check(&expected, "out", exact(&expected, "out"));
    assert!(right.passed() && right.undecided == 32, "{right}");
    let garbage = check(&expected, "out", normal(9, &[1, 1, 32, 16]) / 16.0);
    assert!(!garbage.passed() && garbage.error <= garbage.tolerance, "{garbage}");
}

#[test]
fn right_results_pass_on_rows_of_every_size_of_logit() {
    let attn = Attention::new().stats(Stats::all());
    for (dtype, keys) in [(DType::F32, 2), (DType::F32, 40), (DType::F16, 3), (DType::BF16, 40)] {
        let shape = Shape::new(600, keys).heads(2, 1).features(16, 1).dtype(dtype);
        let temperature = ArrayD::from_shape_fn(vec![600], |row| 0.98f32.powi(row[0] as i32));
        let inputs = shape.qkv().temperature(temperature).d_out(normal(9, &[1, 2, 600, 1]));
        let expected = Expected::new(&attn, &inputs).unwrap();
        for level in Cpu::levels() {
            let validation = expected.check(attn.run(&level, &inputs).unwrap().iter()).unwrap();
            assert!(validation.passed(), "{dtype}, {keys} keys, {level}\n{validation}");
        }
    }
}
