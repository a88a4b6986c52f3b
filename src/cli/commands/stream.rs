//! `attnscope stream`.

use crate::cli::flags::{self, AttentionFlags, BackendFlags, CacheFlags, InputFlags, stats_help};
use crate::cli::interrupt;
use crate::cli::output::{describe_inputs, head_table, out_file, report_written};
use crate::cli::terminal::{self, print};
use crate::files::Operation;
use crate::front_end::text::{count, escape};
use crate::front_end::{Options, Sequences};
use anyhow::{Result, ensure};
use std::num::NonZeroUsize;
use std::path::PathBuf;

/// Feed your tokens through a streaming cache, and print a table per head
///
/// Each token is appended, an old one is evicted if need be, and then its query attends. Without
/// --window nothing is evicted. The input holds q [B, H, N, D], k [B, Hkv, N, D] and
/// v [B, Hkv, N, Dv]; B, or B and H, may be left out. It may also hold mask, bias, temperature,
/// sink, alibi, and query_lengths or key_lengths. A capture's metadata give the defaults of
/// --window, --scale and --softcap.
#[derive(clap::Args)]
#[command(mut_arg("files", |files| files.required(true)))]
#[command(mut_arg("causal", |flag| flag.help("Accepted, since a stream is always causal")))]
#[command(mut_arg("window", |flag| flag.help(
    "Keep only the last W tokens, the current one counted [default: a capture's own window, or \
     else every token]")))]
#[command(mut_arg("keep_first", |flag| flag.help(
    "Keep the first N tokens as well as those in --window [default: 0]")))]
#[command(mut_arg("stats", |flag| flag.help(stats_help(Sequences::STATS))))]
#[command(mut_arg("lookahead", |flag| flag.hide(true)))]
#[command(mut_arg("query_offset", |flag| flag.hide(true)))]
#[command(mut_arg("gradients", |flag| flag.hide(true)))]
#[command(after_help = "Examples:\n  \
    attnscope stream qkv.safetensors --window 124 --keep-first 4 --rope-theta 10000 --out result.npz\n  \
    attnscope stream layer.safetensors --window 32 --chunk 64 --stats entropy,prefix_mass\n  \
    attnscope stream prompt.npz --cache-type q8 --chunk 512 --save cache.safetensors\n  \
    attnscope stream answer.npz --resume cache.safetensors --stats key_mass")]
pub struct Stream {
    /// Write out and the statistics to a .safetensors or .npz file. Results in bf16 need .safetensors.
    /// It appears only once it is complete, and never replaces an input, a .npy file, a saved
    /// cache, or a file that holds q, k, v, scores, mask, bias or d_out
    #[arg(long, short, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Feed N tokens at a time, which is faster and, without --keep-heavy, gives the same results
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
    cache: CacheFlags,
    #[command(flatten)]
    backend: BackendFlags,
}

impl Stream {
    pub fn execute(self) -> Result<()> {
        let given = Options { causal: true, ..self.attention.options() };
        given.check_for_stream_of(Sequences::STATS)?;
        ensure!(
            self.target_entropy.is_none(),
            "--target-entropy cannot go with a stream, which attends to each token once. Use \
             `attnscope run`, or give a `temperature` tensor"
        );
        let files = self.input.open(None)?.forward_only();
        let out = out_file(self.out.as_deref(), &files)?;
        let save = self.cache.save_file(&files, out.as_ref())?;
        let operation = files.operation(&[Operation::Attention])?;
        let (cache, mut capture) = (self.cache.options()?, files.capture()?);
        if capture.is_present && cache.rotates() {
            terminal::note(
                "a capture's q and k are already rotated if its model uses rotary embedding, and \
                 this cache rotates them again",
            );
        }
        if !cache.resumed.is_empty() {
            capture = capture.without_window();
        }
        let options = capture.defaults_for(cache.resumed_options(given)?, terminal::note);
        let inputs = flags::load(files, operation, &options)?;
        let described = describe_inputs(&inputs);
        let sequences = Sequences::new(inputs)?;
        if cache.resumed.is_empty() {
            sequences.note_on_left_padding(&options).into_iter().for_each(terminal::note);
        }
        if let Some(out) = &out {
            out.check_type(sequences.dtype())?;
        }

        let backend = self.backend.select()?;
        let bar = terminal::progress_bar(sequences.tokens()).with_message("tokens");
        let advance = move |tokens| bar.set_position(tokens as u64);
        let streamed = sequences.stream(backend.as_dyn(), &options, &cache, self.chunk, advance)?;
        if let Some(out) = &out {
            let results = self.input.layout().as_saved(&streamed.results)?;
            interrupt::write_whole(out, |draft| draft.write_tensors(&results))?;
        }
        // Last, so that after any failure the same command can resume from the same cache.
        if let Some(save) = &save {
            interrupt::write_whole(save, |draft| draft.write_cache(&streamed.saved))?;
        }

        let mask = options.describe_mask(sequences.inputs());
        print(format!("{}\n{described}\nmask: {mask}", backend.describe(&streamed.chunks)))?;
        print(format!(
            "{} in {}, keeping {}",
            count(sequences.tokens(), "token", "tokens"),
            count(sequences.tokens().div_ceil(self.chunk.get()), "chunk", "chunks"),
            cache.describe_policy(&options)
        ))?;
        let resumed = match cache.tokens_before() {
            0 => String::new(),
            tokens => format!(", resumed at token {tokens}"),
        };
        let (stored, bytes) = (streamed.cache_type, streamed.bytes_per_token);
        print(format!("cache: {stored}, {bytes} bytes a token{resumed}\n"))?;
        print(head_table(streamed.heads))?;
        report_written(out.as_ref(), &streamed.results)?;
        let wrote =
            save.map(|file| format!("Wrote the cache to {}", escape(file.path().display())));
        wrote.map_or(Ok(()), print)
    }
}
