//! The cases that run at WebGPU's default limits, both natively and in a browser.

pub mod calls;
pub mod operations;
