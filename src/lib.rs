//! Fused attention kernels for [wgpu] that also return what fast kernels hide: each row's entropy,
//! its largest weight, and the share that goes to a sink.
//!
//! ```
//! use attnscope::{Attention, Gpu, Mask, Stats, ndarray::Array4};
//!
//! let x = Array4::<f32>::ones((1, 8, 128, 64)); // [batch, heads, tokens, features]
//! let attn = Attention::new().mask(Mask::causal()).stats(Stats::ENTROPY);
//! let result = attn.forward(&Gpu::new()?, &x, &x, &x)?;
//!
//! assert_eq!(result.out::<f32>()?.shape(), [1, 8, 128, 64]);
//! // The fourth query spreads evenly over four keys.
//! assert!((result.entropy()?[[0, 0, 3]] - 4f32.ln()).abs() < 1e-5);
//! # Ok::<(), attnscope::Error>(())
//! ```
//!
//! | To | Use |
//! | --- | --- |
//! | get `out` in one line | [`attention`] |
//! | set masks, temperature, softmax_1 and statistics | [`Attention`], [`Mask`], [`Stats`] |
//! | pass a mask, bias, sink, ALiBi slopes or lengths | [`Inputs`], [`Attention::run`] |
//! | write your own score or mask function | [`functions`], [`Attention::score_mod`], [`Attention::mask_mod`] |
//! | train with dropout or a learned bias | [`Attention::dropout`], [`Attention::gradients`] |
//! | see which keys a query reads | [`Stats::TOP_KEYS`] |
//! | get gradients | [`Inputs::d_out`](Inputs::d_out()), [`Output::d_q`] |
//! | run many requests of unequal lengths | [`Attention::run_batch`] |
//! | take a softmax of given scores, or the entropy of given weights | [`Attention::softmax`], [`row_entropy`] |
//! | see a few rows, a pooled picture, or what a smaller cache costs | [`Attention::measure`] |
//! | give each row the same entropy | [`Attention::solve_temperature`] |
//! | find sinks, watch for entropy collapse, or scale for long contexts | [`analysis`] |
//! | record into your own encoder, on your own buffers | [`Gpu::from_wgpu`], [`Plan`] |
//! | decode from a cache that keeps a window and the first tokens | [`Stream`], [`KvCache`] |
//! | serve many sequences from one pool, and fork, truncate or save them | [`KvCache::record_packed`], [`KvCache::fork`], [`SavedSequence`] |
//! | attend to pages or packed sequences of your own | [`Inputs::page_table`](Inputs::page_table()), [`Inputs::query_starts`](Inputs::query_starts()) |
//! | shard keys over devices | [`Attention::partial`], [`merge`], [`finish`], [`Gpu::plan_partial`] |
//! | use the kernels that `attnscope tune` found fastest | [`Tuning`] |
//! | run with no GPU | [`Cpu`] |
//! | check results against the f64 [`Reference`] | [`Attention::validate`], [`Expected`] |
//! | read and write tensor files, draw a report, or time kernels | the modules `files`, `report` and `bench`, behind features of those names |
//!
//! In the repository, `docs/library.md` is a guide to these, and `docs/stability.md` says what later
//! versions keep.
#![warn(missing_docs)]

pub mod analysis;
mod backend;
#[cfg(feature = "bench")]
pub mod bench;
#[cfg(not(target_family = "wasm"))]
mod blocking;
mod cache;
mod calls;
mod centring;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod cpu;
mod error;
#[cfg(feature = "files")]
pub mod files;
#[cfg(any(feature = "files", feature = "bench"))]
pub mod front_end;
pub mod functions;
mod gpu;
mod paging;
mod reference;
#[cfg(feature = "report")]
pub mod report;
mod spec;
mod stopping;
#[cfg(feature = "bench")]
pub mod suite;
mod unpacking;
mod validate;

pub use backend::Backend;
#[cfg(not(target_family = "wasm"))]
pub use blocking::{attention, finish, merge, row_entropy};
pub use cache::Stream;
pub use calls::{finish_async, merge_async};
pub use cpu::{Cpu, Padding, SimdLevel};
pub use error::{Error, Result};
pub use gpu::{Bound, CacheStep, DeviceTensor, Gpu, Kernel, KvCache, Outputs, Plan, Tuning};
pub use paging::SavedSequence;
pub use reference::Reference;
pub use spec::{
    Attention, CacheConfig, CacheType, DType, Element, Float, Gradients, HeadSummary, HeadTotals,
    Inputs, Layout, Llama3Scaling, Mask, Measure, Output, Partial, PassedOver, Rope, RowFigures,
    Stats, Temperatures, Tensor, YarnScaling,
};
pub use stopping::stoppable;
pub use validate::{Check, Expected, Validation};
pub use {bitflags, float8, half, ndarray, wgpu};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/streaming.md")]
struct StreamingGuide;

#[cfg(doctest)]
#[doc = include_str!("../docs/serving.md")]
struct ServingGuide;

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct LibraryGuide;

#[cfg(doctest)]
#[doc = include_str!("../docs/variants.md")]
struct VariantsGuide;

#[cfg(doctest)]
#[doc = include_str!("../docs/porting.md")]
struct PortingGuide;

#[cfg(all(doctest, feature = "report", feature = "bench"))]
#[doc = include_str!("../docs/front-ends.md")]
struct FrontEndGuide;
