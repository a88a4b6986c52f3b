//! The input files, and the flags that say how to read them.

use crate::cli::terminal;
use crate::files::{AxisOrder, InputFiles, Operation, ReadOptions};
use crate::front_end::Options;
use crate::{Inputs, Tensor};
use anyhow::Result;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(next_help_heading = "Input")]
pub struct InputFlags {
    /// .safetensors or .npz files that hold tensors by name, or NAME=FILE.npy pairs. Give as many as
    /// you need. A file's contents decide its format, and a path that exists is never split at `=`
    #[arg(value_name = "INPUT")]
    pub files: Vec<PathBuf>,
    /// The order of the axes of q, k, v and out, and of their gradients and scales. Tensors of
    /// rank 3 have no batch axis, and a pool has its pages there. Other inputs and the statistics
    /// always have their heads first
    #[arg(long, value_enum, default_value_t = Layout::Bhnd, ignore_case = true)]
    layout: Layout,
    /// Refuse compressed .npz tensors that unpack to more than this in all. Give bytes, or a size
    /// such as 500MB or 8GiB
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = |text: &str| parse_size::parse_size(text))]
    unpack_limit: u64,
    /// Take nothing from a capture's metadata: no mask rule, scale, softcap or tokens. This is how
    /// to run a causal capture without its mask
    #[arg(long)]
    ignore_metadata: bool,
    /// Leave out the tensors with these names, which are separated by commas and may be in upper or
    /// lower case
    #[arg(long, value_name = "A,B,...", value_delimiter = ',')]
    ignore: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Layout {
    /// Batch, heads, tokens, features
    Bhnd,
    /// Batch, tokens, heads, features
    Bnhd,
}

impl InputFlags {
    pub fn layout(&self) -> AxisOrder {
        match self.layout {
            Layout::Bhnd => AxisOrder::Bhnd,
            Layout::Bnhd => AxisOrder::Bnhd,
        }
    }

    pub fn read_options(&self) -> ReadOptions {
        ReadOptions {
            layout: self.layout(),
            unpack_limit: self.unpack_limit,
            ignore_metadata: self.ignore_metadata,
            ignore: self.ignore.clone(),
            default_name: None,
        }
    }

    /// A `.npy` file with no name gets `default_name`.
    pub fn open(&self, default_name: Option<&str>) -> Result<InputFiles> {
        let how = ReadOptions { default_name: default_name.map(Into::into), ..self.read_options() };
        Ok(InputFiles::open(&self.files, &how)?)
    }
}

/// Reads the tensors under a spinner, and prints the notes on them.
pub fn load(
    files: InputFiles,
    operation: Operation,
    options: &Options,
) -> Result<Inputs<Tensor<'static>>> {
    Ok(terminal::while_busy("reading", || files.load(operation, options, terminal::note))?)
}
