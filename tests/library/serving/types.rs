//! Keys and values in another type than the queries, and heads of up to 1,024 features.

use super::{EVERY_STATISTIC, assert_like_dense, packable, per_row, widened};
use crate::support::Owned;
use crate::support::gradients::with_gradients;
use crate::support::inputs::{Shape, plain};
use crate::support::runs::{assert_accurate, assert_close, run_everywhere};
use crate::support::serving::{batch, packed, paged, quantised, ragged};
use attnscope::DType::{self, BF16, F16, F32, FP8, I8};
use attnscope::float8::F8E4M3;
use attnscope::ndarray::{Array2, Array3, arr0, array};
use attnscope::{Attention, Expected, Inputs, Mask, Reference, Stats, Tensor};

fn stored_as(mut inputs: Owned, [k, v]: [DType; 2]) -> Owned {
    (inputs.k, inputs.v) = (inputs.k.map(|own| own.cast(k)), inputs.v.map(|own| own.cast(v)));
    inputs
}

fn causal() -> Attention {
    plain().mask(Mask::causal())
}

#[test]
fn float_types_mix_and_out_has_that_of_q() {
    for (of_q, stored) in [(F32, [F16, BF16]), (BF16, [F32, F16])] {
        let mixed = ragged(stored_as(batch().dtype(of_q).qkv(), stored));
        let output = causal().run(&Reference, &mixed).unwrap();
        assert_eq!(output.get("out").unwrap().dtype(), of_q);
        let served = if of_q == F32 { paged(mixed.clone(), 5) } else { mixed.clone() };
        assert_like_dense(&causal(), &served, &widened(mixed));
    }
}

#[test]
fn each_gradient_has_the_type_of_its_tensor() {
    let mixed = with_gradients(stored_as(Shape::new(35, 70).heads(2, 1).qkv(), [F16, BF16]));
    let wide = widened(mixed.clone());
    let exact = Expected::strict(&causal(), &wide).unwrap();
    let runs = run_everywhere(&causal(), &mixed);
    runs.pass(&Expected::strict(&causal(), &mixed).unwrap());
    // The arithmetic is in f32, so only the last rounding is that of a narrow type.
    for (name, dtype, bound) in [("d_q", F32, 3e-5), ("d_k", F16, 1e-3), ("d_v", BF16, 8e-3)] {
        for (label, found) in runs.results(name) {
            assert_eq!(found.dtype(), dtype, "{label}");
            assert_close(label, &found, &exact.get(name).unwrap().to_owned(), bound);
        }
    }
}

#[test]
fn scales_apply_to_a_tensor_a_head_a_token_or_a_block() {
    // The last block of each has fewer than 32 features.
    let shape = batch().features(40, 72);
    let of_blocks: [&[usize]; 2] = [&[6, 2, 80, 2], &[6, 2, 80, 3]];
    for scales in
        [[&[][..], &[2, 1, 1]], [&[6, 2, 80, 1], &[6, 1, 80, 1]], of_blocks, [&[2], &[2, 1, 3]]]
    {
        let dense = ragged(quantised(shape.qkv(), I8, scales));
        assert_like_dense(&causal(), &paged(dense.clone(), 5), &widened(dense));
    }
    let dense = packable(quantised(shape.qkv(), FP8, of_blocks));
    assert_like_dense(&per_row().stats(EVERY_STATISTIC), &packed(dense.clone()), &widened(dense));
}

/// Rows of 7 bytes start anywhere in a word.
#[test]
fn one_of_k_and_v_may_be_quantised_at_any_head_size() {
    let shape = batch().features(7, 5).dtype(F16);
    let mut dense = ragged(quantised(shape.qkv(), I8, [&[6, 2, 80, 1], &[]]));
    (dense.v, dense.v_scale) = (shape.qkv().v, None);
    assert_like_dense(&causal().stats(Stats::all()), &dense, &widened(dense.clone()));
}

/// One sign bit, four bits of exponent with a bias of 7, and three of fraction. There is no infinity.
fn e4m3(code: usize) -> f64 {
    let (exponent, fraction) = ((code >> 3 & 15) as i32, (code & 7) as f64 / 8.0);
    let size = match exponent {
        _ if code & 127 == 127 => f64::NAN,
        0 => fraction * 2f64.powi(-6),
        _ => (1.0 + fraction) * 2f64.powi(exponent - 7),
    };
    if code < 128 { size } else { -size }
}

/// Each of 256 heads has one key, whose logit and value are that code's number.
#[test]
fn every_code_of_fp8_and_i8_has_its_value() {
    let codes = Array3::from_shape_fn((256, 1, 4), |(code, _, _)| code as u8);
    let fp8 = (Tensor::from(codes.mapv(F8E4M3::from_bits)), e4m3 as fn(usize) -> f64);
    let signed = |code| if code < 128 { code as f64 } else { code as f64 - 256.0 };
    for (numbers, value) in [fp8, (codes.mapv(|code| code as i8).into(), signed)] {
        let q = Array3::<f32>::ones((256, 1, 4));
        let inputs = Inputs::new(q, &numbers, &numbers).k_scale(arr0(0.5f32)).v_scale(arr0(2f32));
        let runs = run_everywhere(&Attention::new().stats(Stats::MAX_LOGIT), &inputs);
        for (name, factor) in [("max_logit", 1.0), ("out", 2.0)] {
            for (label, found) in runs.results(name) {
                for (at, &found) in found.to_f32().indexed_iter() {
                    let (found, exact) = (f64::from(found), factor * value(at[0]));
                    let is_right = (found - exact).abs() <= 1e-6 * exact.abs()
                        || (found.is_nan() && exact.is_nan());
                    assert!(
                        is_right,
                        "`{name}` of code {}: {found}, not {exact}, by {label}",
                        at[0]
                    );
                }
            }
        }
    }
}

#[test]
fn a_scale_that_is_not_finite_spoils_only_the_rows_that_see_its_key() {
    let attn = Attention::new().mask(Mask::causal()).stats(Stats::MAX_LOGIT);
    let (q, numbers) = (Array2::<f32>::ones((3, 4)), Array2::from_elem((3, 4), -1i8));
    for bad in [f32::NAN, f32::INFINITY] {
        let inputs = Inputs::new(&q, &numbers, &numbers)
            .k_scale(array![[1.0], [1.0], [bad]])
            .v_scale(array![[1.0], [bad], [1.0]]);
        run_everywhere(&attn, &inputs)
            .each_is("out", |at| if at[0] == 0 { -1.0 } else { f64::NAN })
            .are("max_logit", &[-2.0, -2.0, f64::NAN]);
    }
}

#[test]
fn values_may_be_the_first_512_of_576_features_of_the_keys() {
    let mut dense = ragged(batch().heads(4, 1).features(576, 512).dtype(F16).qk());
    let served = paged(dense.clone(), 16);
    let mut inputs = served.map(Tensor::view);
    inputs.v = Some(served.k.as_ref().unwrap().view().slice(3, 0..512).unwrap());
    dense.v = Some(dense.k.as_ref().unwrap().view().slice(3, 0..512).unwrap().into_owned());
    run_everywhere(&causal(), &inputs).pass(&Expected::strict(&causal(), &dense).unwrap());
}

#[test]
fn heads_of_1024_features_have_every_statistic_and_gradient() {
    let inputs = Shape::new(9, 41).heads(2, 1).features(1024, 1024).qkv();
    assert_accurate(&causal().stats(Stats::all()), &with_gradients(inputs));
}
