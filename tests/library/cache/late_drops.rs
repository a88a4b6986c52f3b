//! What a cache does when the host has misjudged what the device holds.

use crate::device::{encoder, submit};
use crate::errors::assert_names;
use crate::support::backends::gpu;
use crate::support::inputs::{FEATURES, plain};
use attnscope::ndarray::Array4;
use attnscope::{CacheConfig, CacheStep, DType, Inputs, KvCache};

/// Every score is 0, so `out` is the mean of the values held.
fn step(cache: &KvCache, lengths: [i32; 2], value: f32) -> CacheStep {
    let rows = lengths[0].max(lengths[1]) as usize;
    let all = |heads, x| gpu().upload(Array4::from_elem((2, heads, rows, FEATURES), x)).unwrap();
    let inputs = Inputs::new(all(4, 0.0), all(2, 1.0), all(2, value))
        .query_lengths(gpu().upload(lengths.to_vec()).unwrap());
    cache.bind(&plain(), &inputs, &cache.allocate_outputs(&plain(), &inputs).unwrap()).unwrap()
}

/// Each sequence's `out` for its first new token.
fn run(cache: &mut KvCache, lengths: [i32; 2], value: f32) -> [f32; 2] {
    let mut step = step(cache, lengths, value);
    cache.submit(&mut step).unwrap();
    let output = step.read().unwrap();
    [0, 1].map(|sequence| output.out::<f32>().unwrap()[[sequence, 0, 0, 0]])
}

fn config() -> CacheConfig {
    CacheConfig::new(DType::F32, 2, FEATURES).batch(2).page_size(4)
}

#[test]
fn a_step_that_counted_on_a_dropped_reset_gives_nan_and_harms_no_other_sequence() {
    let mut cache = KvCache::new(gpu(), &config().capacity(40)).unwrap();
    for _ in 0..7 {
        run(&mut cache, [4, 0], 2.0);
    }
    let (mut resetting, mut joining) = (encoder(gpu()), encoder(gpu()));
    cache.reset(0, &mut resetting).unwrap();
    let mut prompt = step(&cache, [0, 16], 5.0);
    cache.record(&mut prompt, &mut joining).unwrap();
    drop(resetting);
    gpu().queue().submit([joining.finish()]);
    assert!(prompt.read().unwrap().out::<f32>().unwrap()[[1, 0, 0, 0]].is_nan());
    assert_names(&cache.save(1).unwrap_err(), "sequence", "failed");

    submit(gpu(), |encoder| cache.reset(1, encoder).unwrap());
    assert_eq!(cache.save(0).unwrap().tokens(), 28);
}

#[test]
fn going_back_past_the_margin_is_refused_once_a_padded_step_has_been_submitted() {
    let mut cache = KvCache::new(gpu(), &config().window(3).margin(2)).unwrap();
    run(&mut cache, [10, 9], 2.0);
    submit(gpu(), |encoder| {
        assert_names(&cache.truncate(0, 7, encoder).unwrap_err(), "tokens", "7");
        cache.truncate(1, 7, encoder).unwrap();
    });
    assert_eq!([0, 1].map(|sequence| cache.tokens(sequence).unwrap()), [10, 7]);
}

#[test]
fn going_back_past_the_margin_gives_nan_where_only_the_device_knows_the_length() {
    let mut cache = KvCache::new(gpu(), &config().window(3).margin(2)).unwrap();
    let mut prompts = step(&cache, [10, 10], 2.0);
    submit(gpu(), |encoder| {
        cache.record(&mut prompts, encoder).unwrap();
        cache.truncate(0, 8, encoder).unwrap();
        cache.truncate(1, 7, encoder).unwrap();
    });
    let [within, past] = run(&mut cache, [1, 1], 5.0);
    assert!((within - 3.0).abs() < 1e-5 && past.is_nan(), "{within}, {past}");
    submit(gpu(), |encoder| cache.reset(1, encoder).unwrap());
    assert_eq!(run(&mut cache, [0, 1], 7.0)[1], 7.0);
}

#[test]
fn saving_is_refused_while_an_encoder_that_changes_the_sequence_is_held() {
    let mut cache = KvCache::new(gpu(), &config()).unwrap();
    run(&mut cache, [10, 6], 2.0);
    let mut held = encoder(gpu());
    cache.truncate(0, 4, &mut held).unwrap();
    assert_names(&cache.save(0).unwrap_err(), "sequence", "encoder");
    assert_eq!(cache.save(1).unwrap().tokens(), 6);
    gpu().queue().submit([held.finish()]);
    assert_eq!(cache.save(0).unwrap().tokens(), 4);
}
