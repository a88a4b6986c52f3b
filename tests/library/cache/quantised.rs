//! What storing ordinary keys and values in 8 or 4 bits costs.

use super::streams;
use crate::support::inputs::{Shape, plain};
use crate::support::runs::assert_close;
use attnscope::ndarray::{ArrayD, ArrayView1, Axis, s};
use attnscope::{CacheConfig, CacheType, DType, Inputs, Mask, Reference, Stream, Tensor};

const FEATURES: usize = 64;
/// A scale is a bf16, rounded up, and the least value of q4 is one rounded down.
const ROUNDING: f32 = 1.0 + 1.0 / 64.0;

fn largest(block: ArrayView1<'_, f32>) -> f32 {
    block.fold(0.0, |most, x| most.max(x.abs()))
}

/// Under a window of 1, `out` is the stored value and `max_logit` has the stored key.
#[test]
fn the_error_is_what_the_step_allows_and_backends_agree() {
    let mut inputs = Shape::new(50, 50).heads(2, 2).features(FEATURES, FEATURES).qkv();
    let mut k = inputs.k.unwrap().to_f32();
    // A feature far larger than the rest, as trained keys have.
    k.slice_mut(s![.., .., .., 5]).mapv_inplace(|x| x + 12.0);
    inputs.k = Some(k.into());
    let [q, k, v] = [&inputs.q, &inputs.k, &inputs.v].map(|x| x.as_ref().unwrap().to_f32());
    let exact = plain().mask(Mask::causal().window(1)).run(&Reference, &inputs).unwrap();

    // Its largest number is at most so many steps from 0.
    for (cache_type, steps, bits) in [(CacheType::Q8, 127.0, 8.5), (CacheType::Q4, 7.5, 5.0)] {
        let config = CacheConfig::new(DType::F32, 2, FEATURES).window(1).cache_type(cache_type);
        assert_eq!(8.0 * config.bytes_per_token() as f64, bits * 4.0 * FEATURES as f64);
        let mut of_reference: Option<ArrayD<f32>> = None;
        for (name, mut stream) in streams(&config) {
            let output = stream.push(&plain(), &inputs).unwrap();
            let out = output.out::<f32>().unwrap();
            let blocks = |all: &ArrayD<f32>| all.to_shape((200, 32)).unwrap().into_owned();
            let errors = blocks(&(&out - &v));
            for (error, block) in errors.rows().into_iter().zip(blocks(&v).rows()) {
                let half_step = largest(block) / steps * ROUNDING / 2.0;
                assert!(largest(error) <= half_step, "{cache_type} on {name}: {error} in {block}");
            }
            assert!(errors.iter().any(|error| error.abs() > 0.5 / steps), "{name} does not round");

            // A mixed number is at most the mean size of its block's, and unmixing makes an error
            // of half a step in each of 32 into one of length 16 steps.
            let norms = blocks(&q).map_axis(Axis(1), |q| q.dot(&q).sqrt());
            let step = blocks(&k).map_axis(Axis(1), |k| k.abs().sum() / 32.0 / steps * ROUNDING);
            let bounds = (norms * step * 16.0 / 8.0).into_shape_with_order((100, 2)).unwrap();
            let errors = &output.max_logit().unwrap() - &exact.max_logit().unwrap();
            for (error, bound) in errors.iter().zip(bounds.sum_axis(Axis(1))) {
                assert!(error.abs() <= bound, "{cache_type} on {name}: {error}, over {bound}");
            }

            // A number half-way between two steps may go either way.
            let first = of_reference.get_or_insert_with(|| out.to_owned());
            let unlike = (&out - &*first).iter().filter(|error| error.abs() > 1e-5).count();
            assert!(unlike <= out.len() / 1000, "{cache_type} on {name}: {unlike} differ");
        }
    }
}

#[test]
fn the_reference_reads_from_a_saved_sequence_what_its_backend_does() {
    let inputs = Shape::new(50, 50).heads(2, 2).features(FEATURES, FEATURES).qkv();
    let queries = Inputs::<Tensor>::from_q(inputs.q.as_ref().unwrap());
    for cache_type in [CacheType::Q8, CacheType::Q4] {
        let config = CacheConfig::new(DType::F32, 2, FEATURES).cache_type(cache_type);
        for (name, mut stream) in streams(&config) {
            stream.push(&plain(), &inputs).unwrap();
            let mut reference = Stream::new(&Reference, &config).unwrap();
            reference.resume(0, &stream.save(0).unwrap()).unwrap();
            let exact = reference.push(&plain(), &queries).unwrap();
            let exact = exact.out::<f32>().unwrap().mapv(f64::from);
            let found = stream.push(&plain(), &queries).unwrap();
            assert_close(
                &format!("{cache_type} on {name}"),
                &found.get("out").unwrap(),
                &exact,
                1e-5,
            );
        }
    }
}
