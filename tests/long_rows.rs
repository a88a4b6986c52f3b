//! Rows long enough for f32 sums to drift, and for Mesa 22.3 to end a shader's loops early: it
//! does so after 65,535 iterations, with no error.

use attnscope::ndarray::{Array1, Array2, Axis};
use attnscope::{
    Attention, CacheConfig, DType, Expected, Inputs, KvCache, Mask, Reference, Rope, Stats, Stream,
    Tensor,
};
use attnscope_test_support::gradients::{with_gradients, with_gradients_times};
use attnscope_test_support::inputs::{
    FEATURES, Shape, WITH_WEIGHTS, every_option, normal, plain, weights,
};
use attnscope_test_support::runs::{assert_accurate, assert_close, run_everywhere};

const MILLION: usize = 1 << 20;

#[test]
fn sixteen_thousand_keys_meet_the_accuracy_table() {
    for queries in [1, 130] {
        assert_accurate(&plain(), &Shape::new(queries, 16_384).features(64, 64).qkv());
    }
}

#[test]
fn sixteen_thousand_f16_keys_meet_the_accuracy_table() {
    assert_accurate(&plain(), &Shape::new(3, 16_384).features(64, 64).dtype(DType::F16).qkv());
}

#[test]
fn a_million_keys_meet_the_accuracy_table() {
    assert_accurate(&plain(), &Shape::new(2, MILLION).qkv());
}

/// Equal terms round the same way every time, which random ones do not.
#[test]
fn a_million_equal_keys_average_their_values() {
    let keys = MILLION + 1;
    let zeros = |rows| Array2::<f32>::zeros((rows, FEATURES));
    let inputs = Inputs::new(zeros(1), zeros(keys), zeros(keys) + 0.7);
    run_everywhere(&plain(), &inputs)
        .all_are("out", 0.7)
        .all_are("entropy", (keys as f64).ln())
        .all_are("argmax", 0.0);
}

/// A few rows have their keys split finely, so only many rows give one invocation its longest loop.
/// They repeat one query, to keep the reference quick.
fn assert_many_rows_accurate(rows: usize, keys: usize, features: usize) {
    let (attn, one_row) = (plain(), Shape::new(1, keys).features(features, features).qkv());
    let expected = Expected::strict(&attn, &one_row).unwrap();
    let mut inputs = one_row.clone();
    inputs.q = inputs.q.map(|q| q.to_f32().select(Axis(2), &vec![0; rows]).into());
    let runs = run_everywhere(&attn, &inputs);
    for (name, bound) in [("out", 1e-5), ("entropy", 3e-5), ("lse", 3e-5), ("argmax", 0.0)] {
        let repeated = expected.get(name).unwrap().select(Axis(2), &vec![0; rows]);
        for (label, found) in runs.results(name) {
            assert_close(&format!("`{name}` of {label}"), &found, &repeated, bound);
        }
    }
}

#[test]
fn head_size_128_is_right_past_2048_keys() {
    assert_accurate(&plain(), &Shape::new(33, 2048).features(128, 128).qkv());
    assert_accurate(&plain(), &Shape::new(1, 8193).heads(8, 2).features(128, 128).qkv());
    assert_many_rows_accurate(1024, 4100, 128);
}

#[test]
fn head_size_512_is_right_with_many_keys() {
    assert_accurate(&plain(), &Shape::new(3, 8200).features(512, 512).qkv());
    assert_many_rows_accurate(256, 2100, 512);
}

#[test]
fn every_option_and_the_weights_are_right_on_long_rows() {
    let attn = every_option().mask(Mask::causal().window(17_000).keep_first(4));
    assert_accurate(&attn, &Shape::new(3, 20_000).batch(2).features(128, 128).every_tensor());
}

#[test]
fn softmax_of_millions_meets_the_accuracy_table() {
    let attn = Attention::new().stats(WITH_WEIGHTS).prefix(MILLION);
    let inputs = Inputs::from_scores(normal(1, &[3 * MILLION + 1]));
    let runs = run_everywhere(&attn, &inputs);
    runs.pass(&Expected::strict(&attn, &inputs).unwrap());
    // Nearly every weight is below the table's bound, so zeros would pass that alone.
    runs.give("weights", |weights| weights.sum(), 1.0, 1e-4);
}

