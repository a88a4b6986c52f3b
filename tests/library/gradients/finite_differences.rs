//! The reference's gradients, against central differences of its own forward results in f64.

use super::edit;
use crate::support::Owned;
use crate::support::gradients::{keeping_gradients, with_gradients};
use crate::support::inputs::{Shape, normal};
use crate::support::variants::{every_variant, with_tables};
use attnscope::functions::Table;
use attnscope::ndarray::Dimension;
use attnscope::{Attention, Expected, Gradients, Inputs, Mask, Stats};

/// Inputs are rounded to multiples of this, so that f32 holds them exactly a step to either side.
const STEP: f32 = 1.0 / 65_536.0;
/// A central difference is off by about the square of the step.
const BOUND: f64 = 1e-7;

/// Every call gives the gradients of those of these that it has.
const ALWAYS: [&str; 6] = ["q", "k", "v", "scores", "sink", "temperature"];
const IF_ASKED: [&str; 4] = ["bias", "alibi", "table_1", "table_3"];

/// The loss that has the incoming gradients of `inputs` as its own.
fn loss(attn: &Attention, inputs: &Owned) -> f64 {
    let forward = keeping_gradients(inputs, &[]);
    let attn = attn.clone().stats(Stats::ENTROPY | Stats::LSE);
    let results = Expected::strict(&attn, &forward).unwrap();
    let terms = inputs.iter().filter_map(|(name, gradient)| {
        // The `lse` of a row that sees nothing is -inf, whatever the inputs are.
        let constant_as_zero = |x: f64| if x == f64::NEG_INFINITY { 0.0 } else { x };
        let result = results.get(name.strip_prefix("d_")?).unwrap().mapv(constant_as_zero);
        Some((result * gradient.to_f32().mapv(f64::from)).sum())
    });
    terms.sum()
}

/// Checks every element of every gradient, from each incoming gradient alone and from all at once.
#[track_caller]
fn assert_differentiates(label: &str, attn: &Attention, mut inputs: Owned) {
    let asked = Vec::from_iter(IF_ASKED.into_iter().filter(|name| inputs.get(name).is_some()));
    let attn = &attn
        .clone()
        .gradients(asked.iter().map(|name| name.parse::<Gradients>().unwrap()).collect());
    let names = [&ALWAYS[..], &asked].concat();
    for name in &names {
        edit(&mut inputs, name, |x| x.mapv_inplace(|x| (x / STEP).round() * STEP));
    }
    let incoming: Vec<_> =
        inputs.iter().map(|(name, _)| name).filter(|name| name.starts_with("d_")).collect();
    assert!(!incoming.is_empty(), "{label}");
    for kept in incoming.chunks(1).chain([&incoming[..]]) {
        let inputs = keeping_gradients(&inputs, kept);
        let expected = Expected::strict(attn, &inputs).unwrap();
        for name in &names {
            let gradient = expected.get(&format!("d_{name}"));
            let shapes =
                (gradient.as_ref().map(|x| x.shape()), inputs.get(name).map(|x| x.shape()));
            assert_eq!(shapes.0, shapes.1, "{label}: `d_{name}`");
            for (index, &found) in gradient.iter().flat_map(|all| all.indexed_iter()) {
                let [above, below] = [STEP, -STEP].map(|step| {
                    let mut moved = inputs.clone();
                    edit(&mut moved, name, |x| x[&index] += step);
                    loss(attn, &moved)
                });
                let slope = (above - below) / f64::from(2.0 * STEP);
                assert!(
                    (found - slope).abs() <= BOUND * slope.abs().max(1.0),
                    "{label}, from {kept:?}: `d_{name}` is {found} at {:?}, not {slope}",
                    index.slice()
                );
            }
        }
    }
}

fn small() -> Shape {
    Shape::new(3, 5).batch(2).heads(4, 2).features(3, 2)
}

#[test]
fn each_option_alone() {
    let (shape, new) = (small().batch(1).heads(2, 1), Attention::new);
    for attn in [
        new(),
        new().mask(Mask::causal()),
        new().mask(Mask::causal().query_offset(-1)),
        new().mask(Mask::none().lookahead(1).query_offset(0)),
        new().mask(Mask::causal().window(2).keep_first(1)),
        new().scale(-1.25),
        new().softcap(0.75),
        new().temperature(0.5),
        new().softmax_1(),
    ] {
        for main in [shape.qkv(), shape.scores()] {
            assert_differentiates(&format!("{attn:?}"), &attn, with_gradients(main));
        }
    }
}

