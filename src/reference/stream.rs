//! The cache, the plain way: a list of tokens for each sequence, with no pages. Keys are kept
//! unrotated, and each query rotates all that it sees.

use super::logits::LogitOptions;
use super::rows::{Row, Rows};
use super::storage::rank_4;
use super::token::{Token, Tokens};
use super::visibility::Visibility;
use super::{Precision, Results, softmax, summary};
use crate::backend::{Pending, Streaming, at_once};
use crate::error::{Result, try_filled};
use crate::paging::{Extent, SavedSequence};
use crate::spec::{
    Arrival, CacheConfig, Inputs, Mask, Output, Problem, Request, Stats, Step, Tensor,
};
use ndarray::{Array3, ArrayD, aview1, s};
use std::cmp::Ordering;

#[derive(Clone, Default)]
struct Sequence {
    /// How many tokens its stream has had.
    tokens: u64,
    /// Each has a token for every KV head. The fixed slots come first, and the rest are in order.
    slots: Vec<Vec<Token>>,
}

pub struct PlainCache {
    config: CacheConfig,
    tokens: Tokens,
    sequences: Vec<Sequence>,
}

/// What one sequence's rows of a step may see.
struct Scene<'a> {
    arrival: &'a Arrival,
    /// The stream's length before the step.
    before: u64,
    /// The slots behind the columns of its per-key statistics, the chunk's own among them.
    columns: Vec<&'a [Token]>,
}

impl PlainCache {
    pub fn new(config: &CacheConfig) -> Result<Self> {
        let sequences = try_filled("batch", config.batch, Sequence::default())?;
        Ok(Self { config: config.clone(), tokens: Tokens::new(config)?, sequences })
    }

    /// The slots that each arrival brings.
    fn arriving(&self, inputs: &Inputs<Tensor<'_>>, step: &Step) -> Vec<Vec<Vec<Token>>> {
        let (Some(k), Some(v)) = (&inputs.k, &inputs.v) else {
            return vec![Vec::new(); step.arrivals.len()];
        };
        let [k, v] = [k, v].map(|tensor| rank_4(tensor.to_f32()));
        let of_arrival = |Arrival { sequence, batch, rows }: &Arrival| {
            let before = self.sequences[*sequence].tokens;
            let slot = |row: usize| {
                let place = before + (row - rows.start) as u64;
                let position = depth(inputs, *batch, row).map_or(place, |depth| before + depth);
                let token = |head| {
                    let [k, v] = [&k, &v].map(|x| x.slice(s![*batch, head, row, ..]).to_vec());
                    self.tokens.arriving(place, position, k, v)
                };
                (0..self.config.kv_heads).map(token).collect()
            };
            rows.clone().map(slot).collect()
        };
        step.arrivals.iter().map(of_arrival).collect()
    }

