//! The ready-made variants, against masks and indices that are written out plainly.

use attnscope::functions::{
    Table, chunks, documents, neighbourhood_2d, prefix_lm, swin_relative_position, t5_bucket,
};
use attnscope::ndarray::{Array2, ArrayD, array};
use attnscope::{Attention, Backend, Cpu, Inputs, Reference, Stats};

const BACKENDS: [&dyn Backend; 2] = [&Reference, &Cpu];

#[track_caller]
fn assert_sees(attn: Attention, tokens: usize, sees: impl Fn(usize, usize) -> bool) {
    let inputs = Inputs::from_scores(Array2::<f32>::zeros((tokens, tokens)))
        .table_0(array![[0, 0, 0, 1, 1, 2, 0]]);
    for backend in BACKENDS {
        let seen = attn.run(backend, &inputs).unwrap().weights().unwrap().mapv(|p| p > 0.0);
        assert_eq!(seen, ArrayD::from_shape_fn(vec![tokens; 2], |at| sees(at[0], at[1])));
    }
}

#[test]
fn masks() {
    let (new, ids) = (Attention::new, [0, 0, 0, 1, 1, 2, 0]);
    let by_document = new().mask_mod(|b, _, i, j| documents(Table::integers(0), b, i, j));
    assert_sees(by_document, 7, |i, j| ids[i] == ids[j]);
    assert_sees(new().mask_mod(|_, _, i, j| prefix_lm(70, i, j)), 200, |i, j| j < 70 || j <= i);
    assert_sees(new().mask_mod(|_, _, i, j| chunks(90, i, j)), 200, |i, j| {
        i / 90 == j / 90 && j <= i
    });
    // NATTEN moves the kernel's centre inwards.
    let near = |query: usize, key: usize, length: usize, reach: usize| {
        query.clamp(reach, length - 1 - reach).abs_diff(key) <= reach
    };
    assert_sees(
        new().mask_mod(|_, _, i, j| neighbourhood_2d([15, 13], [3, 5], i, j)),
        195,
        |i, j| near(i / 13, j / 13, 15, 1) && near(i % 13, j % 13, 13, 2),
    );
}

/// The result of a score function that sees only one key, for each of so many queries.
fn results(attn: Attention, queries: usize) -> Vec<i32> {
    let inputs = Inputs::from_scores(Array2::<f32>::zeros((queries, 1)));
    let [exact, found] = BACKENDS.map(|backend| {
        let output = attn.clone().stats(Stats::MAX_LOGIT).run(backend, &inputs).unwrap();
        Vec::from_iter(output.max_logit().unwrap().iter().map(|&x| x as i32))
    });
    assert_eq!(exact, found);
    exact
}

/// The starts are those of `_relative_position_bucket` in Hugging Face's T5, with 32 buckets up to 128.
#[test]
fn t5_buckets() {
    let bucket =
        |starts: &[i32], far: i32| starts.iter().filter(|&&start| start <= far).count() as i32;
    let both_ways = [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91];
    let logarithmic = [19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113];
    let one_way = Vec::from_iter((1..=16).chain(logarithmic));
    let of = |bidirectional| {
        let attn = Attention::new()
            .score_mod(|_, _, _, i, j| t5_bucket(32, 128, bidirectional, i, j + 200).to_real());
        results(attn, 400)
    };
    let behind = || -200..200i32;
    let expected = behind().map(|far| bucket(&both_ways, far.abs()) + if far < 0 { 16 } else { 0 });
    assert_eq!(of(true), Vec::from_iter(expected));
    assert_eq!(of(false), Vec::from_iter(behind().map(|far| bucket(&one_way, far))));
}

#[test]
fn swin_positions() {
    let attn = Attention::new()
        .score_mod(|_, _, _, pair, _| swin_relative_position([2, 3], pair / 6, pair % 6).to_real());
    let index = |pair: i32| {
        let (i, j) = (pair / 6, pair % 6);
        (i / 3 - j / 3 + 1) * 5 + (i % 3 - j % 3 + 2)
    };
    assert_eq!(results(attn, 36), Vec::from_iter((0..36).map(index)));
}