#[test]
fn each_optional_tensor_alone() {
    let shape = small().heads(2, 1);
    for (name, tensor) in shape.with_every_tensor(Inputs::default()).iter() {
        for mut inputs in [shape.qkv(), shape.scores()] {
            *inputs.field_mut(name).unwrap() = Some(tensor.clone());
            assert_differentiates(name, &Attention::new(), with_gradients(inputs));
        }
    }
}

#[test]
fn everything_at_once() {
    let mask = Mask::none().lookahead(1).window(2).keep_first(1);
    let attn = Attention::new().mask(mask).scale(0.8).softcap(1.5);
    for (label, main) in
        [("qkv", small().qkv()), ("qk", small().qk()), ("scores", small().scores())]
    {
        let inputs = small().with_every_tensor(main).alibi(vec![0.5f32, 0.25, 0.125, 0.0]);
        assert_differentiates(label, &attn, with_gradients(inputs));
    }
}

#[test]
fn every_variant_with_every_tensor() {
    let (shape, options) = (small().heads(2, 1), Attention::new().scale(0.8).softcap(1.5));
    for (label, main) in [("qkv", shape.qkv()), ("scores", shape.scores())] {
        let inputs = with_tables(shape, 4, shape.with_every_tensor(main));
        let attn = every_variant(options.clone(), Stats::empty());
        assert_differentiates(label, &attn, with_gradients(inputs));
    }
}

#[test]
fn each_operation_of_a_score_function() {
    let attn = Attention::new().score_mod(|x, _, _, i, j| {
        let [a, b] = [i, j].map(|index| Table::floats(1).at([index]));
        let smooth = (x * a).tanh() / (b * b + 1.0) - (x * x + 0.5).log() + (0.1 * x - b).exp();
        // The root and the logarithm are not finite where they are not chosen.
        let in_pieces = x.abs() * a.floor() + x.max(0.0).sqrt() * x.min(b);
        smooth + in_pieces + x.gt(0.0).select(x.log() * x * x, -x)
    });
    let inputs = small().batch(1).heads(2, 1).scores().table_1(normal(1, &[4]));
    assert_differentiates("operations", &attn, with_gradients(inputs));
}

#[test]
fn packed_sequences() {
    let inputs = Inputs::new(normal(1, &[2, 6, 2]), normal(2, &[1, 9, 2]), normal(3, &[1, 9, 3]))
        .query_starts(vec![0, 2, 2, 5])
        .key_starts(vec![0, 3, 4, 8])
        .alibi(vec![0.5f32, 0.25])
        .sink(normal(4, &[2]));
    let attn = Attention::new().mask(Mask::causal()).dropout(0.3, 1);
    assert_differentiates("packed", &attn, with_gradients(inputs));
}

#[test]
fn a_broadcast_temperature_sums_over_the_rows_that_share_it() {
    let shape = small().heads(2, 1).features(1, 1);
    let shapes: [&[usize]; 6] = [&[], &[3], &[2, 1], &[2, 3], &[2, 1, 1], &[2, 1, 3]];
    for own in shapes {
        let inputs = shape.qkv().temperature(normal(9, own).mapv(|x| 0.5 + x.abs()));
        assert_differentiates(&format!("{own:?}"), &Attention::new(), with_gradients(inputs));
    }
}

#[test]
fn broadcast_gradients_of_statistics_reach_every_row() {
    let inputs = small().qkv().sink(normal(1, &[4])).d_entropy(normal(2, &[4, 1]));
    assert_differentiates("broadcast", &Attention::new(), inputs.d_lse(normal(3, &[])));
}

#[test]
fn other_ranks() {
    let qkv = |q: &[usize], kv: &[usize]| Inputs::new(normal(1, q), normal(2, kv), normal(3, kv));
    let of_five_axes = Inputs::from_scores(normal(4, &[2, 2, 2, 2, 3]))
        .temperature(normal(5, &[2, 1, 2, 1]).mapv(|x| 0.5 + x.abs()))
        .sink(normal(6, &[2]));
    for (label, inputs) in [
        ("rank 2", qkv(&[3, 2], &[4, 2])),
        ("rank 3", qkv(&[2, 3, 2], &[1, 4, 2])),
        ("one row of scores", Inputs::from_scores(normal(4, &[5]))),
        ("scores of rank 5", of_five_axes),
    ] {
        assert_differentiates(label, &Attention::new(), with_gradients(inputs));
    }
}
