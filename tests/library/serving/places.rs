//! Where keys and queries lie makes no difference to any result.

use super::{EVERY_STATISTIC, assert_like_dense, assert_passes_as_dense, packable, per_row};
use crate::support::Owned;
use crate::support::backends::default_backends;
use crate::support::inputs::{FEATURES, Shape, every_option, normal, plain, shard};
use crate::support::runs::{assert_close, run_everywhere};
use crate::support::serving::{batch, packed, paged, ragged, token_major};
use attnscope::analysis::{SinkRule, find_sinks};
use attnscope::ndarray::{Array2, ArrayD, s};
use attnscope::{DType, Expected, Inputs, Mask, Reference, Stats, Tensor, finish, merge};

/// Its window ends inside the sequences, and inside pages.
fn windowed() -> Mask {
    Mask::none().lookahead(3).window(21).keep_first(5)
}

#[test]
fn pages_of_any_size_and_layout_give_the_dense_results() {
    let mut dense = ragged(batch().every_tensor());
    // Left padding, from which the kept keys count.
    let mut mask = dense.mask.take().unwrap().into_array::<bool>().unwrap();
    mask.slice_mut(s![4, .., .., ..7]).fill(false);
    let (attn, dense) = (every_option().mask(windowed()), dense.mask(mask));
    for page_size in [1, 5, 16] {
        assert_like_dense(&attn, &paged(dense.clone(), page_size), &dense);
    }
    assert_like_dense(&attn, &token_major(paged(dense.clone(), 5)), &dense);
    assert_like_dense(&attn.stats(Stats::all()), &paged(dense.clone(), 16), &dense);
}

#[test]
fn packed_sequences_give_the_dense_results() {
    let dense = packable(batch().qkv());
    for served in [packed(dense.clone()), packed(token_major(paged(dense.clone(), 5)))] {
        for mask in [windowed(), Mask::causal().query_offset(-2), Mask::none()] {
            assert_like_dense(&per_row().mask(mask), &served, &dense);
        }
        assert_like_dense(&per_row().mask(windowed()).stats(EVERY_STATISTIC), &served, &dense);
    }
}

#[test]
fn so_they_do_in_a_half_type() {
    let dense = ragged(batch().dtype(DType::F16).qkv());
    let attn = plain().mask(Mask::causal()).softmax_1();
    assert_like_dense(&attn, &packed(paged(dense.clone(), 16)), &dense);
    assert_like_dense(&attn.stats(EVERY_STATISTIC), &packed(dense.clone()), &dense);
}

#[test]
fn query_starts_alone_give_each_sequence_a_call_of_its_own() {
    let starts = [0, 0, 70, 71, 71, 104];
    let [q, k, v] =
        [(0, 2), (1, 1), (2, 1)].map(|(seed, heads)| normal(seed, &[heads, 104, FEATURES]));
    let (attn, all) = (plain().mask(Mask::causal()), Inputs::<Tensor>::new(q, k, v));
    let runs = run_everywhere(&attn, &all.clone().query_starts(starts.to_vec()));
    for rows in starts.windows(2).map(|pair| pair[0] as usize..pair[1] as usize) {
        let alone = all.try_map(|_, tensor| tensor.view().slice(1, rows.clone())).unwrap();
        let expected = Expected::strict(&attn, &alone).unwrap();
        for (label, output) in &runs.0 {
            let own = output.iter().map(|(name, all)| (name, all.slice(1, rows.clone()).unwrap()));
            let validation = expected.check(own).unwrap();
            assert!(validation.passed(), "rows {rows:?} of {label}\n{validation}");
        }
    }
}

#[test]
fn no_sequences_leave_only_padding() {
    let x = normal(0, &[1, 3, FEATURES]);
    let inputs = Inputs::new(normal(1, &[2, 3, FEATURES]), &x, &x).query_starts(vec![0]);
    run_everywhere(&plain(), &inputs).all_are("out", 0.0).all_are("argmax", -1.0);
}