#[test]
fn softmax_of_millions_finds_a_peak_in_the_last_entry() {
    let keys = 2 * MILLION + 1;
    let mut scores = Array1::<f32>::zeros(keys);
    scores[keys - 1] = ((keys - 1) as f32).ln();
    run_everywhere(&Attention::new().stats(WITH_WEIGHTS), &Inputs::from_scores(scores))
        .all_are("max_weight", 0.5)
        .all_are("argmax", (keys - 1) as f64)
        .give("weights", |weights| weights[keys - 1], 0.5, 1e-5);
}

#[test]
fn row_entropy_of_millions_meets_the_accuracy_table() {
    let keys = 3_000_000;
    let uniform = Tensor::from(vec![1.0 / keys as f32; keys]);
    run_everywhere(&Attention::new(), &Inputs::from_weights(uniform))
        .all_are("entropy", (keys as f64).ln());
    for total in [1.0, 0.75] {
        assert_accurate(&Attention::new(), &Inputs::from_weights(weights(2, &[2, MILLION], total)));
    }
}

#[test]
fn key_mass_is_right_over_many_queries() {
    let attn = Attention::new().stats(Stats::KEY_MASS | Stats::HEAD_SUMMARY);
    assert_accurate(&attn, &Shape::new(300_000, 8).qk());
}

#[test]
fn gradients_are_right_over_many_keys() {
    assert_accurate(&plain(), &with_gradients_times(Shape::new(2, 70_000).qkv(), 65_536.0));
    let scores = Inputs::from_scores(normal(1, &[2, MILLION + 1]));
    assert_accurate(&plain(), &with_gradients_times(scores, 65_536.0));
}

#[test]
fn gradients_are_right_over_many_queries() {
    let shape = Shape::new(35_000, 8).heads(2, 1);
    for main in [shape.qkv(), shape.scores()] {
        let inputs = main.sink(vec![0.5f32, -1.0]).temperature(vec![0.8f32]);
        assert_accurate(&plain(), &with_gradients(inputs));
    }
}

/// With enough sequences to fill a software driver nothing is split, so loops are at their longest.
#[test]
fn gradients_at_head_size_512_are_right_over_many_keys_or_queries() {
    for shape in [Shape::new(2, 4096).batch(8), Shape::new(4096, 2).batch(4)] {
        let inputs = shape.features(512, 512).qkv();
        assert_accurate(&plain(), &with_gradients_times(inputs, 1024.0));
    }
}

/// A chunk repeats, so from its second time on the right results repeat too.
#[test]
fn a_stream_is_as_accurate_past_where_f32_can_count_its_tokens() {
    const CHUNK: usize = 1 << 16;
    let config = CacheConfig::new(DType::F32, 1, 4)
        .window(6)
        .keep_first(2)
        .rope(Rope::new(100.0))
        .tokens_at_once(CHUNK);
    let (attn, host) =
        (Attention::new().stats(Stats::ARGMAX), Shape::new(CHUNK, CHUNK).features(4, 4).qkv());
    let mut reference = Stream::new(&Reference, &config).unwrap();
    let expected = [0, 1].map(|_| reference.push(&attn, &host).unwrap());

    let gpu = attnscope_test_support::backends::gpu();
    let inputs = host.try_map(|_, tensor| gpu.upload(tensor)).unwrap();
    let mut cache = KvCache::new(gpu, &config).unwrap();
    let mut step =
        cache.bind(&attn, &inputs, &cache.allocate_outputs(&attn, &inputs).unwrap()).unwrap();
    let chunks = (1 << 24) / CHUNK + 2;
    for _ in 0..chunks {
        let mut encoder = gpu.device().create_command_encoder(&Default::default());
        cache.record(&mut step, &mut encoder).unwrap();
        gpu.queue().submit([encoder.finish()]);
    }
    let output = step.read().unwrap();
    assert_close(
        "out",
        &output.get("out").unwrap(),
        &expected[1].out::<f32>().unwrap().mapv(f64::from),
        1e-5,
    );
    let later = expected[1]
        .argmax()
        .unwrap()
        .mapv(|token| if token < 2 { token } else { token + ((chunks - 2) * CHUNK) as i32 });
    let near_ties =
        output.argmax().unwrap().iter().zip(&later).filter(|(found, exact)| found != exact).count();
    assert!(near_ties <= 2, "{near_ties} rows name another token");
}
