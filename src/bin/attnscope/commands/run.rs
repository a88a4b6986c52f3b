//! `attnscope run`.

use crate::backend::BackendFlags;
use crate::files::Destination;
use crate::gradients::{gradient_table, is_gradient};
use crate::heads::head_table;
use crate::inputs::{self, InputFlags, Operation};
use crate::options::Options;
use crate::target::Target;
use crate::terminal::print;
use anyhow::Result;
use std::path::PathBuf;

/// Run attention on your tensors, and print a table per head
///
/// The input holds q [B, H, Nq, D], k [B, Hkv, Nk, D] and v [B, Hkv, Nk, Dv]; B, or B and H, may be
/// left out. Without v there are only statistics. It may also hold mask (true is visible), bias,
/// temperature, sink, alibi, key_lengths and query_lengths. A capture's metadata give the defaults
/// of --causal, --window, --scale and --softcap.
///
/// With d_out, d_entropy or d_lse, a loss's gradients for those results, it also gives d_q, d_k and
/// d_v, and d_sink and d_temperature if the input holds those tensors.
#[derive(clap::Args)]
#[command(mut_arg("files", |files| files.required(true)))]
#[command(after_help = "Examples:\n  \
    attnscope run layer.safetensors --causal --stats entropy,lse --out result.npz\n  \
    attnscope run q=q.npy k=k.npy v=v.npy --layout bnhd --causal --window 256 --keep-first 4\n  \
    attnscope run layer.safetensors d_out=d_out.npy --causal --out gradients.npz")]
pub struct Run {
    /// Write out, the statistics and any gradients to a .safetensors or .npz file
    #[arg(long, short, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    input: InputFlags,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    backend: BackendFlags,
}

impl Run {
    pub fn execute(self) -> Result<()> {
        let catalog = self.input.open(None)?;
        let destination =
            self.out.map(|path| Destination::new(&path, &catalog.sources)).transpose()?;
        let operation = catalog.operation(&[Operation::Attention])?;
        let options = catalog.capture()?.defaults_for(self.options);
        let mut inputs = catalog.load(operation, &options)?;
        let keeps_type = inputs.iter().any(|(name, _)| name == "v" || is_gradient(name));
        if let (Some(destination), Some(q), true) = (&destination, &inputs.q, keeps_type) {
            destination.check_type(q.dtype())?;
        }

        let (attention, backend) = (options.attention(), self.backend.select()?);
        let solved = self.target.solve(&attention, backend.as_dyn(), &mut inputs)?;
        let output = backend.run(&attention, &inputs)?;
        let results = self.target.results(&inputs, &output);
        if let Some(destination) = &destination {
            destination.write(&self.input.layout.as_saved(&results)?)?;
        }
        print(format!("{}\n{}", backend.describe(&output), inputs::describe(&inputs)))?;
        print(format!("mask: {}\n", options.describe_mask(&inputs)))?;
        print(head_table(&attention, &inputs, &output)?)?;
        gradient_table(&results).iter().try_for_each(print)?;
        solved.iter().try_for_each(print)?;
        super::report_written(destination.as_ref(), &results)
    }
}
