//! A cache without a window, under encoders that are dropped and chunks that are mostly padding.

use crate::device::{encoder, submit};
use crate::support::backends::gpu;
use crate::support::inputs::{FEATURES, plain};
use attnscope::ndarray::Array4;
use attnscope::{CacheConfig, CacheStep, DType, Inputs, KvCache, Rope};

fn cache(batch: usize) -> KvCache {
    KvCache::new(gpu(), &CacheConfig::new(DType::F32, 2, FEATURES).batch(batch)).unwrap()
}

fn bind(cache: &KvCache, inputs: &Inputs<Array4<f32>>, lengths: Option<Vec<i32>>) -> CacheStep {
    let mut inputs = inputs.map(|tensor| gpu().upload(tensor).unwrap());
    inputs.query_lengths = lengths.map(|lengths| gpu().upload(lengths).unwrap());
    cache.bind(&plain(), &inputs, &cache.allocate_outputs(&plain(), &inputs).unwrap()).unwrap()
}

/// Every score is 0, so `out` is the mean of the values held.
fn tokens(batch: usize, count: usize, value: f32) -> Inputs<Array4<f32>> {
    let all = |heads, x| Array4::from_elem((batch, heads, count, FEATURES), x);
    Inputs::new(all(4, 0.0), all(2, 1.0), all(2, value))
}

/// What the first query of the first sequence sees.
#[track_caller]
fn assert_holds(step: &CacheStep, count: f32, sum: f32) {
    let output = step.read().unwrap();
    assert_eq!(output.visible_keys().unwrap()[[0, 3, 0]], count);
    let mean = output.out::<f32>().unwrap()[[0, 3, 0, FEATURES - 1]];
    assert!((mean - sum / count).abs() < 1e-5, "{mean}, not {sum} / {count}");
}

#[test]
fn whichever_encoders_are_dropped_the_rest_keep_their_tokens() {
    // The second and the third each make it grow. All are recorded before any is submitted.
    let chunks = [(4, 2.0), (40, 3.0), (100, 5.0), (1, 7.0)];
    for submitted in 0..1 << chunks.len() {
        let mut cache = cache(1);
        cache.submit(&mut bind(&cache, &tokens(1, 60, 1.0), None)).unwrap();
        let encoders = chunks.map(|(count, value)| {
            let mut encoder = encoder(gpu());
            cache.record(&mut bind(&cache, &tokens(1, count, value), None), &mut encoder).unwrap();
            encoder
        });
        let (mut held, mut sum) = (61.0, 71.0);
        for (index, (encoder, (count, value))) in encoders.into_iter().zip(chunks).enumerate() {
            if submitted >> index & 1 == 1 {
                gpu().queue().submit([encoder.finish()]);
                (held, sum) = (held + count as f32, sum + count as f32 * value);
            }
        }
        let mut last = bind(&cache, &tokens(1, 1, 11.0), None);
        cache.submit(&mut last).unwrap();
        assert_holds(&last, held, sum);
    }
}

#[test]
fn keys_that_a_dropped_encoder_left_behind_are_not_rotated_again() {
    let config = CacheConfig::new(DType::F32, 2, FEATURES).batch(2).rope(Rope::new(100.0));
    let [prompt, token] = [64, 1].map(|count| {
        let random = super::SHAPE(count).qkv();
        random.map(|tensor| tensor.to_f32().into_dimensionality().unwrap())
    });
    let [undisturbed, disturbed] = [false, true].map(|drops| {
        let mut cache = KvCache::new(gpu(), &config).unwrap();
        cache.submit(&mut bind(&cache, &prompt, None)).unwrap();
        let mut step = bind(&cache, &token, None);
        if drops {
            cache.record(&mut step, &mut encoder(gpu())).unwrap();
        }
        submit(gpu(), |encoder| cache.record(&mut step, encoder).unwrap());
        step.read().unwrap()
    });
    crate::support::runs::assert_same_bits("after a drop", &disturbed, &undisturbed);
}

#[test]
fn a_reset_that_was_dropped_frees_no_room() {
    let mut cache = cache(1);
    cache.submit(&mut bind(&cache, &tokens(1, 64, 1.0), None)).unwrap();
    cache.reset(0, &mut encoder(gpu())).unwrap();
    let mut step = bind(&cache, &tokens(1, 1, 7.0), None);
    cache.submit(&mut step).unwrap();
    assert_holds(&step, 65.0, 71.0);
}

#[test]
fn memory_follows_the_tokens_held_and_not_the_padding() {
    const PROMPT: usize = 32;
    // Keys and values, in two heads of two sequences.
    let bytes_of = |tokens: usize| (tokens * 8 * FEATURES * 4) as u64;
    for is_recorded in [true, false] {
        // One sequence decodes, beside a slot that serves a new prompt at each step.
        let mut cache = cache(2);
        let mut step = bind(&cache, &tokens(2, PROMPT, 3.0), Some(vec![1, PROMPT as i32]));
        for held in 1..=150 {
            submit(gpu(), |encoder| {
                cache.reset(1, encoder).unwrap();
                if is_recorded {
                    cache.record(&mut step, encoder).unwrap();
                }
            });
            if !is_recorded {
                cache.submit(&mut step).unwrap();
            }
            let bytes = cache.bytes();
            assert!(bytes <= bytes_of(2 * (held + 2 * PROMPT)), "{bytes} bytes for {held} tokens");
        }
        assert_holds(&step, 150.0, 450.0);
    }
}
