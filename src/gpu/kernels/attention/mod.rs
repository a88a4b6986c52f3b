//! The fused forward pass of attention, and the merging of its splits.

pub mod decode;
pub mod matrix;
pub mod merge;
pub mod merge_top;
pub mod prefill;
pub mod rows;
