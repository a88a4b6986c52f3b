//! Each operation of a function, against the same arithmetic in plain Rust.

use crate::support::runs::run_everywhere;
use attnscope::functions::{Int, Real, Table, Value};
use attnscope::ndarray::{Array2, Array3, array};
use attnscope::{Attention, Inputs, Stats};

/// Each head takes the result of one operation.
fn by_head<'a>(h: Int<'a>, results: &[Real<'a>]) -> Real<'a> {
    (0..).zip(results).fold(results[0], |others, (head, &own)| h.eq(head).select(own, others))
}

/// With one key a row, `max_logit` is the function's result.
fn logits_are(attn: Attention, scores: &[f32], expected: &[Vec<f64>], tables: bool) {
    let all = Array3::from_shape_fn((expected.len(), scores.len(), 1), |(_, row, _)| scores[row]);
    let mut inputs = Inputs::from_scores(all);
    if tables {
        inputs = inputs
            .table_0(array![[1.5f32, 2.5, 3.5], [4.5, 5.5, 6.5]])
            .table_1(vec![i32::MIN, -7, 0, 7, i32::MAX])
            .table_2(Array2::from_shape_fn((2, 2), |(row, column)| row == column));
    }
    run_everywhere(&attn.stats(Stats::MAX_LOGIT), &inputs)
        .each_is("max_logit", |at| expected[at[0]][at[1]]);
}

#[test]
fn reals() {
    let attn = Attention::new().score_mod(|x, _, h, _, _| {
        let arithmetic = [x + 1.5, 2.0 - x, -x * x, 3.0 / x, x.abs(), x.floor()];
        let curves = [x.exp(), x.log(), x.tanh(), x.sqrt(), x.to_int().to_real()];
        let limits = [x.log().min(0.25), 0.25.beside(x).max(x.sqrt())];
        let tests = [x.lt(0.5), x.le(0.5), x.gt(0.5), x.ge(0.5), x.eq(0.5), !x.ne(0.5) | x.lt(0.0)];
        by_head(h, &[&arithmetic[..], &curves, &limits, &tests.map(|x| x.to_real())].concat())
    });
    let scores = [-2.5, -0.75, 0.0, 0.25, 0.5, 1.0, 2.75];
    // A logit of +inf makes its row NaN.
    let finite = |x: f64| if x == f64::INFINITY { f64::NAN } else { x };
    let operations: [fn(f64) -> f64; 19] = [
        |x| x + 1.5,
        |x| 2.0 - x,
        |x| -x * x,
        |x| 3.0 / x,
        f64::abs,
        f64::floor,
        f64::exp,
        f64::ln,
        f64::tanh,
        f64::sqrt,
        f64::trunc,
        |x| if x < 0.0 { f64::NAN } else { x.ln().min(0.25) },
        |x| if x < 0.0 { f64::NAN } else { x.sqrt().max(0.25) },
        |x| (x < 0.5).into(),
        |x| (x <= 0.5).into(),
        |x| (x > 0.5).into(),
        |x| (x >= 0.5).into(),
        |x| (x == 0.5).into(),
        |x| (x == 0.5 || x < 0.0).into(),
    ];
    let expected = operations.map(|of| scores.map(|x| finite(of(x.into()))).to_vec());
    logits_are(attn, &scores, &expected, false);
}

#[test]
fn integers_round_down_as_in_python_and_tables_clamp() {
    let (floats, integers, flags) = (Table::floats(0), Table::integers(1), Table::integers(2));
    let attn = Attention::new().score_mod(|_, _, h, i, _| {
        // The least i32, -7, 0, 7 and the largest.
        let x = integers.at([i]);
        let wrapped = [x / 3, x / -3, x / 4, x / -1, x / 0, 20 / x, x + 1, x.abs(), x * 2];
        let small =
            [x % 3, x % -3, x % 4, x % 0, (20 % x) % 100, x.min(2).max(-2), flags.at([i, i - 1])];
        let cast = ((x.to_real() * 4.0).to_int() / 128) % 100;
        let results = wrapped.map(|x| x % 100).into_iter().chain(small).chain([cast]);
        let reads = [floats.at([i - 1, i - 2]), floats.at([x, -x])];
        by_head(h, &Vec::from_iter(results.map(Int::to_real).chain(reads)))
    });
    // From Python, with NumPy's int32 where a result wraps or a divisor is 0.
    let expected: [[i32; 5]; 17] = [
        [17, 97, 0, 2, 82],
        [82, 2, 0, 97, 17],
        [88, 98, 0, 1, 11],
        [52, 7, 0, 93, 53],
        [0, 0, 0, 0, 0],
        [99, 97, 0, 2, 0],
        [53, 94, 1, 8, 52],
        [52, 7, 0, 7, 47],
        [0, 86, 0, 14, 98],
        [1, 2, 0, 1, 1],
        [-2, -1, 0, -2, -2],
        [0, 1, 0, 3, 3],
        [0, 0, 0, 0, 0],
        [72, 99, 0, 6, 20],
        [-2, -2, 0, 2, 2],
        [1, 0, 1, 1, 1],
        [84, 99, 0, 0, 15],
    ];
    let mut expected = Vec::from_iter(expected.map(|row| row.map(f64::from).to_vec()));
    expected.extend([vec![1.5, 1.5, 4.5, 5.5, 6.5], vec![1.5, 3.5, 1.5, 4.5, 4.5]]);
    logits_are(attn, &[0.0; 5], &expected, true);
}

#[test]
fn minus_infinity_hides_its_key_even_under_a_softcap_and_a_hidden_nan_has_no_effect() {
    let attn = Attention::new()
        .score_mod(|score, _, _, _, j| j.eq(1).select(f32::NEG_INFINITY, score.sqrt()))
        .mask_mod(|_, _, _, j| j.ne(2))
        .softcap(2.0)
        .scale(1.0)
        .stats(Stats::VISIBLE_KEYS);
    let k = array![[4.0f32], [9.0], [-1.0], [4.0]];
    let v = array![[1.0f32], [f32::NAN], [f32::INFINITY], [3.0]];
    let inputs = Inputs::new(array![[1.0f32]], k, v).d_out(array![[1.0f32]]);
    // Each visible score's gradient is its weight, times its value less 2, times both slopes.
    let slope = 0.5 * (1.0 - 1f64.tanh().powi(2)) * 0.25;
    run_everywhere(&attn, &inputs)
        .all_are("out", 2.0)
        .all_are("visible_keys", 2.0)
        .are("d_k", &[-slope, 0.0, 0.0, slope]);
}
