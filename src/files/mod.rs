//! Reads a call's tensors from `.safetensors`, `.npz` and `.npy` files, and writes its results.
//! It needs the feature `files`.
//!
//! ```
//! use attnscope::{Cpu, files, front_end::Options};
//!
//! let layer = "assets/gpt2_layer5.safetensors";
//! let (attention, inputs) = files::load(layer, Options::default(), |note| eprintln!("{note}"))?;
//! let output = attention.run(&Cpu, &inputs)?;
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("result.npz");
//! let out = files::OutFile::for_tensors(path, [layer.as_ref()])?;
//! out.save_tensors(&Vec::from_iter(output.iter()))?;
//! # Ok::<(), attnscope::front_end::Error>(())
//! ```
//!
//! [`InputFiles`] takes the same steps one at a time, for several files or for other operations.
//! [`save_cache`] and [`load_cache`] keep a cache's sequences in a file.

mod axis_order;
mod cache_file;
mod capture;
mod draft;
mod foreign_mask;
pub(crate) mod format;
mod input_files;
mod names;
mod out_file;
pub(crate) mod source;

pub use axis_order::AxisOrder;
pub use cache_file::{load_cache, save_cache};
pub use capture::Capture;
pub use draft::Draft;
pub use input_files::{InputFiles, Operation, ReadOptions};
pub use out_file::OutFile;

use crate::front_end::{Options, Result};
use crate::{Attention, Inputs, Tensor};
use std::path::Path;

/// Loads attention's inputs from one file. If the file is a [`Capture`], its metadata fill in what
/// `options` leave open. `on_note` gets a sentence for each thing that a user may not expect.
pub fn load(
    path: impl AsRef<Path>,
    options: Options,
    mut on_note: impl FnMut(String),
) -> Result<(Attention, Inputs<Tensor<'static>>)> {
    let files = InputFiles::open(&[path], &ReadOptions::default())?;
    let operation = files.operation(&[Operation::Attention])?;
    let options = files.capture()?.defaults_for(options, &mut on_note);
    Ok((options.attention(), files.load(operation, &options, on_note)?))
}
