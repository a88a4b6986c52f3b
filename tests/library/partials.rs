//! Keys in shards: `partial`, `merge` and `finish`.

use crate::errors::assert_names;
use crate::support::Owned;
use crate::support::backends::{backends, default_backends};
use crate::support::inputs::{Shape, every_option, plain, shard};
use crate::support::runs::assert_passes;
use attnscope::{
    Attention, Backend, DType, Expected, Mask, Partial, Reference, Stats, finish, merge,
};
use std::ops::Range;

const KEYS: usize = 900;
/// One key, none, a part of the prefix, a shard that is split again, and the rest.
const SHARDS: [Range<usize>; 5] = [0..1, 1..1, 1..5, 5..771, 771..KEYS];

fn options() -> Attention {
    every_option().mask(Mask::causal().window(400).keep_first(3)).stats(Stats::all().per_row())
}

fn shape() -> Shape {
    Shape::new(9, KEYS).batch(2).heads(4, 2)
}

fn part(attn: &Attention, backend: &dyn Backend, inputs: &Owned, keys: Range<usize>) -> Partial {
    attn.partial(backend, &shard(inputs, keys.clone()), keys.start, KEYS).unwrap()
}

#[test]
fn shards_finish_as_the_whole_in_any_order() {
    let attn = options();
    for inputs in [
        shape().every_tensor(),
        shape().dtype(DType::F16).every_tensor(),
        shape().with_every_tensor(shape().qk()),
    ] {
        let expected = Expected::strict(&attn, &inputs).unwrap();
        for (name, backend) in backends(&attn, &inputs) {
            let parts = SHARDS.map(|keys| part(&attn, &*backend, &inputs, keys));
            for order in [[0, 1, 2, 3, 4], [4, 3, 2, 1, 0], [1, 3, 0, 4, 2]] {
                let output = finish(&*backend, &order.map(|index| parts[index].clone())).unwrap();
                assert_eq!(
                    output.get("out").map(|out| out.dtype()),
                    inputs.v.as_ref().map(|v| v.dtype())
                );
                assert_passes(&format!("{name} in order {order:?}"), &output, &expected);
            }
        }
    }
}

#[test]
fn parts_from_any_backend_merge_in_a_tree_on_any_other() {
    let (attn, inputs) = (options(), shape().every_tensor());
    let expected = Expected::strict(&attn, &inputs).unwrap();
    let backends = backends(&attn, &inputs);
    for first in 0..backends.len() {
        let mut turns = backends.iter().cycle().skip(first).map(|(_, backend)| &**backend);
        let mut next = || turns.next().unwrap();
        let [a, b, c, d, e] = SHARDS.map(|keys| part(&attn, next(), &inputs, keys));
        let apart = merge(next(), &[e, a]).unwrap();
        assert_eq!(apart.keys(), [0..1, 771..KEYS]);
        let middle = merge(next(), &[d, b, c]).unwrap();
        let whole = merge(next(), &[apart, middle]).unwrap();
        assert_eq!(whole.keys(), std::slice::from_ref(&(0..KEYS)));
        let output = finish(next(), &[whole]).unwrap();
        assert_passes(&format!("starting on {}", backends[first].0), &output, &expected);
    }
}

#[test]
fn a_hundred_shards_finish_at_once() {
    let (attn, inputs) = (plain(), shape().qkv());
    let shards =
        (0..KEYS).step_by(9).map(|first| part(&attn, &Reference, &inputs, first..first + 9));
    let (parts, expected): (Vec<_>, _) =
        (shards.collect(), Expected::strict(&attn, &inputs).unwrap());
    for (name, backend) in default_backends() {
        assert_passes(&name, &finish(&*backend, &parts).unwrap(), &expected);
    }
}

#[test]
fn parts_that_do_not_belong_together_are_refused() {
    let (attn, inputs) = (plain(), shape().qkv());
    let of = |attn: &Attention, inputs: &Owned, keys| part(attn, &Reference, inputs, keys);
    let early = |inputs: &Owned| of(&attn, inputs, 0..500);
    let late = |inputs: &Owned| of(&attn, inputs, 500..KEYS);
    let with_sink = |logit: f32| inputs.clone().sink(vec![logit; 4]);
    let with_temperature = |temperature: f32| inputs.clone().temperature(vec![temperature]);
    let cases = [
        (vec![], "none"),
        (vec![early(&inputs), of(&attn, &inputs, 499..KEYS)], "499..500 twice"),
        (vec![early(&inputs), of(&plain().softmax_1(), &inputs, 500..KEYS)], "options"),
        (vec![early(&inputs), late(&shape().batch(1).qkv())], "shape"),
        (vec![early(&with_sink(0.0)), late(&with_sink(1.0))], "sink"),
        (vec![early(&with_temperature(1.0)), late(&with_temperature(2.0))], "temperature"),
    ];
    for (_, backend) in default_backends() {
        for (parts, found) in &cases {
            assert_names(&merge(&*backend, parts).unwrap_err(), "partials", found);
            assert_names(&finish(&*backend, parts).unwrap_err(), "partials", found);
        }
        assert_names(&finish(&*backend, &[early(&inputs)]).unwrap_err(), "partials", "0..500");
    }
}

#[test]
fn a_shard_must_be_attention_within_the_whole_and_without_weights() {
    let shape = Shape::new(2, 10);
    for (_, backend) in default_backends() {
        let error = |attn: Attention, inputs, first| {
            attn.partial(&*backend, &inputs, first, 15).unwrap_err()
        };
        assert_names(&error(plain(), shape.qkv(), 6), "total_keys", "15");
        assert_names(&error(plain(), shape.qkv(), usize::MAX), "total_keys", "15");
        assert_names(&error(plain().stats(Stats::WEIGHTS), shape.qkv(), 0), "stats", "weights");
        assert_names(&error(plain(), shape.scores(), 0), "q", "none");
        assert_names(&error(plain(), shape.qkv().mask(vec![true; 10]), 0), "mask", "[10]");
    }
}
