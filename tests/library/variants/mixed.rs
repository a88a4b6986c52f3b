//! The variants together, and with every other option, against the reference.

use super::{all_tensors, everything, variants_alone};
use crate::binding_limit::assert_splits;
use crate::device::{prepare, submit, upload};
use crate::properties::{config, masks, shapes};
use crate::support::backends::{backends, default_backends, gpu};
use crate::support::gradients::{with_gradients, with_gradients_times};
use crate::support::inputs::{Shape, normal, shard};
use crate::support::runs::{assert_accurate, assert_close, assert_passes, assert_same_bits};
use crate::support::serving::{batch, packed, paged, ragged};
use crate::support::variants::{EVERY_GRADIENT, every_variant, with_tables};
use attnscope::ndarray::s;
use attnscope::{
    Attention, Cpu, DType, Expected, Gradients, Inputs, Mask, Measure, Reference, Stats, finish,
};
use proptest::prelude::*;

proptest! {
    #![proptest_config(config(12))]

    #[test]
    fn any_shape_and_mask_matches_the_reference(
        shape in shapes(),
        mask in masks(),
        document in 1..200usize,
        operation in 0..3,
    ) {
        let (attn, inputs) = match operation {
            0 => (everything(), all_tensors(shape, document, shape.qkv())),
            1 => (everything(), all_tensors(shape, document, shape.scores())),
            _ => (variants_alone(), with_tables(shape, document, shape.qkv())),
        };
        assert_accurate(&attn.mask(mask), &with_gradients(inputs));
    }
}

/// Long enough for empty, full and mixed tiles.
fn tiled() -> Shape {
    Shape::new(270, 270).batch(2).heads(2, 2)
}

#[test]
fn half_types_with_every_statistic_and_gradient() {
    let attn = every_variant(Attention::new(), Stats::all()).gradients(EVERY_GRADIENT).top(16);
    let shape = tiled().batch(1).dtype(DType::F16);
    let inputs =
        with_tables(shape, 140, shape.qkv()).bias(normal(1, &[270])).alibi(vec![0.1f32; 2]);
    assert_accurate(&attn, &with_gradients(inputs));
    let shape = tiled().dtype(DType::BF16);
    assert_accurate(&variants_alone(), &with_gradients(with_tables(shape, 140, shape.qkv())));
}

#[test]
fn keys_that_are_split_and_calls_with_nothing_in_them() {
    for shape in [Shape::new(2, 9000), Shape::new(3, 0), Shape::new(0, 3), tiled().batch(0)] {
        let inputs = with_tables(shape, 8000, shape.qkv());
        assert_accurate(&variants_alone(), &with_gradients(inputs));
    }
    let long = Shape::new(2, 40_000);
    let attn = everything().mask(Mask::none());
    assert_accurate(&attn, &with_gradients(all_tensors(long, 39_000, long.scores())));
}

#[test]
fn scores_of_rank_5_number_their_sequences_in_order() {
    let inputs = Inputs::from_scores(normal(1, &[2, 3, 2, 9, 11]))
        .bias(normal(2, &[3, 1, 9, 11]))
        .alibi(vec![0.5f32, 0.25]);
    let inputs = with_tables(Shape::new(9, 11).batch(6).heads(2, 2), 4, inputs);
    assert_accurate(&variants_alone().gradients(EVERY_GRADIENT), &with_gradients(inputs));
}

#[test]
fn tensors_past_the_binding_limit_split() {
    let attn = everything().mask(Mask::none().lookahead(1500).window(2500).keep_first(4));
    for shape in [Shape::new(50, 91).heads(12, 4), Shape::new(3, 1801), Shape::new(1100, 21)] {
        assert_splits(&attn, &with_gradients_times(all_tensors(shape, 700, shape.qkv()), 16.0));
    }
}

#[test]
fn packed_sequences_and_pages_count_from_their_own_starts() {
    let attn = every_variant(Attention::new().mask(Mask::causal()), Stats::KEY_MASS)
        .gradients(EVERY_GRADIENT - Gradients::BIAS);
    let dense = ragged(with_tables(batch(), 20, batch().qkv())).alibi(vec![0.1f32; 4]);
    let of_dense = attn.run(&Reference, &dense).unwrap();
    let served = with_gradients(packed(dense.clone()));
    assert_accurate(&attn, &served);
    // The fifth sequence has two queries, after 36, 1, 0 and 7 rows.
    let of_packed = attn.run(&Reference, &served).unwrap();
    let [dense_out, packed_out] =
        [&of_dense, &of_packed].map(|output| output.out::<f32>().unwrap());
    assert_eq!(dense_out.slice(s![4, .., ..2, ..]), packed_out.slice(s![.., 44..46, ..]));

    let in_pages = paged(dense.clone(), 5);
    assert_accurate(&attn, &in_pages);
    assert_same_bits("pages", &attn.run(&Reference, &in_pages).unwrap(), &of_dense);
}

