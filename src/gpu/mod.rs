//! The WGSL kernels and what runs them.
//!
//! A [`Plan`] checks a call and chooses its kernel. `schedule` cuts it into steps over buffer
//! ranges, `shader` assembles each step's WGSL, and a [`Bound`] holds them ready to record.

mod adapters;
mod bind;
mod bound;
mod cache;
mod choice;
mod device;
mod host;
mod kernels;
mod ledger;
mod matrices;
mod outputs;
mod owner;
mod pace;
mod pipelines;
mod plan;
mod pool;
mod readback;
mod results;
#[cfg(test)]
mod reversed_threads;
#[cfg(test)]
mod samples;
mod schedule;
mod scopes;
mod scratch;
mod segment;
mod shader;
mod slots;
mod submit;
mod tensor;
mod trials;
mod tuning;
mod upload;
#[cfg(not(target_family = "wasm"))]
mod waiter;
#[cfg(target_os = "linux")]
mod wayland;

pub use bound::Bound;
pub use cache::{CacheStep, KvCache};
pub use device::Gpu;
pub use kernels::Kernel;
pub use outputs::Outputs;
pub use plan::Plan;
pub use tensor::DeviceTensor;
pub use tuning::Tuning;
