//! The seeded inputs of the library's tests.
#![allow(dead_code, reason = "the native tests use the rest")]

#[path = "../../../../tests/support/gradients.rs"]
pub mod gradients;
#[path = "../../../../tests/support/inputs.rs"]
pub mod inputs;

pub type Owned = attnscope::Inputs<attnscope::Tensor<'static>>;
