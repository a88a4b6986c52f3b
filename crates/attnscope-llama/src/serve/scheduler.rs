//! Continuous batching: which requests each step serves, in a pool that may not hold them all.

use super::requests::{Request, Requests};
use crate::model::{Caches, is_full_pool};
use crate::sampler::Sampler;
use anyhow::{Result, bail};
use attnscope::ndarray::Axis;
use std::collections::VecDeque;

/// The sequence that holds the system prompt, and that the others are forked from.
const SYSTEM: usize = 0;

pub struct Limits {
    /// How many requests run at once. The caches need a sequence more, for the system prompt.
    pub batch: usize,
    /// How many tokens of prompts a step takes.
    pub chunk: usize,
    pub page_size: usize,
    /// A request ends at any of these.
    pub end_tokens: Vec<u32>,
}

/// A request on its way.
pub struct Job<'a> {
    pub index: usize,
    pub request: &'a Request,
    /// Its prompt, and then what it has drawn.
    tokens: Vec<u32>,
    sampler: Sampler,
    /// The first step that served it.
    pub joined: Option<u64>,
    /// How often it gave up its pages to an older request.
    pub pauses: u32,
    pub end: Option<Ending>,
}

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Length,
    EndToken,
    /// The pool is too small for it, even with no other request running.
    Capacity,
}

struct Running<'a> {
    job: Job<'a>,
    sequence: usize,
    /// How many of its tokens the caches have had.
    fed: usize,
}

#[derive(Default)]
pub struct Tally {
    pub steps: u64,
    /// The steps that had both tokens of a prompt and a single new token.
    pub mixed_steps: u64,
    pub most_running: usize,
}

pub struct Scheduler<'a> {
    caches: Caches<'a>,
    limits: Limits,
    shared: usize,
    /// Both are in order of arrival, and every running request came before every waiting one.
    waiting: VecDeque<Job<'a>>,
    running: Vec<Running<'a>>,
    /// The number of the latest step. Steps in which no request had arrived are skipped.
    pub now: u64,
    pub tally: Tally,
}

impl Job<'_> {
    pub fn drawn(&self) -> &[u32] {
        &self.tokens[self.request.prompt.len()..]
    }
}

impl Running<'_> {
    fn unfed(&self) -> &[u32] {
        &self.job.tokens[self.fed..]
    }

    fn is_decoding(&self) -> bool {
        self.fed >= self.job.request.prompt.len() && self.unfed().len() == 1
    }
}

impl<'a> Scheduler<'a> {
    /// Feeds the system prompt to empty caches. Each request gets its own copy of the sampler.
    pub fn new(
        mut caches: Caches<'a>,
        requests: &'a Requests,
        sampler: &Sampler,
        limits: Limits,
    ) -> Result<Self> {
        let shared = requests.shared.len();
        for tokens in requests.shared.chunks(limits.chunk) {
            match caches.feed_packed(&[(SYSTEM, tokens)]) {
                Err(error) if is_full_pool(&error) => {
                    bail!("--capacity has no room for the system prompt's {shared} tokens")
                }
                step => drop(step?),
            }
        }
        let job = |(index, request): (usize, &'a Request)| Job {
            index,
            request,
            tokens: request.prompt.clone(),
            sampler: sampler.clone(),
            joined: None,
            pauses: 0,
            end: None,
        };
        let mut waiting = Vec::from_iter(requests.list.iter().enumerate().map(job));
        waiting.sort_by_key(|job| job.request.arrives);
        let (waiting, running, tally) = (waiting.into(), Vec::new(), Tally::default());
        Ok(Self { caches, limits, shared, waiting, running, now: 0, tally })
    }

