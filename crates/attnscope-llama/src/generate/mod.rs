//! `generate`: text without end, and what attention does meanwhile.

mod printer;
mod sampler;

use crate::flags::ModelFlags;
use crate::model::{Config, Model, Step};
use crate::policy::Policy;
use crate::text;
use anyhow::{Context, Result, anyhow};
use attnscope::ndarray::ArrayViewD;
use attnscope::{Attention, Output, Stats};
use clap::Args;
use printer::{Format, Printer, Token};
use sampler::SamplerFlags;

/// Continue a text without end, showing attention's entropy and prefix mass
#[derive(Args)]
pub struct Generate {
    #[arg(default_value = "Once upon a time")]
    prompt: String,
    /// FIRST+WINDOW keeps that many first and recent tokens; `dense` keeps everything, and grows
    #[arg(long, default_value = "4+1020")]
    policy: Policy,
    /// Stop after this many new tokens
    #[arg(long, value_name = "N")]
    tokens: Option<u64>,
    /// Stop at the model's end-of-text token
    #[arg(long)]
    stop_at_end: bool,
    /// What to print
    #[arg(long, value_enum, default_value_t = Format::Lines, ignore_case = true)]
    format: Format,
    #[command(flatten)]
    sampler: SamplerFlags,
    #[command(flatten)]
    flags: ModelFlags,
}

impl Generate {
    pub fn execute(&self) -> Result<()> {
        let mut sampler = self.sampler.sampler()?;
        let source = self.flags.source()?;
        let config = Config::read(&source)?;
        let tokenizer = text::tokenizer(&source)?;
        let prompt = text::encode(&tokenizer, &self.prompt)?;
        config.check_tokens(&prompt)?;
        let (&(mut id), context) = prompt.split_last().context("the prompt has no tokens")?;
        let backend = self.flags.backend()?;
        let model = Model::load(&source, config)?;

        let stats = Stats::ENTROPY | Stats::PREFIX_MASS;
        let attention = Attention::new().stats(stats).prefix(self.policy.keep_first().max(1));
        let mut run = model.start(&*backend, self.policy, attention)?;
        // A token's text can hang on its neighbours, so the decoder reads the prompt too.
        let mut decoder = tokenizer.decode_stream(false);
        let mut decode = |id| match decoder.step(id) {
            Ok(text) => Ok(text.unwrap_or_default()),
            Err(error) => Err(anyhow!("cannot turn token {id} into text: {error}")),
        };
        let mut printer = Printer::new(self.format);
        let mut heard =
            printer.prompt(&prompt.iter().map(|&id| decode(id)).collect::<Result<String>>()?)?;
        for chunk in context.chunks(self.flags.chunk.get()) {
            run.feed(chunk)?;
        }

        let mut written = 0;
        while heard && self.tokens != Some(written) {
            let step = run.feed(&[id])?;
            id = sampler.draw(model.logits(step.hidden.view())?.row(0));
            if self.stop_at_end && model.config.end_tokens.contains(&id) {
                break;
            }
            heard = printer.token(&Token {
                position: prompt.len() as u64 + written,
                id,
                text: decode(id)?,
                entropy: mean(&step, Output::entropy)?,
                prefix_mass: mean(&step, Output::prefix_mass)?,
            })?;
            written += 1;
        }
        printer.finish()
    }
}

/// Over the layers and heads of a step of one token.
fn mean(
    step: &Step,
    statistic: impl Fn(&Output) -> attnscope::Result<ArrayViewD<'_, f32>>,
) -> Result<f32> {
    let layers = step.attention.iter().map(|output| statistic(output)?.mean().context("no heads"));
    Ok(layers.sum::<Result<f32>>()? / step.attention.len() as f32)
}
