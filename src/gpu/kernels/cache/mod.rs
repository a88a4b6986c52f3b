//! The kernels that put new tokens into a streaming cache.

pub mod advance;
pub mod rotate;
