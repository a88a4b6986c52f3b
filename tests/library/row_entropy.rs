//! The entropy of weights that the caller already has.

use crate::support::backends::default_backends;
use crate::support::inputs::{Shape, WITH_WEIGHTS, weights};
use crate::support::runs::{Runs, assert_accurate, assert_close, run_everywhere};
use attnscope::ndarray::Array2;
use attnscope::{Attention, DType, Inputs, Tensor, row_entropy};
use std::f64::consts::LN_2;

const LENGTHS: [usize; 5] = [2, 33, 257, 4097, 20_001];

/// A row for each pair, which gives its first and last weight. Those between are 0.
fn entropy_of_ends(keys: usize, ends: &[(f32, f32)]) -> Runs {
    let mut weights = Array2::<f32>::zeros((ends.len(), keys));
    for (mut row, &(first, last)) in weights.rows_mut().into_iter().zip(ends) {
        (row[0], row[keys - 1]) = (first, last);
    }
    run_everywhere(&Attention::new(), &Inputs::from_weights(weights))
}

#[test]
fn what_a_row_lacks_of_one_is_one_more_outcome() {
    for keys in LENGTHS {
        entropy_of_ends(keys, &[(0.5, 0.5), (0.0, 0.5), (0.25, 0.25), (0.0, 0.0), (0.0, 1.0)])
            .are("entropy", &[LN_2, LN_2, 1.5 * LN_2, 0.0, 0.0]);
    }
}

#[test]
fn a_negative_weight_a_nan_or_a_sum_above_one_spoils_only_its_row() {
    for keys in LENGTHS {
        let rows = [
            (0.5, -0.01),
            (0.5, 0.5),
            (0.5, 0.51),
            (f32::NAN, 0.5),
            (0.0, f32::INFINITY),
            (1.0, -0.0),
        ];
        entropy_of_ends(keys, &rows)
            .are("entropy", &[f64::NAN, LN_2, f64::NAN, f64::NAN, f64::NAN, 0.0]);
    }
}

#[test]
fn a_types_own_rounding_is_not_a_sum_above_one() {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        for keys in LENGTHS {
            let inputs =
                Inputs::from_weights(Tensor::from(weights(1, &[3, 5, keys], 1.0)).cast(dtype));
            assert_accurate(&Attention::new(), &inputs);
            let nans = |entropy: attnscope::ndarray::ArrayD<f64>| {
                entropy.mapv(|h| f64::from(h.is_nan())).sum()
            };
            run_everywhere(&Attention::new(), &inputs).give("entropy", nans, 0.0, 0.0);
        }
    }
}

#[test]
fn the_weights_of_softmax_1_give_back_its_entropy() {
    let attn = Attention::new().softmax_1().stats(WITH_WEIGHTS);
    for (name, backend) in default_backends() {
        let result = attn.run(&*backend, &Shape::new(7, 40).heads(2, 2).scores()).unwrap();
        let entropy = row_entropy(&*backend, result.weights().unwrap()).unwrap();
        assert_close(&name, &entropy.into(), &result.entropy().unwrap().mapv(f64::from), 3e-5);
    }
}

#[test]
fn weights_widened_from_a_half_type_keep_their_entropy() {
    for dtype in [DType::F16, DType::BF16] {
        for keys in LENGTHS {
            let widened = Tensor::from(weights(2, &[12, keys], 1.0)).cast(dtype).to_f32();
            let surprise = |&p: &f32| if p > 0.0 { -f64::from(p) * f64::from(p).ln() } else { 0.0 };
            let entropy: Vec<f64> =
                widened.rows().into_iter().map(|row| row.iter().map(surprise).sum()).collect();
            run_everywhere(&Attention::new(), &Inputs::from_weights(widened))
                .are("entropy", &entropy);
        }
    }
}

#[test]
fn one_weight_with_more_bits_holds_its_row_to_the_finer_type() {
    let of = |p: f32| -f64::from(p) * f64::from(p).ln();
    // Each is one step of its type above or below 0.5.
    let [bf16_above, bf16_below] = [0.5 + 2f32.powi(-8), 0.5 - 2f32.powi(-9)];
    let (as_f16, as_f32) = (bf16_above + 2f32.powi(-11), bf16_below.next_up());
    for keys in LENGTHS {
        let rows =
            [(0.5, bf16_above), (as_f16, 0.5), (0.5, bf16_below), (0.5, as_f32), (0.5, 0.75)];
        let with_rest = of(0.5) + of(as_f32) + of(0.5 - as_f32);
        entropy_of_ends(keys, &rows).are(
            "entropy",
            &[of(0.5) + of(bf16_above), f64::NAN, of(0.5) + of(bf16_below), with_rest, f64::NAN],
        );
    }
}