#[test]
fn shards_that_start_at_any_key_merge_to_the_whole() {
    let (attn, shape) = (variants_alone().stats(Stats::ENTROPY), tiled());
    let inputs = with_tables(shape, 140, shape.qkv());
    let expected = Expected::strict(&attn, &inputs).unwrap();
    for (name, backend) in backends(&attn, &inputs) {
        let parts = [0..61, 61..131, 131..270].map(|keys| {
            attn.partial(&*backend, &shard(&inputs, keys.clone()), keys.start, 270).unwrap()
        });
        assert_passes(&name, &finish(&*backend, &parts).unwrap(), &expected);
    }
}

#[test]
fn the_measures_follow_both_functions() {
    let attn = variants_alone();
    let other = Attention::new().mask_mod(|_, _, i, j| (i - j).abs().lt(30));
    let dense = with_tables(tiled(), 100, tiled().qk());
    let served = packed(ragged(with_tables(batch(), 20, batch().qk())));
    for (inputs, measure) in [
        (&dense, Measure::Weights { heads: 1..2, queries: 150..260 }),
        (&dense, Measure::PooledWeights { rows: 7, columns: 9 }),
        (&dense, Measure::TotalVariation(other.clone())),
        (&served, Measure::TotalVariation(other)),
    ] {
        let exact = attn.measure(&Reference, inputs, &measure).unwrap().mapv(f64::from);
        for (name, backend) in default_backends() {
            let found = attn.measure(&*backend, inputs, &measure).unwrap();
            assert_close(&format!("{name}, {measure:?}"), &found.into(), &exact, 1e-5);
        }
    }
    for (name, backend) in default_backends() {
        assert_eq!(attn.solve_temperature(&*backend, &dense, 1.5).unwrap().unreached, 0, "{name}");
    }
}

#[test]
fn a_plan_finds_the_tiles_itself_and_follows_changes_to_its_tables() {
    let (attn, shape) = (variants_alone(), tiled());
    let with = |document| with_gradients(with_tables(shape, document, shape.qkv()));
    let on_device = upload(gpu(), &with(30));
    let (plan, outputs, bound) = prepare(gpu(), &attn, &on_device);
    for document in [200, 70] {
        let inputs = with(document);
        let ids = inputs.table_0.as_ref().unwrap().as_array::<i32>().unwrap();
        let (table, bytes) = (on_device.table_0.as_ref().unwrap(), ids.as_slice().unwrap());
        gpu().queue().write_buffer(table.buffer(), table.offset(), bytemuck::cast_slice(bytes));
        submit(gpu(), |encoder| bound.record(encoder));
        let expected = Expected::strict(&attn, &inputs).unwrap();
        assert_passes("its own tiles", &plan.read(&outputs).unwrap(), &expected);

        let given = attn.clone().mask_tiles(attn.find_mask_tiles(&inputs).unwrap());
        let (plan, outputs, bound) = prepare(gpu(), &given, &on_device);
        submit(gpu(), |encoder| bound.record(encoder));
        assert_passes("given tiles", &plan.read(&outputs).unwrap(), &expected);
    }
}

#[test]
fn keys_that_share_an_offset_keep_their_accuracy_under_an_added_bias_and_packed_gradients() {
    let bias = attnscope::functions::Table::floats(0);
    let attn = Attention::new()
        .score_mod(|score, _, _, i, j| score + bias.at([i - j]))
        .gradients(Gradients::TABLE_0)
        .stats(Stats::TOP_KEYS);
    let k = normal(2, &[1, 200, 12]) + normal(20, &[12]) * 3000.0;
    let inputs = Inputs::new(normal(1, &[2, 200, 12]), k, normal(3, &[1, 200, 16]))
        .query_starts(vec![0, 90, 197])
        .table_0(normal(4, &[50]))
        .d_out(normal(5, &[2, 200, 16]));
    let output = attn.run(&Cpu, &inputs).unwrap();
    assert_passes("Cpu", &output, &Expected::strict(&attn, &inputs).unwrap());
}
