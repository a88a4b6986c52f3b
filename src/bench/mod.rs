//! Times the kernels on random data, after checking their results. It needs the feature `bench`.
//!
//! ```
//! use attnscope::{bench::Case, front_end::AnyBackend};
//! use std::num::NonZeroUsize;
//!
//! let case = Case { keys: 256, ..Case::named("decode")? };
//! let measurement = case.load(&AnyBackend::cpu())?.measure(NonZeroUsize::new(3))?;
//! println!("{:?}, {:.1} GB/s", measurement.median.host, measurement.gb_per_s());
//! # Ok::<(), attnscope::front_end::Error>(())
//! ```
//!
//! [`Peaks`] measures the rates that a device allows, and a [`Race`] finds its fastest kernel.
//! A [`Pair`] shows what a feature such as pages, a mask function or dropout costs or saves.

mod buffers;
mod call_kind;
mod case;
mod check;
mod clock;
mod commands;
mod cost;
mod measurement;
mod pairs;
mod peaks;
mod race;
mod stream_setup;
mod workload;

pub use call_kind::CallKind;
pub use case::{Case, Operation};
pub use clock::Timing;
pub use measurement::Measurement;
pub use pairs::{Comparison, Pair, SideTime};
pub use peaks::Peaks;
pub use race::{KernelTime, Race};
pub use workload::Workload;
