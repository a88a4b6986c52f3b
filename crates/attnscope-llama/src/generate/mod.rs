//! `generate`: text without end, and what attention does meanwhile.

mod continuation;
mod lookup;
mod printer;

pub use continuation::Continuation;

use crate::flags::ModelFlags;
use crate::model::{Caches, Config, Model};
use crate::policy::Policy;
use crate::sampler::SamplerFlags;
use crate::{terminal, text};
use anyhow::{Result, ensure};
use attnscope::{Attention, Output, Stats};
use clap::Args;
use printer::{Format, Printer, Token};

/// Continue a text without end, showing attention's entropy and prefix mass
#[derive(Args)]
pub struct Generate {
    #[arg(default_value = "Once upon a time")]
    prompt: String,
    /// FIRST+WINDOW keeps that many first and recent tokens, and FIRST+HEAVYh+WINDOW the most
    /// attended too; `dense` keeps everything, and grows
    #[arg(long, default_value = "4+1020")]
    policy: Policy,
    /// Stop after this many new tokens
    #[arg(long, value_name = "N")]
    tokens: Option<u64>,
    /// Stop at the model's end-of-text token
    #[arg(long)]
    stop_at_end: bool,
    /// Guess up to this many tokens a step from the text so far, and keep those that prove right
    #[arg(long, value_name = "N", default_value_t = 0)]
    speculate: u8,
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
        let most_guesses = usize::from(self.speculate);
        ensure!(
            most_guesses == 0 || !self.policy.has_heavy_keys(),
            "--speculate takes tokens back, which a policy with heavy keys cannot"
        );
        let sampler = self.sampler.sampler()?;
        let source = self.flags.source()?;
        let config = Config::read(&source)?;
        let cache = self.flags.cache(&config, self.policy)?.margin(most_guesses);
        let tokenizer = text::tokenizer(&source)?;
        let prompt = text::encode(&tokenizer, &self.prompt)?;
        config.check_tokens(&prompt)?;
        ensure!(!prompt.is_empty(), "the prompt has no tokens");
        let backend = self.flags.backend()?;
        let model = Model::load(&source, config)?;

        let stats = Stats::ENTROPY | Stats::PREFIX_MASS;
        let attention = Attention::new().stats(stats).prefix(self.policy.keep_first().max(1));
        let caches = Caches::new(&model, &*backend, &cache, attention)?;
        let mut decode = text::decoder(&tokenizer);
        let mut printer = Printer::new(self.format);
        let mut goes_on =
            printer.prompt(&prompt.iter().map(|&id| decode(id)).collect::<Result<String>>()?)?;
        let mut continuation = Continuation::new(caches, sampler, &prompt, self.flags.chunk.get())?;

        let (mut written, limit) = (0, self.tokens.unwrap_or(u64::MAX));
        while goes_on && written < limit {
            let drawn =
                continuation.step((limit - written - 1).min(most_guesses as u64) as usize)?;
            for (row, &id) in drawn.ids.iter().enumerate() {
                let is_end = self.stop_at_end && model.config.end_tokens.contains(&id);
                goes_on = !is_end
                    && printer.token(&Token {
                        position: prompt.len() as u64 + written,
                        id,
                        text: decode(id)?,
                        entropy: drawn.mean(row, Output::entropy)?,
                        prefix_mass: drawn.mean(row, Output::prefix_mass)?,
                    })?;
                if !goes_on {
                    break;
                }
                written += 1;
            }
        }
        printer.finish()?;
        if most_guesses > 0 {
            let Continuation { accepted, guessed, .. } = continuation;
            terminal::remark("note", format_args!("accepted {accepted} of {guessed} guesses"));
        }
        Ok(())
    }
}
