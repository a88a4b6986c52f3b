//! Dropout's choice of pairs, and what it leaves alone.

use crate::support::Owned;
use crate::support::gradients::with_gradients;
use crate::support::inputs::{FEATURES, Shape, plain};
use crate::support::runs::{assert_accurate, assert_same_bits, run_everywhere};
use attnscope::ndarray::{Array2, Array4, ArrayD, s};
use attnscope::{Attention, Cpu, DType, Inputs, Reference, Tensor};

/// Every weight is `1 / keys`, and each key has a feature of its own. So `out` shows which are kept.
fn kept(attn: &Attention, [batch, heads, queries, keys]: [usize; 4]) -> ArrayD<f32> {
    let zeros = |rows| Array4::<f32>::zeros((batch, heads, rows, 1));
    let v = Array2::<f32>::eye(keys) * keys as f32;
    let inputs =
        Inputs::new(zeros(queries), zeros(keys), v.broadcast((batch, heads, keys, keys)).unwrap());
    attn.run(&Cpu, &inputs).unwrap().into_out().unwrap()
}

#[test]
fn the_first_pairs_follow_from_the_published_generator() {
    // Random123's Threefry-2x32-13 gives 9d1c5ec6 8bd50731 for a key and a counter of 0: this head's
    // key. The 16-bit draws under it are from an implementation in Python.
    let draws: [[u16; 8]; 2] = [
        [0xe962, 0x638f, 0xb65d, 0xabed, 0xa523, 0x36af, 0x230d, 0xe398],
        [0x2e05, 0x2f3d, 0x4b9f, 0x5b3c, 0x910a, 0xbe, 0xab6a, 0xe2be],
    ];
    let found = kept(&Attention::new().dropout(0.5, 0), [1, 1, 2, 8]);
    assert!(
        found.iter().copied().eq(draws.as_flattened().iter().map(|&x| f32::from(x / 0x8000 * 2)))
    );
}

#[test]
fn the_share_kept_is_right_and_no_two_rows_heads_or_seeds_agree() {
    let of_seed = |seed| kept(&Attention::new().dropout(0.2, seed), [2, 2, 256, 256]);
    let (all, other_seed) = (of_seed(7), of_seed(7 + (1 << 32)));
    assert!(all.iter().all(|&x| x == 0.0 || (x - 1.25).abs() < 1e-6));
    // Five standard deviations.
    assert!((all.mean().unwrap() - 1.0).abs() < 0.005);
    let first = all.slice(s![0, 0, ..255, ..255]);
    for other in [
        all.slice(s![1, 0, ..255, ..255]),
        all.slice(s![0, 1, ..255, ..255]),
        all.slice(s![0, 0, 1.., ..255]),
        all.slice(s![0, 0, ..255, 1..]),
        first.t(),
        other_seed.slice(s![0, 0, ..255, ..255]),
    ] {
        let covariance = ((&first - 1.0) * (&other - 1.0)).mean().unwrap();
        assert!(covariance.abs() < 0.006, "{covariance}");
    }
}

fn shape() -> Shape {
    Shape::new(70, 130).heads(2, 1)
}

#[test]
fn statistics_are_those_before_dropout_and_a_seed_tensor_replaces_the_seed() {
    let (attn, inputs) = (plain().dropout(0.9, 5 | 6 << 32), shape().qkv());
    let [with, without] = [&attn, &plain()].map(|attn| attn.run(&Reference, &inputs).unwrap());
    assert_eq!(with.entropy().unwrap(), without.entropy().unwrap());
    assert_ne!(with.out::<f32>().unwrap(), without.out::<f32>().unwrap());

    let seeded = run_everywhere(&plain().dropout(0.9, 0), &inputs.clone().seed(vec![5, 6]));
    for ((label, found), (_, expected)) in seeded.0.iter().zip(run_everywhere(&attn, &inputs).0) {
        assert_same_bits(label, found, &expected);
    }
}

#[test]
fn a_dropped_value_has_no_effect_even_if_it_is_not_finite() {
    for dtype in [DType::F32, DType::F16] {
        let mut inputs: Owned = shape().dtype(dtype).qkv();
        let mut v = inputs.v.unwrap().to_f32();
        (v[[0, 0, 5, 0]], v[[0, 0, 100, FEATURES - 1]]) = (f32::NAN, f32::INFINITY);
        inputs.v = Some(Tensor::from(v).cast(dtype));
        let attn = plain().dropout(0.9, 1);
        let out = attn.run(&Reference, &inputs).unwrap().get("out").unwrap().to_f32();
        assert!((5..60).contains(&out.iter().filter(|x| !x.is_finite()).count()));
        assert_accurate(&attn, &with_gradients(inputs));
    }
}
