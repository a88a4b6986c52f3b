//! `mean_distance`, against sums worked out by hand.

use crate::support::backends::backends;
use crate::support::inputs::{FEATURES, plain};
use crate::support::runs::{assert_close, run_everywhere};
use attnscope::ndarray::{Array1, Array2, Array4, ArrayD, s};
use attnscope::{Attention, CacheConfig, DType, Inputs, Mask, Stats, Stream, Tensor};

/// With every logit 0, so that a query spreads evenly over the keys that it sees.
fn uniform(dtype: DType, queries: usize, keys: usize) -> Inputs<Tensor<'static>> {
    let zeros = |tokens| Tensor::from(Array4::<f32>::zeros((1, 1, tokens, FEATURES))).cast(dtype);
    Inputs::new(zeros(queries), zeros(keys), zeros(keys))
}

fn attention(mask: Mask) -> Attention {
    plain().mask(mask).stats(Stats::all().per_row())
}

#[test]
fn an_even_causal_row_reads_half_way_back() {
    for dtype in [DType::F32, DType::F16] {
        run_everywhere(&attention(Mask::causal()), &uniform(dtype, 150, 150))
            .each_is("mean_distance", |at| at[2] as f64 / 2.0);
        // Its keys are split, and the splits merged.
        run_everywhere(&attention(Mask::causal()), &uniform(dtype, 1, 20_001))
            .all_are("mean_distance", 10_000.0);
    }
}

#[test]
fn later_keys_count_as_far_too_and_the_sink_as_nothing() {
    let inputs = uniform(DType::F32, 3, 4);
    // Distances of 2, 3, 4, 5, then 1, 2, 3, 4, then 0, 1, 2, 3.
    let before_the_keys = attention(Mask::none().query_offset(-2));
    run_everywhere(&before_the_keys, &inputs).are("mean_distance", &[3.5, 2.5, 1.5]);
    run_everywhere(&before_the_keys.softmax_1(), &inputs).are("mean_distance", &[2.8, 2.0, 1.2]);
    run_everywhere(&attention(Mask::causal().query_offset(-1)), &inputs)
        .are("mean_distance", &[0.0, 0.0, 0.5]);
}

#[test]
fn each_distance_counts_by_its_weight() {
    // The query stands at the last key, and weighs the first 3 times as much as the one before it.
    let mut scores = Array1::from_elem(9001, f32::NEG_INFINITY);
    (scores[0], scores[8999]) = (3f32.ln(), 0.0);
    let attention = Attention::new().stats(Stats::all().per_row());
    run_everywhere(&attention, &Inputs::from_scores(scores)).all_are("mean_distance", 6750.25);
    let nan = Array2::from_elem((1, 3), f32::NAN);
    run_everywhere(&attention, &Inputs::from_scores(nan)).all_are("mean_distance", f64::NAN);
}

#[test]
fn a_cache_counts_the_tokens_that_it_has_evicted() {
    let config =
        CacheConfig::new(DType::F32, 1, FEATURES).window(3).keep_first(1).tokens_at_once(8);
    let (attention, chunk) = (attention(Mask::causal()), uniform(DType::F32, 20, 20));
    // Token `i` sees itself, the two before it, and token 0.
    let expected = ArrayD::from_shape_fn(vec![20], |at| (3 + 40 + at[0]) as f64 / 4.0);
    for (name, backend) in backends(&attention, &chunk) {
        let mut stream = Stream::new(&*backend, &config).unwrap();
        let outputs = [(); 3].map(|()| stream.push(&attention, &chunk).unwrap());
        let found = outputs[2].mean_distance().unwrap().slice(s![0, 0, ..]).to_owned();
        assert_close(&name, &found.into(), &expected, 1e-5);
    }
}
