//! The streaming cache, the plain way: keys are kept unrotated, and each query rotates all that
//! it sees by their slots.

use super::rows::{Row, Rows};
use super::{Precision, Results, softmax};
use crate::backend::{Pending, Streaming};
use crate::error::Result;
use crate::spec::{CacheConfig, Output, Request, Stats, Tensor};
use ndarray::{Array2, Array4, s};
use std::future::ready;

/// `k` and `v` have a row for each KV head.
struct Token {
    index: usize,
    k: Array2<f32>,
    v: Array2<f32>,
}

pub struct PlainCache {
    config: CacheConfig,
    frequencies: Vec<f64>,
    sequences: Vec<Vec<Token>>,
}

impl PlainCache {
    pub fn new(config: &CacheConfig) -> Result<Self> {
        let mut sequences = Vec::new();
        sequences.resize_with(config.batch, Vec::new);
        Ok(Self { config: config.clone(), frequencies: config.frequencies()?, sequences })
    }

    /// Of these tokens, the ones that a cache drops once the last has arrived.
    fn evicted(&self, tokens: usize) -> std::ops::Range<usize> {
        let kept = self.config.kept().min(tokens);
        kept..self.config.window.map_or(0, |window| tokens.saturating_sub(window)).max(kept)
    }

    fn rotate(&self, mut features: Vec<f64>, slot: usize) -> Vec<f64> {
        let adjacent = self.config.rope.as_ref().is_some_and(|rope| rope.adjacent_pairs);
        for (pair, frequency) in self.frequencies.iter().enumerate() {
            let (a, b) = if adjacent {
                (2 * pair, 2 * pair + 1)
            } else {
                (pair, pair + self.frequencies.len())
            };
            let (sin, cos) = (slot as f64 * frequency).sin_cos();
            (features[a], features[b]) =
                (features[a] * cos - features[b] * sin, features[a] * sin + features[b] * cos);
        }
        features
    }

    /// The row of the last of `tokens`.
    fn row<'t>(
        &self,
        rows: &Rows<'_>,
        index: usize,
        kv_head: usize,
        tokens: &'t [Token],
    ) -> Row<'t> {
        let evicted = self.evicted(tokens.len());
        let held: Vec<_> = tokens[..evicted.start].iter().chain(&tokens[evicted.end..]).collect();
        let last = held.len().saturating_sub(1);
        let q = self.rotate(rows.first_input(index), last);
        let options = rows.logit_options(index);
        let key = |(slot, token): (usize, &'t Token)| {
            let k = self.rotate(token.k.row(kv_head).iter().map(|&x| x.into()).collect(), slot);
            let score = q.iter().zip(k).map(|(q, k)| q * k).sum();
            options.key(token.index, score, None, (last - slot) as f64, Some(token.v.row(kv_head)))
        };
        let position = tokens.last().map_or(0, |token| token.index as i64);
        options.row(position, held.into_iter().enumerate().map(key))
    }
}

impl Streaming for PlainCache {
    fn push(&mut self, request: &Request<'_>, _: &crate::spec::Step) -> Result<Pending<Output>> {
        let problem = &request.problem;
        let rank_4 = |tensor: &Option<Tensor<'_>>, features| -> Array4<f32> {
            let shape = (problem.batch(), problem.kv_heads, problem.keys, features);
            tensor
                .as_ref()
                .expect("checked")
                .to_f32()
                .to_shape(shape)
                .expect("checked")
                .into_owned()
        };
        let (k, v) = (
            rank_4(&request.inputs.k, problem.head_dim),
            rank_4(&request.inputs.v, problem.value_dim),
        );
        let before: Vec<_> = self.sequences.iter().map(Vec::len).collect();
        for (batch, tokens) in self.sequences.iter_mut().enumerate() {
            for new in 0..request.query_length(batch) {
                let [k, v] = [&k, &v].map(|x| x.slice(s![batch, .., new, ..]).to_owned());
                tokens.push(Token {
                    index: tokens.last().map_or(0, |last| last.index.saturating_add(1)),
                    k,
                    v,
                });
            }
        }

        let rows = Rows::new(request, Precision::F64);
        let results = Results::collect(problem, |index| {
            let (picture, query) = (index / problem.queries, index % problem.queries);
            let (batch, head) = (picture / problem.heads, picture % problem.heads);
            let arrived = if request.is_padding(index) { 0 } else { before[batch] + query + 1 };
            let row =
                self.row(&rows, index, head / problem.group(), &self.sequences[batch][..arrived]);
            softmax::attend(&row, problem, Precision::F64)
        });
        for (batch, before) in before.into_iter().enumerate() {
            let len = self.sequences[batch].len();
            let dropped = if results.is_ok() { self.evicted(len) } else { before..len };
            self.sequences[batch].drain(dropped);
        }
        let mut results = results?;
        for (_, tokens) in results.0.iter_mut().filter(|(name, _)| *name == Stats::ARGMAX.name()) {
            let too_far = CacheConfig::ARGMAX_TOO_FAR.into();
            tokens.mapv_inplace(|token| if token > i32::MAX.into() { too_far } else { token });
        }
        Ok(Box::pin(ready(Ok(results.into_output(problem.dtype)))))
    }

    fn fork(&mut self, _: usize, _: usize) -> Result<()> {
        todo!()
    }
    fn truncate(&mut self, _: usize, _: u64) -> Result<()> {
        todo!()
    }
    fn save(&mut self, _: usize) -> Result<Pending<crate::SavedSequence>> {
        todo!()
    }
    fn resume(&mut self, _: usize, _: &crate::SavedSequence) -> Result<()> {
        todo!()
    }
    fn bytes(&self) -> u64 {
        todo!()
    }
}
