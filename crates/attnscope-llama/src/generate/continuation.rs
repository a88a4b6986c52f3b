//! The tokens that follow one prompt.

use super::lookup::Lookup;
use crate::model::{Caches, Step};
use crate::sampler::Sampler;
use anyhow::{Context, Result};
use attnscope::Output;
use attnscope::ndarray::{ArrayViewD, Axis};

pub struct Continuation<'a> {
    caches: Caches<'a>,
    sampler: Sampler,
    /// The latest token, which the caches do not have yet.
    last: u32,
    lookup: Lookup,
    pub guessed: u64,
    pub accepted: u64,
}

/// The new tokens of one step. Its row `i` predicted token `i`.
pub struct Drawn {
    pub ids: Vec<u32>,
    step: Step,
}

impl<'a> Continuation<'a> {
    /// Feeds the prompt to empty caches, `chunk` tokens at a time.
    pub fn new(
        mut caches: Caches<'a>,
        sampler: Sampler,
        prompt: &[u32],
        chunk: usize,
    ) -> Result<Self> {
        let (&last, context) = prompt.split_last().context("the prompt has no tokens")?;
        context.chunks(chunk).try_for_each(|tokens| caches.feed(tokens).map(drop))?;
        let mut lookup = Lookup::default();
        prompt.iter().for_each(|&token| lookup.push(token));
        Ok(Self { caches, sampler, last, lookup, guessed: 0, accepted: 0 })
    }

    /// Draws a token, and one more for each guess that proves right. Under a window the caches need
    /// a margin of `most_guesses`.
    ///
    /// A guess is right if it is the token drawn, so the sampler does just what it would without.
    pub fn step(&mut self, most_guesses: usize) -> Result<Drawn> {
        let guesses = self.lookup.guesses(most_guesses).to_vec();
        let step = self.caches.feed(&[&[self.last], &guesses[..]].concat())?;
        let mut ids = Vec::new();
        for (row, logits) in self.caches.model.logits(step.hidden.view())?.outer_iter().enumerate()
        {
            self.last = self.sampler.draw(logits);
            self.lookup.push(self.last);
            ids.push(self.last);
            if guesses.get(row) != Some(&self.last) {
                break;
            }
        }
        let accepted = ids.len() - 1;
        if accepted < guesses.len() {
            self.caches.take_back(0, guesses.len() - accepted)?;
        }
        self.guessed += guesses.len() as u64;
        self.accepted += accepted as u64;
        Ok(Drawn { ids, step })
    }
}

impl Drawn {
    /// Over the layers and heads of one row.
    pub fn mean(
        &self,
        row: usize,
        statistic: impl Fn(&Output) -> attnscope::Result<ArrayViewD<'_, f32>>,
    ) -> Result<f32> {
        let layers = &self.step.attention;
        let of_layer =
            |output| statistic(output)?.index_axis(Axis(1), row).mean().context("no heads");
        Ok(layers.iter().map(of_layer).sum::<Result<f32>>()? / layers.len() as f32)
    }
}
