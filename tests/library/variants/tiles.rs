//! The table of empty, mixed and full tiles.

use crate::properties::config;
use crate::support::inputs::Shape;
use attnscope::functions::{Bool, Int, Table};
use attnscope::ndarray::{Array2, s};
use attnscope::{Attention, Cpu, Inputs, Mask, Reference, Stats, Tensor};
use proptest::prelude::*;

fn zeros(queries: usize, keys: usize) -> Inputs<Tensor<'static>> {
    Inputs::from_qk(Array2::<f32>::zeros((queries, 1)), Array2::<f32>::zeros((keys, 1)))
}

#[test]
fn a_causal_function_has_mixed_tiles_only_on_the_diagonal() {
    let causal = Attention::new().mask_mod(|_, _, i, j| j.le(i));
    assert_eq!(causal.find_mask_tiles(&zeros(640, 640)).unwrap().counts(), [45, 10, 45]);
    // Here tiles are 1,024 on a side. Looking at every pair would take minutes.
    let tiles = causal.find_mask_tiles(&zeros(1 << 20, 1 << 20)).unwrap();
    assert_eq!(tiles.counts(), [1023 * 512, 1024, 1023 * 512]);
}

/// Builds an expression from a list of choices, each of which may use all that came before.
fn random_mask<'a>(choices: &[(u8, usize, usize, i32)], i: Int<'a>, j: Int<'a>) -> Bool<'a> {
    let (mut numbers, mut tests) = (vec![i, j, i - j], vec![j.le(i)]);
    for &(operation, first, second, constant) in choices {
        let [a, b] = [first, second].map(|index| numbers[index % numbers.len()]);
        let test = tests[first % tests.len()];
        numbers.push(match operation % 10 {
            0 => a + b + constant,
            1 => a * constant,
            2 => a * b * (1 << 24),
            3 => a / constant,
            4 => a % constant,
            5 => a / b,
            6 => a.abs().min(b),
            7 => test.select(a.max(constant), b),
            8 => Table::integers(0).at([a]),
            _ => (a.to_real() * 0.25).to_int(),
        });
        let new = numbers[numbers.len() - 1];
        tests.push(match operation / 10 % 4 {
            0 => new.lt(constant),
            1 => new.eq(b) | test,
            2 => new.le(b) & !test,
            _ => new.ge(a),
        });
    }
    tests[tests.len() - 1]
}

proptest! {
    #![proptest_config(config(150))]

    #[test]
    fn the_tiles_of_any_function_are_those_of_its_pairs(
        choices in prop::collection::vec((0..40u8, 0..99usize, 0..99usize, -80..200i32), 1..6),
    ) {
        let attn = Attention::new().mask_mod(|_, _, i, j| random_mask(&choices, i, j));
        let inputs = zeros(130, 200).table_0(Vec::from_iter((0..150).map(|token| token / 70)));
        let attn = attn.stats(Stats::WEIGHTS);
        let seen = attn.run(&Reference, &inputs).unwrap().weights().unwrap().mapv(|p| p > 0.0);
        prop_assert_eq!(&attn.run(&Cpu, &inputs).unwrap().weights().unwrap().mapv(|p| p > 0.0), &seen);

        let mut counts = [0; 3];
        for (row, column) in (0..130).step_by(64).flat_map(|row| (0..200).step_by(64).map(move |x| (row, x))) {
            let tile = seen.slice(s![row..130.min(row + 64), column..200.min(column + 64)]);
            counts[usize::from(tile.iter().any(|&x| x)) + usize::from(tile.iter().all(|&x| x))] += 1;
        }
        prop_assert_eq!(attn.find_mask_tiles(&inputs).unwrap().counts(), counts);
    }
}

#[test]
fn tiles_of_other_tables_are_not_trusted_on_the_host() {
    let first_keys = Table::integers(0);
    let attn = Attention::new().mask_mod(|b, _, _, j| j.lt(first_keys.at([b])));
    let inputs = |keys| Shape::new(2, 300).qkv().table_0(vec![keys]);
    let stale = attn.find_mask_tiles(&inputs(10)).unwrap();
    let output = attn.mask_tiles(stale).stats(Stats::VISIBLE_KEYS).run(&Cpu, &inputs(200)).unwrap();
    assert!(output.visible_keys().unwrap().iter().all(|&keys| keys == 200.0));
}

#[test]
fn a_row_that_the_function_leaves_no_key_counts_as_padding() {
    let attn = Attention::new().mask(Mask::causal()).mask_mod(|_, _, _, j| j.ge(100));
    let padding = attn.padding(&zeros(200, 200)).unwrap();
    assert!(padding.sees_a_key.iter().copied().eq((0..200).map(|query| query >= 100)));
}

#[test]
fn a_key_that_the_function_hides_does_not_raise_the_bar_for_a_bias() {
    let attn = Attention::new().mask_mod(|_, _, i, j| j.ge(i)).stats(Stats::VISIBLE_KEYS);
    let inputs = zeros(2, 3).bias(vec![0.0f32, -1e4, -1e4]);
    crate::support::runs::run_everywhere(&attn, &inputs).are("visible_keys", &[1.0, 2.0]);
}
