//! `serve`: many requests at once, in one pool of pages.

mod requests;
mod scheduler;

use crate::flags::ModelFlags;
use crate::generate::Continuation;
use crate::model::{Caches, Config, Model};
use crate::policy::Policy;
use crate::sampler::SamplerFlags;
use crate::{terminal, text};
use anyhow::{Result, ensure};
use attnscope::Attention;
use clap::Args;
use requests::Requests;
use scheduler::{Ending, Job, Limits, Scheduler, Tally};
use serde_json::json;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use tokenizers::Tokenizer;

/// Answer a file of requests that share a system prompt, with continuous batching
#[derive(Args)]
pub struct Serve {
    /// JSON: {"system": TEXT, "requests": [{"prompt": TEXT, "arrives": STEP, "tokens": N}, ...]}
    requests: PathBuf,
    /// `dense` keeps everything; FIRST+WINDOW keeps that many first and recent tokens
    #[arg(long, default_value = "dense")]
    policy: Policy,
    /// New tokens for a request that names no number
    #[arg(long, value_name = "N", default_value = "64")]
    tokens: NonZeroUsize,
    /// End a request at the model's end-of-text token
    #[arg(long)]
    stop_at_end: bool,
    /// The tokens that each layer's pool holds, over all requests
    #[arg(long, value_name = "N", default_value = "4096")]
    capacity: NonZeroUsize,
    /// The tokens of a page
    #[arg(long, value_name = "N", default_value = "16")]
    page_size: NonZeroUsize,
    /// The most requests that run at once
    #[arg(long, value_name = "N", default_value = "8")]
    batch: NonZeroUsize,
    /// Then run each request alone, as `generate` does, and compare the tokens
    #[arg(long)]
    compare: bool,
    #[command(flatten)]
    sampler: SamplerFlags,
    #[command(flatten)]
    flags: ModelFlags,
}

impl Serve {
    pub fn execute(&self) -> Result<ExitCode> {
        ensure!(
            !self.policy.has_heavy_keys(),
            "heavy keys depend on how a text is cut into steps, so requests would affect each other"
        );
        let sampler = self.sampler.sampler()?;
        let source = self.flags.source()?;
        let config = Config::read(&source)?;
        let alone = self.flags.cache(&config, self.policy)?;
        let tokenizer = text::tokenizer(&source)?;
        let requests = Requests::read(&self.requests, &tokenizer, self.tokens)?;
        requests.list.iter().try_for_each(|request| config.check_tokens(&request.prompt))?;
        let limits = Limits {
            batch: self.batch.get().min(requests.list.len()),
            chunk: self.flags.chunk.get(),
            page_size: self.page_size.get(),
            end_tokens: if self.stop_at_end { config.end_tokens.clone() } else { Vec::new() },
        };
        let pooled = (alone.clone().batch(limits.batch + 1))
            .capacity(self.capacity.get())
            .page_size(limits.page_size);
        let backend = self.flags.backend()?;
        let model = Model::load(&source, config)?;
        let caches = |config| Caches::new(&model, &*backend, config, Attention::new());

        let mut scheduler = Scheduler::new(caches(&pooled)?, &requests, &sampler, limits)?;
        let mut ended = Vec::new();
        while !scheduler.is_done() {
            for job in scheduler.step()? {
                if !terminal::write(answer(&job, scheduler.now, &tokenizer)?)? {
                    return Ok(ExitCode::SUCCESS);
                }
                ended.push(job);
            }
        }
        summarise(&scheduler.tally, requests.shared.len());
        drop(scheduler);

        let cut = ended.iter().filter(|job| job.end == Some(Ending::Capacity)).map(|job| job.index);
        let cut = Vec::from_iter(cut);
        ensure!(
            cut.is_empty(),
            "--capacity is too small for the requests {cut:?}, even one at a time"
        );
        if !self.compare {
            return Ok(ExitCode::SUCCESS);
        }
        compare(&ended, |prompt| {
            Continuation::new(caches(&alone)?, sampler.clone(), prompt, self.flags.chunk.get())
        })
    }
}

/// A line of JSON.
fn answer(job: &Job<'_>, now: u64, tokenizer: &Tokenizer) -> Result<String> {
    let mut decode = text::decoder(tokenizer);
    job.request.prompt.iter().try_for_each(|&id| decode(id).map(drop))?;
    let text: String = job.drawn().iter().map(|&id| decode(id)).collect::<Result<_>>()?;
    let line = json!({
        "request": job.index,
        "joined": job.joined,
        "left": now,
        "pauses": job.pauses,
        "end": job.end,
        "text": text,
        "ids": job.drawn(),
    });
    Ok(format!("{line}\n"))
}

fn summarise(&Tally { steps, mixed_steps, most_running }: &Tally, shared: usize) {
    let summary = format_args!(
        "shared tokens: {shared}; steps: {steps}; with both prompts and single tokens: \
         {mixed_steps}; most requests in a step: {most_running}"
    );
    terminal::remark("note", summary);
}

/// Holds each job's tokens to those that its prompt gets alone.
fn compare<'a>(
    jobs: &[Job<'_>],
    start: impl Fn(&[u32]) -> Result<Continuation<'a>>,
) -> Result<ExitCode> {
    let mut same = 0;
    'jobs: for job in jobs {
        let mut alone = start(&job.request.prompt)?;
        for (place, &id) in job.drawn().iter().enumerate() {
            if alone.step(0)?.ids != [id] {
                let index = job.index;
                terminal::remark(
                    "FAILED",
                    format_args!("request {index} differs at token {place}"),
                );
                continue 'jobs;
            }
        }
        same += 1;
    }
    let all = jobs.len();
    terminal::remark("note", format_args!("{same} of {all} requests get the same tokens alone"));
    Ok(if same == all { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
