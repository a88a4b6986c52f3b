//! `score`: the loss of each prediction in a text, under each policy.

mod compare;
mod losses;
mod plot;
mod table;

use crate::flags::ModelFlags;
use crate::model::{Caches, Config, Model};
use crate::policy::Policy;
use crate::source::Source;
use crate::{terminal, text};
use anyhow::{Context, Result, ensure};
use attnscope::ndarray::ArrayView1;
use attnscope::{Attention, Backend};
use clap::Args;
use compare::Expected;
use losses::Losses;
use serde::Deserialize;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// Measure a text's perplexity under each cache policy
#[derive(Args)]
pub struct Score {
    /// UTF-8 text, or a .json file with a list of token ids, bare or as `token_ids`
    input: PathBuf,
    /// `dense` keeps everything; FIRST+WINDOW keeps that many first and recent tokens, and
    /// FIRST+HEAVYh+WINDOW the most attended too, which are chosen after each --chunk
    #[arg(long, value_delimiter = ',', default_value = "dense,0+128,4+124")]
    policy: Vec<Policy>,
    /// Cut the text to this many tokens
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Predictions to a row of the table and a point of the plot [default: a 16th of them]
    #[arg(long, value_name = "N")]
    span: Option<NonZeroUsize>,
    /// Write the token ids and each prediction's loss
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write perplexity by position as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Hold each loss to the one in a file like --json's
    #[arg(long, value_name = "FILE")]
    compare: Option<PathBuf>,
    /// How far a loss may be from the compared one
    #[arg(long, value_name = "NATS", default_value_t = 2e-3, requires = "compare")]
    tolerance: f64,
    #[command(flatten)]
    flags: ModelFlags,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of token ids, bare or as `token_ids`")]
enum TokenIds {
    Bare(Vec<u32>),
    Named { token_ids: Vec<u32> },
}

impl Score {
    pub fn execute(&self) -> Result<ExitCode> {
        self.check()?;
        let source = self.flags.source()?;
        let config = Config::read(&source)?;
        let tokens = self.tokens(&source)?;
        config.check_tokens(&tokens)?;
        self.policy.iter().try_for_each(|&policy| config.cache(policy).map(drop))?;
        let expected =
            self.compare.as_ref().map(|path| Expected::read(path, &tokens, &self.policy));
        let expected = expected.transpose()?;
        let backend = self.flags.backend()?;
        let model = Model::load(&source, config)?;

        let results =
            self.policy.iter().map(|&policy| self.score(&model, &*backend, policy, &tokens));
        let results = results.collect::<Result<Vec<_>>>()?;

        let span = self.span.map_or((tokens.len() - 1).div_ceil(16), NonZeroUsize::get);
        terminal::write(table::render(&results, span))?;
        if let Some(path) = &self.json {
            save(path, &losses::to_json(&self.flags, &tokens, &results))?;
        }
        if let Some(path) = &self.plot {
            save(path, &plot::render(&self.flags.model, &results, span)?)?;
        }
        let passed =
            expected.map_or(Ok(true), |expected| expected.judge(&results, self.tolerance))?;
        Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    /// Finds now the mistakes that would otherwise cost a whole run, or a file.
    fn check(&self) -> Result<()> {
        ensure!(self.tolerance >= 0.0, "--tolerance is {}: expected 0 or more", self.tolerance);
        for (index, policy) in self.policy.iter().enumerate() {
            ensure!(!self.policy[..index].contains(policy), "--policy has {policy} twice");
        }
        let read = [Some(&self.input), self.compare.as_ref()].into_iter().flatten();
        let mut taken: Vec<_> = read.filter_map(|path| path.canonicalize().ok()).collect();
        for path in [&self.json, &self.plot].into_iter().flatten() {
            let (shown, whole) = (path.display(), std::path::absolute(path)?);
            ensure!(!whole.is_dir(), "cannot write {shown}: it is a folder");
            ensure!(
                whole.parent().is_some_and(Path::is_dir),
                "cannot write {shown}: no such folder"
            );
            let whole = whole.canonicalize().unwrap_or(whole);
            ensure!(!taken.contains(&whole), "cannot write {shown}: another argument names it");
            taken.push(whole);
        }
        Ok(())
    }

    fn tokens(&self, source: &Source) -> Result<Vec<u32>> {
        let is_json = self.input.extension().is_some_and(|end| end.eq_ignore_ascii_case("json"));
        let mut tokens = if is_json {
            let (TokenIds::Bare(token_ids) | TokenIds::Named { token_ids }) =
                text::read_json(&self.input)?;
            token_ids
        } else {
            let text = text::read(&self.input)?;
            text::encode(&text::tokenizer(source)?, &text)?
        };
        tokens.truncate(self.max_tokens.unwrap_or(usize::MAX));
        ensure!(
            tokens.len() >= 2,
            "a score needs 2 tokens or more, and there are {}",
            tokens.len()
        );
        Ok(tokens)
    }

    fn score(
        &self,
        model: &Model,
        backend: &dyn Backend,
        policy: Policy,
        tokens: &[u32],
    ) -> Result<Losses> {
        let (given, next) = (&tokens[..tokens.len() - 1], &tokens[1..]);
        let bar = terminal::progress_bar(next.len() as u64, "{pos}/{len}", policy.describe());
        bar.tick();
        let cache = self.flags.cache(&model.config, policy)?;
        let mut caches = Caches::new(model, backend, &cache, Attention::new())?;
        let mut nll = Vec::with_capacity(next.len());
        let chunk = self.flags.chunk.get();
        for (given, next) in given.chunks(chunk).zip(next.chunks(chunk)) {
            let logits = model.logits(caches.feed(given)?.hidden.view())?;
            nll.extend(logits.outer_iter().zip(next).map(|(row, &token)| loss(row, token)));
            bar.inc(next.len() as u64);
        }
        Ok(Losses { policy, nll, bytes_per_token: model.config.layers * cache.bytes_per_token() })
    }
}

fn loss(logits: ArrayView1<'_, f32>, token: u32) -> f64 {
    let largest = logits.fold(f32::MIN, |largest, &logit| largest.max(logit));
    let sum = logits.fold(0.0, |sum, &logit| sum + f64::from((logit - largest).exp()));
    sum.ln() + f64::from(largest - logits[token as usize])
}

fn save(path: &Path, text: &str) -> Result<()> {
    std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}
