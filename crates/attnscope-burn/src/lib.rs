//! Trains with [attnscope]'s fused attention in [Burn](burn), on Burn's own wgpu device.
//!
//! | To | Use |
//! | --- | --- |
//! | open the device, before any other use of it | [`device()`], [`device_with`], [`device_from_setup`] |
//! | attend, with differentiable entropy | [`attention()`] |
//! | use a layer with softmax_1, a learned sink or temperature, or sink tokens | [`MultiHeadAttention`] |
//! | use dropout, a learned relative bias, packed documents or your own variant | [`MultiHeadAttentionConfig`], [`MhaInput`] |
//! | give a model register tokens | [`LearnedTokens`] |
//! | keep logits from growing | [`SigmaReparamLinear`] |
//! | feed a [`CollapseMonitor`](attnscope::analysis::CollapseMonitor) | [`Summaries`] |
//!
//! Boolean masks follow Burn: **true is hidden**. In the core crate true is visible.
#![warn(missing_docs)]

mod attention;
mod bridge;
mod device;
mod error;
mod input;
mod modules;
mod summaries;

pub use attention::{AttentionOutput, TopKeys, attention};
pub use attnscope;
pub use device::{device, device_from_setup, device_with, gpu};
pub use error::{Error, Result};
pub use input::AttentionInput;
pub use modules::{
    LearnedTokens, LearnedTokensConfig, MhaInput, MhaOutput, MultiHeadAttention,
    MultiHeadAttentionConfig, Projection, SigmaReparamLinear, SigmaReparamLinearConfig,
};
pub use summaries::Summaries;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/training.md")]
struct TrainingGuide;
