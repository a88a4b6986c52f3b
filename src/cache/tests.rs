//! What only a stream of billions of tokens would show.

use super::Stream;
use crate::paging::Extent;
use crate::{Attention, Backend, CacheConfig, Cpu, DType, Gpu, Inputs, Reference, Rope, Stats};
use ndarray::Array2;

/// A stream that has had these keys, and looks as if it had evicted so many more after the first.
fn aged(backend: &dyn Backend, config: &CacheConfig, keys: &[f32], evicted: u64) -> Stream {
    let mut stream = Stream::new(backend, config).unwrap();
    stream.push(&attention(), &tokens(keys)).unwrap();
    let mut saved = stream.save(0).unwrap();
    let Extent { tokens, evicted: before } = saved.extent;
    saved.extent = Extent { tokens: tokens + evicted, evicted: before + evicted };
    stream.resume(0, &saved).unwrap();
    stream
}

fn attention() -> Attention {
    Attention::new().stats(Stats::ARGMAX | Stats::ENTROPY)
}

/// Every feature of a key is its number, and those of the queries are 1.
fn tokens(keys: &[f32]) -> Inputs<crate::Tensor<'static>> {
    let k = Array2::from_shape_fn((keys.len(), 4), |(token, _)| keys[token]);
    Inputs::new(Array2::<f32>::ones(k.dim()), k.clone(), k)
}

#[test]
fn an_argmax_past_i32_is_never_another_index() {
    let config = CacheConfig::new(DType::F32, 1, 4).window(2).keep_first(1);
    let (last, too_far) = (i32::MAX, CacheConfig::ARGMAX_TOO_FAR);
    for backend in [&Reference as &dyn Backend, &Cpu, &Gpu::new().unwrap()] {
        // In the first case the first new token is 2^31 - 1. It ties with the next.
        for (evicted, expected) in [
            ((1 << 31) - 4, [last, last, too_far, 0]),
            ((1 << 32) - 4, [too_far, too_far, too_far, 0]),
            (1 << 32, [too_far, too_far, too_far, 0]),
        ] {
            let mut stream = aged(backend, &config, &[1.0, 0.0, 0.0], evicted);
            let output = stream.push(&attention(), &tokens(&[2.0, 2.0, 0.0, 0.0])).unwrap();
            let found = Vec::from_iter(output.argmax().unwrap().iter().copied());
            assert_eq!(found, expected, "{backend:?} after {evicted} tokens");
        }
    }
}

/// Only distances count, and the one recent key that was rotated for an earlier place is 0.
#[test]
fn rotary_embedding_is_as_accurate_late_in_a_stream() {
    let config = CacheConfig::new(DType::F32, 1, 4).window(2).keep_first(1).rope(Rope::new(100.0));
    let entropy = |backend: &dyn Backend, evicted: u64| {
        let mut stream = aged(backend, &config, &[1.0, 0.0, 0.0], evicted);
        let output = stream.push(&attention(), &tokens(&[2.0, -1.0, 0.5, 1.0])).unwrap();
        output.entropy().unwrap().to_owned()
    };
    let early = entropy(&Reference, 0);
    for backend in [&Reference as &dyn Backend, &Cpu, &Gpu::new().unwrap()] {
        for evicted in [(1 << 32) - 5, 1 << 45] {
            let late = entropy(backend, evicted);
            let is_close = (&late - &early).iter().all(|error| error.abs() < 3e-5);
            assert!(is_close, "{backend:?} after {evicted} tokens: {late}, not {early}");
        }
    }
}
