//! The kernels that work on whole rows of scores or weights.

pub mod entropy;
pub mod scores;
#[allow(clippy::module_inception, reason = "each file has its shader's name")]
pub mod softmax;