    fn scene<'a>(&'a self, arrival: &'a Arrival, new: &'a [Vec<Token>]) -> Scene<'a> {
        let Sequence { tokens: before, slots } = &self.sequences[arrival.sequence];
        let (fixed, recent) = slots.split_at(self.config.fixed_slots().min(slots.len()));
        let margin = self.config.window.map_or(0, |window| recent.len().saturating_sub(window - 1));
        let columns = fixed.iter().chain(&recent[margin..]).chain(new).map(Vec::as_slice).collect();
        Scene { arrival, before: *before, columns }
    }

    /// Its keys' indices are the scene's columns.
    fn row<'t>(&self, step: &Step, rows: &Rows<'_>, index: usize, scene: &Scene<'t>) -> Row<'t> {
        let (Self { config, tokens, .. }, problem) = (self, &step.chunk.problem);
        let (query, head) = (index % problem.queries, index / problem.queries % problem.heads);
        let arrived = if step.chunk.has_tokens { query - scene.arrival.rows.start } else { 0 };
        let place = scene.before + arrived as u64;

        let all = scene.columns.iter().map(|slot| &slot[head / problem.group()]).enumerate();
        let lookahead = problem.options.mask.lookahead.unwrap_or(0) as u64;
        let is_kept = |token: &Token| token.place < config.kept() as u64;
        let window = config.window.filter(|_| config.keep_heavy.is_none());
        let mut seen: Vec<_> = all
            .filter(|(_, token)| token.place <= place.saturating_add(lookahead))
            .filter(|(_, token)| {
                is_kept(token) || window.is_none_or(|window| token.place + window as u64 > place)
            })
            .collect();
        seen.sort_by_key(|(_, token)| token.place);

        // The tokens that a window has passed take no slots, so the kept ones stay near.
        let own = scene.columns.last().filter(|_| step.chunk.has_tokens).map(|_| {
            let first_new = scene.columns.len() - scene.arrival.rows.len();
            scene.columns[first_new + arrived][0].position
        });
        let position = own.unwrap_or(place);
        let passed = config.most_seen(0).map_or(0, |slot| position.saturating_sub(slot as u64));
        let slot_of = |token: &Token| match is_kept(token) && config.keep_heavy.is_none() {
            true => token.position as i64,
            false => token.position as i64 - passed as i64,
        };
        let own_slot = (position - passed) as i64;
        let q = tokens.rotated(rows.first_input(index), own_slot);

        let indices = [scene.arrival.sequence as i32, head as i32, place as i32];
        let places = || seen.iter().map(|(_, token)| token.place);
        let (allowed, counted) =
            (rows.rules.allowed(indices, places()), rows.rules.counted(indices, places()));
        let visibility = Visibility { allowed, counted, ..masks(step, rows, index, scene, &seen) };
        let options = LogitOptions { indices, ..rows.logit_options(index) };
        let factor = config.rope.as_ref().map_or(1.0, |rope| rope.score_factor);
        let key = |at: usize| {
            let (column, token): (usize, &'t Token) = seen[at];
            let k = tokens.rotated(token.k.clone(), slot_of(token));
            let score = factor * q.iter().zip(k).map(|(q, k)| q * k).sum::<f64>();
            let (distance, value) = (own_slot.abs_diff(slot_of(token)), aview1(&token.v));
            let bias = visibility.bias(at);
            options.key((column, token.place), score, bias, distance as f64, Some(value))
        };
        options.row(place as i64, visibility.visible_among(0..seen.len()).map(key))
    }

    /// The step's results, always with `key_mass` where heavy keys need it.
    fn attend(&self, request: &Request<'_>, step: &Step, scenes: &[Scene<'_>]) -> Result<Results> {
        let (mut problem, config) = (request.problem.clone(), &self.config);
        if config.keep_heavy.is_some() {
            problem.options.stats |= Stats::KEY_MASS;
        }
        let longest = scenes.iter().map(|scene| scene.columns.len()).max().unwrap_or(0);
        let columns = config.most_seen(step.most_tokens()).unwrap_or(longest);
        let Problem { heads, queries, .. } = problem;

        let rows = Rows::of_chunk(request);
        let mut results =
            Results::with_keys(&problem, step.per_key_shape(heads, columns), |index| {
                let (batch, query) = (index / (heads * queries), index % queries);
                let has_row = |scene: &Scene<'_>| {
                    scene.arrival.batch == batch && scene.arrival.rows.contains(&query)
                };
                let (row, arrival) = match scenes.iter().position(has_row) {
                    Some(arrival) => (self.row(step, &rows, index, &scenes[arrival]), arrival),
                    None => (rows.logit_options(index).row(0, std::iter::empty()), 0),
                };
                let first_key = (arrival * heads + index / queries % heads) * columns;
                softmax::attend(&row, &problem, Precision::F64).with_keys_from(first_key)
            })?;
        summary::summarise(request, &rows, &mut results);

        if !request.problem.stats().per_key().is_empty() {
            let shape = (scenes.len(), config.kv_heads, columns);
            let places = Array3::from_shape_fn(shape, |(arrival, head, column)| {
                scenes[arrival].columns.get(column).map_or(-1.0, |slot| slot[head].place as f64)
            });
            let shape = step.per_key_shape(config.kv_heads, columns);
            let later = (problem.stats() & (Stats::HEAD_SUMMARY | Stats::TOP)).names().count();
            let places = places.into_shape_with_order(shape).expect("less only axes of 1");
            results.0.insert(results.0.len() - later, ("key_tokens", places));
        }
        for (_, places) in results
            .0
            .iter_mut()
            .filter(|(name, _)| matches!(*name, "argmax" | "key_tokens" | "top_keys"))
        {
            let too_far = CacheConfig::ARGMAX_TOO_FAR.into();
            places.mapv_inplace(|place| if place > i32::MAX.into() { too_far } else { place });
        }
        Ok(results)
    }

    /// Adds to the weight that each of a step's tokens has drawn. Every slot has a column.
    fn add_weights(&mut self, step: &Step, mass: &ArrayD<f64>) {
        let Problem { heads, .. } = step.chunk.problem;
        for (index, of_head) in mass.rows().into_iter().enumerate() {
            let slots = &mut self.sequences[step.arrivals[index / heads].sequence].slots;
            for (slot, weight) in slots.iter_mut().zip(of_head) {
                slot[index % heads / step.chunk.problem.group()].weight += weight;
            }
        }
    }

    /// Drops the tokens that have left the window and its margin, unless they are heavy.
    fn evict(&mut self, sequence: usize) {
        let (config, slots) = (&self.config, &mut self.sequences[sequence].slots);
        let Some(window) = config.window else { return };
        let leaving = config.fixed_slots()..slots.len().saturating_sub(window - 1 + config.margin);
        if leaving.is_empty() {
            return;
        }
        let older = &mut slots[config.kept()..leaving.end];
        for head in 0..config.kv_heads {
            keep_heaviest(older, head, config.keep_heavy.unwrap_or(0));
        }
        slots.drain(leaving);
    }
}

/// Brings a head's `count` heaviest tokens into the first slots. Those already there do not move.
fn keep_heaviest(slots: &mut [Vec<Token>], head: usize, count: usize) {
    let mut ranked = Vec::from_iter(0..slots.len());
    ranked.sort_by(|&a, &b| by_weight(&slots[b][head], &slots[a][head]));
    let stays = |slot: &usize| ranked[..count].contains(slot);
    let losers = (0..count).filter(|slot| !stays(slot));
    for (loser, winner) in losers.zip((count..slots.len()).filter(stays)) {
        slots[loser][head] = slots[winner][head].clone();
    }
}