/// Its keys are split over several workgroups, which must each find their pages.
#[test]
fn a_long_sequence_may_lie_in_pages_backwards() {
    let (pages, page_size) = (600, 15);
    let dense = Shape::new(2, pages * page_size).heads(2, 1).qkv().key_lengths(vec![8990]);
    let pool = |tensor: &Option<Tensor<'_>>| {
        let values = tensor.as_ref().unwrap().to_f32();
        let pool = values.to_shape((pages, 1, page_size, FEATURES)).unwrap();
        Some(pool.slice(s![..;-1, .., .., ..]).as_standard_layout().into_owned().into())
    };
    let table = Array2::from_shape_fn((1, pages), |(_, entry)| (pages - 1 - entry) as i32);
    let mut served = dense.clone().page_table(table);
    (served.k, served.v) = (pool(&dense.k), pool(&dense.v));
    assert_like_dense(&plain().mask(Mask::causal()), &served, &dense);
}

/// A shard of a table's entries, or of the token axis, with the total that it is part of.
pub fn shards(served: &Owned, page_size: usize) -> Vec<(Inputs<Tensor<'_>>, usize, usize)> {
    let Some(table) = &served.page_table else {
        let total = served.k.as_ref().unwrap().shape()[1];
        return [0..20, 100..total, 20..100]
            .map(|keys| (shard(served, keys.clone()), keys.start, total))
            .into();
    };
    let width = table.shape()[1];
    let part = |entries: std::ops::Range<usize>| {
        let own = table.view().slice(1, entries.clone()).unwrap();
        (served.map(Tensor::view).page_table(own), entries.start * page_size, width * page_size)
    };
    [0..2, 9..width, 2..9].map(part).into()
}

#[test]
fn partial_results_merge_over_pages_and_over_the_token_axis() {
    let (attn, dense) = (per_row().mask(windowed()), packable(batch().qkv()));
    let expected = Expected::strict(&attn, &dense).unwrap();
    for served in [packed(dense.clone()), packed(paged(dense.clone(), 5))] {
        for (name, backend) in default_backends() {
            let partial =
                |(part, first, total)| attn.partial(&*backend, &part, first, total).unwrap();
            let mut parts: Vec<_> = shards(&served, 5).into_iter().map(partial).collect();
            let ends = merge(&*backend, &parts[..2]).unwrap();
            let output = finish(&*backend, &[parts.remove(2), ends]).unwrap();
            assert_passes_as_dense(&name, &output, &served, &expected);
        }
    }
}

#[test]
fn sinks_count_from_the_start_of_each_sequence() {
    let shape = batch();
    let mut k = ArrayD::<f32>::zeros(&[shape.batch, 2, shape.keys, FEATURES][..]);
    k.slice_mut(s![.., 1, 3, ..]).fill(1.5);
    let q = ArrayD::<f32>::ones(&[shape.batch, 4, shape.queries, FEATURES][..]);
    let dense = ragged(Inputs::from_qk(q, k));
    let attn = plain().mask(Mask::causal()).stats(EVERY_STATISTIC);
    let rule = SinkRule::new().fewest_queries(1);
    let sinks =
        |inputs: &Owned, rule: &SinkRule| find_sinks(&attn.run(&Reference, inputs).unwrap(), rule);
    let expected = sinks(&dense, &rule).unwrap();
    let places: Vec<_> = expected.iter().map(|sink| (sink.head, sink.key, sink.queries)).collect();
    assert_eq!(places, [(2, 3, 38), (3, 3, 38)]);
    for served in [packed(dense.clone()), packed(paged(dense.clone(), 5)), paged(dense.clone(), 16)]
    {
        assert_eq!(sinks(&served, &rule).unwrap(), expected);
    }

    let served = packed(dense);
    let starts = served.key_starts.as_ref().unwrap().to_f32();
    let starts: Vec<_> = starts.iter().map(|&start| start as usize).collect();
    assert_eq!(sinks(&served, &rule.clone().key_starts(starts)).unwrap(), expected);
    let error = sinks(&served, &rule.key_starts([0, 1000])).unwrap_err();
    crate::errors::assert_names(&error, "key_starts", "1000");
}

#[test]
fn padding_tells_which_packed_rows_see_a_key() {
    let (attn, served) =
        (per_row().mask(Mask::causal().query_offset(-2)), packed(packable(batch().qkv())));
    let sees_a_key = attn.padding(&served).unwrap().sees_a_key;
    let seen = attn.run(&Reference, &served).unwrap();
    let expected = seen.visible_keys().unwrap().mapv(|keys| f64::from(keys > 0.0));
    assert_close("sees_a_key", &sees_a_key.into(), &expected, 0.0);
}
