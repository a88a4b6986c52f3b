//! `attnscope stream`.

use crate::flags::{self, AttentionFlags, BackendFlags, InputFlags, stats_help};
use crate::interrupt;
use crate::output::{describe_inputs, head_table, out_file, report_written};
use crate::terminal::{self, print};
use anyhow::{Result, ensure};
use attnscope::files::Operation;
use attnscope::front_end::text::count;
use attnscope::front_end::{Options, Sequences, Streamed};
use attnscope::{Rope, Stats};
use std::num::NonZeroUsize;
use std::path::PathBuf;

/// Feed your tokens through a streaming cache, and print a table per head
///
/// Each token is appended, an old one is evicted if need be, and then its query attends. Without
/// --window nothing is evicted. The input holds q [B, H, N, D], k [B, Hkv, N, D] and
/// v [B, Hkv, N, Dv]; B, or B and H, may be left out. It may also hold temperature, sink, alibi, and
/// query_lengths or key_lengths. A capture's metadata give the defaults of --window, --scale and
/// --softcap.
#[derive(clap::Args)]
#[command(mut_arg("files", |files| files.required(true)))]
#[command(mut_arg("causal", |flag| flag.help("Accepted, since a stream is always causal")))]
#[command(mut_arg("window", |flag| flag.help(
    "Keep only the last W tokens, the current one counted [default: a capture's own window, or \
     else every token]")))]
#[command(mut_arg("keep_first", |flag| flag.help(
    "Keep the first N tokens as well as those in --window [default: 0]")))]
#[command(mut_arg("stats", |flag| flag.help(stats_help(Stats::all().per_row()))))]
#[command(mut_arg("lookahead", |flag| flag.hide(true)))]
#[command(mut_arg("query_offset", |flag| flag.hide(true)))]
#[command(after_help = "Examples:\n  \
    attnscope stream qkv.safetensors --window 124 --keep-first 4 --rope-theta 10000 --out result.npz\n  \
    attnscope stream layer.safetensors --window 32 --chunk 64 --stats entropy,prefix_mass")]
pub struct Stream {
    /// Write out and the statistics to a .safetensors or .npz file. Results in bf16 need .safetensors.
    /// It appears only once it is complete, and never replaces an input, a .npy file, or a
    /// file that holds q, k, v, scores, mask, bias or d_out
    #[arg(long, short, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Feed N tokens at a time, which is faster and gives the same results
    #[arg(long, value_name = "N", default_value = "1", allow_negative_numbers = true)]
    chunk: NonZeroUsize,
    // Parsed only so that the error can say why it is refused.
    #[arg(long, hide = true, allow_hyphen_values = true)]
    target_entropy: Option<String>,
    #[command(flatten)]
    input: InputFlags,
    #[command(flatten)]
    attention: AttentionFlags,
    #[command(flatten)]
    rope: RopeFlags,
    #[command(flatten)]
    backend: BackendFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Rotary embedding")]
struct RopeFlags {
    /// Rotate q and k by their slots in the cache, with this base of the frequencies, such as 10000.
    /// They must arrive unrotated, but a capture holds them after the model's rotation
    /// [default: no rotation]
    #[arg(long, value_name = "THETA", allow_hyphen_values = true)]
    rope_theta: Option<f64>,
    /// Rotate only the first R features; it needs --rope-theta [default: all]
    #[arg(long, value_name = "R", requires = "rope_theta", allow_negative_numbers = true)]
    rope_features: Option<usize>,
    /// Pair feature 2i with 2i + 1, in place of feature i with i + R/2; it needs --rope-theta
    #[arg(long, requires = "rope_theta")]
    rope_adjacent: bool,
}

impl RopeFlags {
    fn rope(&self) -> Option<Rope> {
        let mut rope = Rope::new(self.rope_theta?);
        if let Some(features) = self.rope_features {
            rope = rope.rotated(features);
        }
        Some(if self.rope_adjacent { rope.adjacent_pairs() } else { rope })
    }
}

impl Stream {
    pub fn execute(self) -> Result<()> {
        let given = Options { causal: true, ..self.attention.options() };
        given.check_for_stream()?;
        ensure!(
            self.target_entropy.is_none(),
            "--target-entropy cannot go with a stream, which attends to each token once. Use \
             `attnscope run`, or give a `temperature` tensor"
        );
        let files = self.input.open(None)?.forward_only();
        let out = out_file(self.out.as_deref(), &files)?;
        let operation = files.operation(&[Operation::Attention])?;
        for name in ["mask", "bias"] {
            ensure!(
                !files.has(name),
                "a stream takes no `{name}`: its cache decides what each query sees. Use \
                 `attnscope run`, or leave the tensor out with --ignore"
            );
        }
        let capture = files.capture()?;
        if capture.is_present && self.rope.rope_theta.is_some() {
            terminal::note(
                "a capture's q and k are already rotated if its model uses rotary embedding, and \
                 --rope-theta rotates them again",
            );
        }
        let options = capture.defaults_for(given, terminal::note);
        let inputs = flags::load(files, operation, &options)?;
        let described = describe_inputs(&inputs);
        let sequences = Sequences::new(inputs)?;
        if let Some(out) = &out {
            out.check_type(sequences.dtype())?;
        }

        let backend = self.backend.select()?;
        let bar = terminal::progress_bar(sequences.tokens()).with_message("tokens");
        let advance = move |tokens| bar.set_position(tokens as u64);
        let Streamed { chunks, results, heads } =
            sequences.stream(backend.as_dyn(), &options, self.rope.rope(), self.chunk, advance)?;
        if let Some(out) = &out {
            let saved = self.input.layout().as_saved(&results)?;
            interrupt::write_whole(out, |draft| draft.write_tensors(&saved))?;
        }
        let fed = format!(
            "{} in {}",
            count(sequences.tokens(), "token", "tokens"),
            count(sequences.tokens().div_ceil(self.chunk.get()), "chunk", "chunks")
        );
        let (ran, policy) = (backend.describe(&chunks), policy(&options));
        let mask = options.describe_mask(sequences.inputs());
        print(format!("{ran}\n{described}\nmask: {mask}\n{fed}, keeping {policy}\n"))?;
        print(head_table(heads))?;
        report_written(out.as_ref(), &results)
    }
}

fn policy(options: &Options) -> String {
    match (options.keep_first.unwrap_or(0), options.window) {
        (_, None) => "everything".into(),
        (0, Some(window)) => format!("the last {window}"),
        (kept, Some(window)) => format!("the first {kept} and the last {window}"),
    }
}
