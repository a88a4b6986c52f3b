//! What the library's test targets share.
#![allow(dead_code, reason = "each target uses a part")]

pub mod backends;
pub mod files;
pub mod gradients;
pub mod inputs;
pub mod runs;

/// Inputs that own their tensors.
pub type Owned = attnscope::Inputs<attnscope::Tensor<'static>>;
