//! The gradients of `bias`, `alibi` and tables, and those through packed sequences.

use super::{all_tensors, everything};
use crate::binding_limit::assert_splits;
use crate::device::prepare;
use crate::support::backends::{backends, gpu};
use crate::support::gradients::with_gradients;
use crate::support::inputs::{Shape, normal, plain};
use crate::support::runs::{assert_accurate, assert_same_bits, run_everywhere};
use attnscope::functions::{Table, t5_bucket};
use attnscope::ndarray::{Array2, array};
use attnscope::{Attention, Cpu, DType, Gradients, Inputs, Layout, Mask};

fn of_bias() -> Attention {
    Attention::new().gradients(Gradients::BIAS)
}

#[test]
fn a_bias_of_any_shape_sums_over_the_pairs_that_share_it() {
    let shape = Shape::new(35, 70).batch(2).heads(4, 2);
    let shapes: [&[usize]; 6] =
        [&[], &[70], &[35, 1], &[4, 35, 70], &[2, 1, 1, 70], &[2, 4, 35, 70]];
    for own in shapes {
        let inputs = with_gradients(shape.qkv().bias(normal(9, own)));
        assert_accurate(&of_bias().mask(Mask::causal()), &inputs);
    }
}

/// `d_bias` is each row's weights times its `d_lse`, and these weights are 1 and 0.
#[test]
fn terms_of_any_size_and_sign_add_up_and_a_nan_stays_in_its_element() {
    let mask = Array2::from_shape_fn((12, 5), |(query, key)| query / 3 == key);
    let of_rows =
        [[3e30f32, 1e30, -2e30], [-1e-30, 5e-30, 2e-31], [0.75, -1.0, 4096.0], [f32::NAN; 3]];
    let inputs = Inputs::from_qk(normal(1, &[12, 16]), normal(2, &[5, 16]))
        .mask(mask)
        .bias(vec![0.0f32; 5])
        .d_lse(of_rows.as_flattened().to_vec());
    for (label, found) in run_everywhere(&of_bias(), &inputs).results("d_bias") {
        let found = found.to_f32();
        for (key, expected) in [2e30, 4.2e-30, 4095.75].into_iter().enumerate() {
            assert!((found[key] / expected - 1.0).abs() < 1e-5, "{label}: {found}");
        }
        assert!(found[3].is_nan() && found[4] == 0.0, "{label}: {found}");
    }
}

#[test]
fn two_reads_of_one_table_add_up_and_a_table_that_is_not_read_gets_zeros() {
    let table = Table::floats(0);
    let attn = Attention::new()
        .score_mod(|_, _, _, i, j| table.at([i]) * table.at([j + 1]))
        .gradients(Gradients::TABLE_0 | Gradients::TABLE_1);
    // With one key, `lse` is the product of the first two elements.
    let inputs = Inputs::from_qk(array![[1.0f32]], array![[1.0f32]])
        .table_0(vec![2.0f32, 3.0, 4.0])
        .table_1(vec![1.0f32; 2])
        .d_lse(vec![1.0f32]);
    run_everywhere(&attn, &inputs).are("d_table_0", &[3.0, 2.0, 0.0]).all_are("d_table_1", 0.0);
}

#[test]
fn they_repeat_bit_for_bit_on_any_number_of_threads() {
    let shape = Shape::new(300, 300).heads(4, 2);
    let inputs = with_gradients(all_tensors(shape, 200, shape.qkv()));
    for (name, backend) in backends(&everything(), &inputs).into_iter().skip(1) {
        let run = || everything().run(&*backend, &inputs).unwrap();
        assert_same_bits(&name, &run(), &run());
    }
    let [one, five] = [1, 5].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| everything().run(&Cpu, &inputs).unwrap())
    });
    assert_same_bits("threads", &one, &five);
}

#[test]
fn packed_keys_past_the_binding_limit_split() {
    let [q, k, v] = [(1, 2, 900), (2, 1, 1500), (3, 1, 1500)]
        .map(|(seed, heads, rows)| normal(seed, &[heads, rows, 16]));
    let inputs = Inputs::new(q, k, v)
        .query_starts(vec![0, 300, 300, 310, 890])
        .key_starts(vec![0, 301, 340, 900, 1490]);
    assert_splits(&plain().mask(Mask::causal()), &with_gradients(inputs));
}

/// As a tensor, that bias would take 4 GiB, and so would its gradient.
#[test]
fn a_learned_bias_over_32k_tokens_takes_under_64_mib() {
    let attn = Attention::new()
        .score_mod(|score, _, h, i, j| {
            score + Table::floats(0).at([t5_bucket(32, 128, true, i, j), h])
        })
        .gradients(Gradients::TABLE_0);
    let [x, table] = [&[1, 1, 32_768, 64][..], &[32, 1]]
        .map(|shape| gpu().zeros(Layout::new(DType::F32, shape)).unwrap());
    let (.., bound) = prepare(gpu(), &attn, &Inputs::new(&x, &x, &x).table_0(table).d_out(&x));
    assert!(bound.extra_bytes() < 64 << 20, "{} bytes", bound.extra_bytes());
}