    pub fn is_done(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Runs the model once, and gives the requests that have ended.
    pub fn step(&mut self) -> Result<Vec<Job<'a>>> {
        self.now += u64::from(self.tally.steps > 0);
        self.admit()?;
        loop {
            match self.advance() {
                // The oldest request never gives way, so each one ends in its turn.
                Err(error) if is_full_pool(&error) && self.running.len() > 1 => {
                    self.pause_youngest()?;
                }
                Err(error) if is_full_pool(&error) => {
                    self.running[0].job.end = Some(Ending::Capacity);
                    break;
                }
                outcome => break outcome?,
            }
        }
        let ended = Vec::from_iter(self.running.extract_if(.., |one| one.job.end.is_some()));
        ended.into_iter().map(|one| self.caches.reset(one.sequence).map(|()| one.job)).collect()
    }

    fn admit(&mut self) -> Result<()> {
        if let (true, Some(next)) = (self.running.is_empty(), self.waiting.front()) {
            self.now = self.now.max(next.request.arrives);
        }
        while self.waiting.front().is_some_and(|job| self.may_join(job)) {
            let job = self.waiting.pop_front().expect("just seen");
            let is_free =
                |sequence: &usize| self.running.iter().all(|one| one.sequence != *sequence);
            let sequence = (SYSTEM + 1..).find(is_free).expect("the range has no end");
            self.caches.fork(SYSTEM, sequence)?;
            self.running.push(Running { job, sequence, fed: self.shared });
        }
        Ok(())
    }

    /// It leaves a page to spare for each request, or one that was paused would come straight back.
    fn may_join(&self, job: &Job<'_>) -> bool {
        let unfed = self.running.iter().map(|one| one.unfed().len());
        let unfed = unfed.chain([job.tokens.len() - self.shared]);
        let wanted: usize = unfed.map(|tokens| tokens + self.limits.page_size).sum();
        let has_room = self.caches.free_tokens().is_none_or(|free| wanted <= free);
        job.request.arrives <= self.now
            && self.running.len() < self.limits.batch
            && (has_room || self.running.is_empty())
    }

    /// It keeps what it has drawn, and is fed all that again when it comes back.
    fn pause_youngest(&mut self) -> Result<()> {
        let Running { mut job, sequence, .. } = self.running.pop().expect("several are running");
        job.pauses += 1;
        self.waiting.push_front(job);
        self.caches.reset(sequence)
    }

    /// One packed step: a token of each request that is decoding, and a chunk of the prompts.
    fn advance(&mut self) -> Result<()> {
        let mut left = self.limits.chunk;
        let mut share = |one: &Running<'_>| {
            if one.is_decoding() {
                return 1;
            }
            let count = one.unfed().len().min(left);
            left -= count;
            count
        };
        let mut served = Vec::from_iter(self.running.iter_mut().map(|one| (share(one), one)));
        served.retain(|(count, _)| *count > 0);
        let arrivals = served.iter().map(|(count, one)| (one.sequence, &one.unfed()[..*count]));
        let step = self.caches.feed_packed(&Vec::from_iter(arrivals))?;

        let decoding = served.iter().filter(|(_, one)| one.is_decoding()).count();
        self.tally.steps += 1;
        self.tally.mixed_steps += u64::from(0 < decoding && decoding < served.len());
        self.tally.most_running = self.tally.most_running.max(served.len());

        let (mut end, mut last_rows, mut ready) = (0, Vec::new(), Vec::new());
        for (count, one) in served {
            one.job.joined.get_or_insert(self.now);
            one.fed += count;
            end += count;
            if one.unfed().is_empty() {
                last_rows.push(end - 1);
                ready.push(&mut one.job);
            }
        }
        let logits = self.caches.model.logits(step.hidden.select(Axis(0), &last_rows).view())?;
        for (job, logits) in ready.into_iter().zip(logits.outer_iter()) {
            let id = job.sampler.draw(logits);
            if self.limits.end_tokens.contains(&id) {
                job.end = Some(Ending::EndToken);
            } else {
                job.tokens.push(id);
                job.end = (job.drawn().len() == job.request.most_tokens).then_some(Ending::Length);
            }
        }
        Ok(())
    }
}
