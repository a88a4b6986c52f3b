//! What the front ends share: settings as plain data, one error type, and summaries for people.
//!
//! A front end is a program that offers attnscope to its own users, as the command line does. This
//! module is there when any of the features `files`, `report` and `bench` is on.
//!
//! ```
//! use attnscope::front_end::{HeadTable, Options};
//! use attnscope::{Cpu, Inputs, ndarray::Array3};
//!
//! let x = Array3::<f32>::ones((2, 4, 8));
//! let (inputs, attention) = (Inputs::from_qk(&x, &x), Options::default().attention());
//! let table = HeadTable::new(&attention, &inputs, &attention.run(&Cpu, &inputs)?)?;
//! assert_eq!(table.titles[..2], ["head", "mean entropy"]);
//! assert_eq!(table.lines[1][..2], ["1", "1.3863"]);
//! # Ok::<(), attnscope::front_end::Error>(())
//! ```

mod backend;
mod cache_options;
pub(crate) mod chunks;
mod error;
mod head_table;
mod options;
#[cfg(feature = "bench")]
mod random;
mod rows;
mod sequences;
mod target_entropy;
pub mod text;
mod totals;

pub use backend::AnyBackend;
pub use cache_options::CacheOptions;
pub(crate) use error::{Context, bail, ensure};
pub use error::{Error, ErrorKind, Result};
pub use head_table::HeadTable;
pub use options::Options;
#[cfg(feature = "bench")]
pub(crate) use random::Random;
pub(crate) use rows::Rows;
pub use sequences::{Sequences, Streamed};
pub use target_entropy::TargetEntropy;

/// Whether an input or a result of this name is the gradient of another.
pub fn is_gradient(name: &str) -> bool {
    name.starts_with("d_")
}
