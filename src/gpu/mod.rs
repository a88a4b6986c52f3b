//! The WGSL kernels and what runs them.
//!
//! Each module imports only from those above it in this list.
//!
//! | module | job |
//! | --- | --- |
//! | `hardware` | what a device offers |
//! | `tensor` | tensors in buffers |
//! | `shader` | joins WGSL pieces, and writes out bindings and parameters |
//! | `dispatch` | what one launch of a kernel is given |
//! | `kernels` | a Rust file for each shader, which says what it takes |
//! | `schedule` | cuts a call into dispatches, and touches no device |
//! | `device` | uploads, readback, pipelines and errors |
//! | `plan` | chooses a kernel, and binds a schedule to buffers |
//! | `cache`, `host`, `open` | the key-value cache, calls on host tensors, and opening a device |

mod cache;
mod device;
mod dispatch;
mod hardware;
mod host;
mod kernels;
mod open;
mod plan;
mod schedule;
mod shader;
mod tensor;
#[cfg(test)]
mod tests;

pub use cache::{CacheStep, KvCache};
pub use device::{Gpu, Tuning};
pub use kernels::Kernel;
pub use plan::{Bound, Plan};
pub use tensor::{DeviceTensor, Outputs};
