//! `attnscope run`.

use crate::cli::flags::{self, AttentionFlags, BackendFlags, InputFlags, TargetFlag};
use crate::cli::interrupt;
use crate::cli::output::{describe_inputs, gradient_table, head_table, out_file, report_written};
use crate::cli::terminal::{self, print};
use crate::files::Operation;
use crate::front_end::{HeadTable, is_gradient};
use crate::{DType, Inputs, Tensor};
use anyhow::Result;
use std::path::PathBuf;

/// Run attention on your tensors, and print a table per head
///
/// The input holds q [B, H, Nq, D], k [B, Hkv, Nk, D] and v [B, Hkv, Nk, Dv]; B, or B and H, may be
/// left out. Without v there are only statistics. It may also hold mask (true is visible), bias,
/// temperature, sink, alibi, key_lengths and query_lengths. A capture's metadata give the defaults
/// of --causal, --window, --scale and --softcap.
///
/// With query_starts, and perhaps key_starts, sequences are packed along the token axis. With
/// page_table and key_lengths, k and v are pools of pages. k and v may have other types than q: any
/// float, or i8 or fp8 with k_scale and v_scale.
///
/// With d_out, d_entropy or d_lse, a loss's gradients for those results, it also gives d_q, d_k and
/// d_v, and d_sink and d_temperature if the input holds those tensors. --gradients asks for more.
#[derive(clap::Args)]
#[command(mut_arg("files", |files| files.required(true)))]
#[command(after_help = "Examples:\n  \
    attnscope run layer.safetensors --causal --stats entropy,lse --out result.npz\n  \
    attnscope run q=q.npy k=k.npy v=v.npy --layout bnhd --causal --window 256 --keep-first 4\n  \
    attnscope run layer.safetensors d_out=d_out.npy --causal --out gradients.npz")]
pub struct Run {
    /// Write out, the statistics, any gradients and any solved temperatures to a .safetensors or
    /// .npz file. Results in bf16 need .safetensors.
    /// It appears only once it is complete, and never replaces an input, a .npy file, a saved
    /// cache, or a file that holds q, k, v, scores, mask, bias or d_out
    #[arg(long, short, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    input: InputFlags,
    #[command(flatten)]
    attention: AttentionFlags,
    #[command(flatten)]
    target: TargetFlag,
    #[command(flatten)]
    backend: BackendFlags,
}

impl Run {
    pub fn execute(self) -> Result<()> {
        let files = self.input.open(None)?;
        let out = out_file(self.out.as_deref(), &files)?;
        let operation = files.operation(&[Operation::Attention])?;
        let options = files.capture()?.defaults_for(self.attention.options(), terminal::note);
        let mut inputs = flags::load(files, operation, &options)?;
        if let Some(out) = &out {
            result_types(&inputs).try_for_each(|dtype| out.check_type(dtype))?;
        }

        let (attention, backend) = (options.attention(), self.backend.select()?);
        let solved = self.target.solve(&attention, backend.as_dyn(), &mut inputs)?;
        let output = super::compute(&backend, &attention, &inputs)?;
        let results = self.target.results(&inputs, &output);
        if let Some(out) = &out {
            let saved = self.input.layout().as_saved(&results)?;
            interrupt::write_whole(out, |draft| draft.write_tensors(&saved))?;
        }
        print(format!("{}\n{}", backend.describe([&output]), describe_inputs(&inputs)))?;
        print(format!("mask: {}\n", options.describe_mask(&inputs)))?;
        print(head_table(HeadTable::new(&attention, &inputs, &output)?))?;
        gradient_table(&results).iter().try_for_each(print)?;
        solved.iter().try_for_each(print)?;
        report_written(out.as_ref(), &results)
    }
}

/// The inputs' types that some result will have: that of q in `out`, and its own in a gradient.
fn result_types(inputs: &Inputs<Tensor<'_>>) -> impl Iterator<Item = DType> {
    let has_gradients = inputs.iter().any(|(name, _)| is_gradient(name));
    let tensors = [&inputs.q, &inputs.k, &inputs.v].into_iter();
    let kept = if has_gradients { 3 } else { usize::from(inputs.v.is_some()) };
    tensors
        .take(kept)
        .flatten()
        .map(Tensor::dtype)
        // The call itself refuses gradients through these.
        .filter(|dtype| !matches!(dtype, DType::I8 | DType::FP8))
}