/// NaN is the largest weight, and of two equals the later token is the larger.
fn by_weight(a: &Token, b: &Token) -> Ordering {
    let rank = |token: &Token| if token.weight.is_nan() { f64::INFINITY } else { token.weight };
    rank(a).total_cmp(&rank(b)).then(a.place.cmp(&b.place))
}

/// A row's entry in `positions`.
fn depth(inputs: &Inputs<Tensor<'_>>, batch: usize, row: usize) -> Option<u64> {
    let positions = inputs.positions.as_ref()?.as_array::<i32>().expect("checked");
    let own_axes = [batch, row].into_iter().skip(2 - positions.ndim()).zip(positions.shape());
    Some(positions[&Vec::from_iter(own_axes.map(|(at, len)| at % len))[..]] as u64)
}

/// What `mask` and `bias` make of the tokens that a row otherwise sees.
fn masks(
    step: &Step,
    rows: &Rows<'_>,
    index: usize,
    scene: &Scene<'_>,
    seen: &[(usize, &Token)],
) -> Visibility {
    let chunk_rows = match (step.chunk.has_tokens, step.is_packed) {
        (false, _) => 0,
        (true, false) => step.chunk.problem.queries,
        (true, true) => scene.arrival.rows.len(),
    };
    let of_seen = |columns: Vec<f32>, before_them: f32| {
        let of_token = |(_, token): &(usize, &Token)| {
            let from_end = scene.before + chunk_rows as u64 - token.place;
            (columns.len() as u64)
                .checked_sub(from_end)
                .map_or(before_them, |at| columns[at as usize])
        };
        seen.iter().map(of_token).collect()
    };
    Visibility {
        allowed: None,
        counted: None,
        rule: Mask::none(),
        is_real: true,
        position: 0,
        keys: seen.len(),
        key_length: seen.len(),
        mask: rows.mask(index).map(|mask| of_seen(mask, 1.0)),
        bias: rows.bias(index).map(|(bias, dtype)| (of_seen(bias, 0.0), dtype)),
        scores: None,
    }
}

impl Streaming for PlainCache {
    fn push(&mut self, request: &Request<'_>, step: &Step) -> Result<Pending<Output>> {
        let new = self.arriving(&request.inputs, step);
        let scenes = step.arrivals.iter().zip(&new).map(|(arrival, new)| self.scene(arrival, new));
        let mut results = self.attend(request, step, &scenes.collect::<Vec<_>>())?;
        if step.chunk.appends {
            for (arrival, new) in step.arrivals.iter().zip(new) {
                let sequence = &mut self.sequences[arrival.sequence];
                sequence.tokens += new.len() as u64;
                sequence.slots.extend(new);
            }
            if self.config.keep_heavy.is_some() {
                self.add_weights(step, results.get("key_mass").expect("always with heavy keys"));
            }
            step.arrivals.iter().for_each(|arrival| self.evict(arrival.sequence));
        }
        let wants_mass = request.problem.stats().contains(Stats::KEY_MASS);
        results.0.retain(|(name, _)| *name != "key_mass" || wants_mass);
        at_once(results.into_output(&request.problem))
    }

    fn fork(&mut self, from: usize, to: usize) -> Result<()> {
        self.sequences[to] = self.sequences[from].clone();
        Ok(())
    }

    fn truncate(&mut self, sequence: usize, tokens: u64) -> Result<()> {
        let sequence = &mut self.sequences[sequence];
        sequence.slots.retain(|slot| slot[0].place < tokens);
        sequence.tokens = tokens;
        Ok(())
    }

    fn save(&mut self, sequence: usize) -> Result<Pending<SavedSequence>> {
        let Sequence { tokens, slots } = &self.sequences[sequence];
        let extent = Extent { tokens: *tokens, evicted: tokens - slots.len() as u64 };
        at_once(SavedSequence {
            config: self.config.clone(),
            extent,
            rows: self.tokens.rows(slots),
        })
    }

    fn resume(&mut self, sequence: usize, saved: &SavedSequence) -> Result<()> {
        let SavedSequence { extent, rows, .. } = saved;
        let slot = |slot: usize| {
            let evicted = if slot < self.config.fixed_slots() { 0 } else { extent.evicted };
            let token = |head| {
                let rows = rows.each_ref().map(|rows| rows.slice(s![head, slot, ..]).to_vec());
                self.tokens.resumed(slot as u64 + evicted, rows)
            };
            (0..self.config.kv_heads).map(token).collect()
        };
        let slots = (0..extent.held()).map(slot).collect();
        self.sequences[sequence] = Sequence { tokens: extent.tokens, slots };
        Ok(())
    }

    fn bytes(&self) -> u64 {
        let tokens = self.sequences.iter().flat_map(|sequence| &sequence.slots).flatten();
        tokens.map(Token::bytes).sum()
    }
}
