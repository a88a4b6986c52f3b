//! Programs that users could have written against the release. Never edit one: see README.md.

mod analysis;
mod batch;
#[cfg(feature = "cli")]
mod command_line;
mod cpu;
mod engine;
mod errors;
mod gradients;
mod measures;
mod one_liner;
mod options;
mod partials;
mod stream;
mod tensors;
mod traits;

/// ln 3. Logits of 0 and this give weights of 1/4 and 3/4.
const LN_3: f32 = 1.098_612_3;
/// The entropy of those weights, ln 4 - 3/4 ln 3.
const ENTROPY: f32 = 0.562_335_1;

#[track_caller]
fn assert_near<'a>(found: impl IntoIterator<Item = &'a f32>, expected: &[f32]) {
    let found: Vec<_> = found.into_iter().collect();
    let all_near = found.iter().zip(expected).all(|(&a, b)| (a - b).abs() < 1e-4);
    assert!(found.len() == expected.len() && all_near, "{found:?}, not {expected:?}");
}
