//! `attnscope stream`.

mod sequences;

use crate::backend::BackendFlags;
use crate::chunks;
use crate::files::Destination;
use crate::heads::per_row_table;
use crate::inputs::{self, InputFlags, Operation};
use crate::options::Options;
use crate::table::count;
use crate::terminal::{self, print};
use anyhow::{Context, Result, ensure};
use attnscope::{Backend, CacheConfig, Output, Rope};
use sequences::Sequences;
use std::num::NonZeroUsize;
use std::path::PathBuf;

/// The cache takes a longer chunk in parts, so that its spare slots stay few.
const MOST_TOKENS_AT_ONCE: usize = 512;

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
#[command(mut_arg("window", |flag| flag.help("Keep only the last W tokens, the current one counted")))]
#[command(mut_arg("keep_first", |flag| flag.help("Keep the first N tokens too")))]
#[command(mut_arg("stats", |flag| flag.help(Options::per_row_stats_help())))]
#[command(mut_arg("lookahead", |flag| flag.hide(true)))]
#[command(mut_arg("query_offset", |flag| flag.hide(true)))]
#[command(after_help = "Examples:\n  \
    attnscope stream qkv.safetensors --window 124 --keep-first 4 --rope-theta 10000 --out result.npz\n  \
    attnscope stream layer.safetensors --window 32 --chunk 64 --stats entropy,prefix_mass")]
pub struct Stream {
    /// Write out and the statistics to a .safetensors or .npz file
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
    options: Options,
    #[command(flatten)]
    rope: RopeFlags,
    #[command(flatten)]
    backend: BackendFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Rotary embedding")]
struct RopeFlags {
    /// Rotate q and k, which arrive unrotated, by their slots in the cache [default: no rotation]
    #[arg(long, value_name = "THETA", allow_hyphen_values = true)]
    rope_theta: Option<f64>,
    /// Rotate only the first R features [default: all]
    #[arg(long, value_name = "R", requires = "rope_theta", allow_negative_numbers = true)]
    rope_features: Option<usize>,
    /// Pair feature 2i with 2i + 1, in place of feature i with i + R/2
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
        self.options.check_for_stream()?;
        ensure!(
            self.target_entropy.is_none(),
            "--target-entropy cannot go with a stream, which attends to each token once. Use \
             `attnscope run`, or give a `temperature` tensor"
        );
        let catalog = self.input.open(None)?.forward_only();
        let destination =
            self.out.as_ref().map(|path| Destination::new(path, &catalog.sources)).transpose()?;
        let operation = catalog.operation(&[Operation::Attention])?;
        for name in ["mask", "bias"] {
            ensure!(
                !catalog.has(name),
                "a stream takes no `{name}`: its cache decides what each query sees. Use \
                 `attnscope run`, or leave the tensor out with --ignore"
            );
        }
        let capture = catalog.capture()?;
        if capture.is_present && self.rope.rope_theta.is_some() {
            terminal::note(
                "a capture's q and k are already rotated if its model uses rotary embedding, and \
                 --rope-theta rotates them again",
            );
        }
        let options = capture.defaults_for(Options { causal: true, ..self.options });
        let inputs = catalog.load(operation, &options)?;
        let described = inputs::describe(&inputs);
        let sequences = Sequences::new(inputs)?;
        if let Some(destination) = &destination {
            destination.check_type(sequences.dtype)?;
        }

        let backend = self.backend.select()?;
        let outputs = self.feed(&sequences, &options, backend.as_dyn())?;
        let results = chunks::join(&outputs)?;
        if let Some(destination) = &destination {
            destination.write(&self.input.layout.as_saved(&results)?)?;
        }
        let fed = format!(
            "{} in {}",
            count(sequences.tokens, "token", "tokens"),
            count(sequences.tokens.div_ceil(self.chunk.get()), "chunk", "chunks")
        );
        let (ran, policy) = (backend.describe_all(&outputs), policy(&options));
        let mask = options.describe_mask(&sequences.inputs);
        print(format!("{ran}\n{described}\nmask: {mask}\n{fed}, keeping {policy}\n"))?;
        print(per_row_table(&sequences.inputs, &results)?)?;
        super::report_written(destination.as_ref(), &results)
    }

    fn config(&self, sequences: &Sequences, options: &Options) -> CacheConfig {
        // Slots that no token will reach would only take memory.
        let tokens = sequences.tokens.max(1);
        let at_once = self.chunk.get().min(tokens).min(MOST_TOKENS_AT_ONCE);
        let mut config = sequences.config().tokens_at_once(at_once);
        if let Some(window) = options.window {
            let kept = options.keep_first.unwrap_or(0);
            config = config.window(window.min(tokens)).keep_first(kept.min(tokens));
        }
        match self.rope.rope() {
            Some(rope) => config.rope(rope),
            None => config,
        }
    }

    /// The results of each chunk. No tokens still make one, which gives the results their shapes.
    fn feed(
        &self,
        sequences: &Sequences,
        options: &Options,
        backend: &dyn Backend,
    ) -> Result<Vec<Output>> {
        let mut stream = attnscope::Stream::new(backend, &self.config(sequences, options))?;
        let (attention, chunk) = (options.stream_attention(), self.chunk.get());
        let bar = terminal::progress_bar(sequences.tokens).with_message("tokens");
        let push = |first: usize| {
            let tokens = first..first.saturating_add(chunk).min(sequences.tokens);
            let output = stream
                .push(&attention, &chunks::cut(&sequences.inputs, tokens.clone())?)
                .with_context(|| format!("in the chunk of tokens {tokens:?}"))?;
            bar.set_position(tokens.end as u64);
            Ok(output)
        };
        (0..sequences.tokens.max(1)).step_by(chunk).map(push).collect()
    }
}

fn policy(options: &Options) -> String {
    match (options.keep_first.unwrap_or(0), options.window) {
        (_, None) => "everything".into(),
        (0, Some(window)) => format!("the last {window}"),
        (kept, Some(window)) => format!("the first {kept} and the last {window}"),
    }
}
