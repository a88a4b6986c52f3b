//! A sequence as the plain list of all its tokens, and its attention in f64.

use super::policy::{GROUP, KV_HEADS, Policy};
use super::step::{Arrival, HEADS, Kind, SINKS, SLOPES, Step};
use attnscope::ndarray::{Array4, Axis, s};

#[derive(Clone)]
pub struct Token {
    /// For rotary embedding.
    pub position: usize,
    /// Of each KV head.
    pub k: Vec<Vec<f64>>,
    pub v: Vec<Vec<f64>>,
}

#[derive(Clone, Default)]
pub struct List {
    all: Vec<Token>,
    /// The most tokens that it has had since it was last cut back to its kept ones.
    longest: usize,
    /// With heavy keys, the tokens that each KV head holds, by slot, with the weight that each drew.
    held: [Vec<(usize, f64)>; KV_HEADS],
}

/// One query's attention. A padded row's is the default.
#[derive(Default)]
pub struct Row {
    pub place: usize,
    /// Each visible token's place and weight, in the order of the stream.
    pub weights: Vec<(usize, f64)>,
    pub argmax: Option<usize>,
    pub sink_mass: f64,
    pub out: Vec<f64>,
}

impl List {
    pub fn tokens(&self) -> usize {
        self.all.len()
    }

    pub fn can_truncate(&self, policy: &Policy, tokens: usize) -> bool {
        let has_all = |window| self.longest < policy.kept + window + policy.margin;
        let is_in_margin = tokens + policy.margin >= self.longest;
        match policy.heavy {
            Some(_) => tokens == 0 || tokens == self.tokens(),
            None => {
                tokens <= self.tokens()
                    && (tokens <= policy.kept || is_in_margin || policy.window.is_none_or(has_all))
            }
        }
    }

    pub fn truncate(&mut self, policy: &Policy, tokens: usize) {
        self.all.truncate(tokens);
        self.held.iter_mut().for_each(|held| held.retain(|&(place, _)| place < tokens));
        if policy.window.is_none_or(|window| self.longest < policy.kept + window + policy.margin)
            || tokens <= policy.kept
        {
            self.longest = tokens;
        }
    }

    /// The tokens that the first query of a chunk may see, and then so many new ones.
    pub fn columns(&self, policy: &Policy, kv_head: usize, new: usize) -> Vec<usize> {
        let before = self.tokens();
        let held: Vec<_> = match policy.heavy {
            Some(_) => self.held[kv_head].iter().map(|&(place, _)| place).collect(),
            None => (0..before).filter(|&place| is_in_window(policy, place, before)).collect(),
        };
        held.into_iter().chain(before..before + new).collect()
    }

    pub fn attend(
        &self,
        policy: &Policy,
        step: &Step,
        arrival: &Arrival,
        head: usize,
        own: usize,
    ) -> Row {
        let (before, row, kv_head) = (self.tokens(), arrival.first_row + own, head / GROUP);
        let token =
            |place: usize| self.all.get(place).unwrap_or_else(|| &arrival.tokens[place - before]);
        let (place, position) = match arrival.tokens.get(own) {
            Some(token) => (before + own, token.position),
            None => (before, before),
        };
        let mut seen = self.columns(policy, kv_head, arrival.tokens.len());
        seen.retain(|&other| other <= place + step.lookahead);
        seen.retain(|&other| policy.heavy.is_some() || is_in_window(policy, other, place));
        seen.sort_unstable();

        // Under a plain window a token stands at its slot, which counts only the tokens in sight.
        let slot = |other: usize, position: usize| match (policy.window, policy.heavy) {
            (Some(_), None) => seen.iter().filter(|&&earlier| earlier < other).count() as f64,
            _ => position as f64,
        };
        let q: Vec<_> =
            step.q.slice(s![arrival.batch, head, row, ..]).iter().map(|&x| x.into()).collect();
        let own_slot = slot(place, position);
        let q = policy.rotated(&q, own_slot);

        let end = match (step.kind, step.is_packed) {
            (Kind::QueriesAlone, _) => before,
            (_, true) => before + arrival.rows,
            (_, false) => before + step.q.len_of(Axis(2)),
        };
        let mut logits = Vec::new();
        for &other in &seen {
            let (mask, bias) = step.mask_and_bias.as_ref().map_or((None, None), |(mask, bias)| {
                (
                    entry(mask, [arrival.batch, 0, row], end - other),
                    entry(bias, [0, head, row], end - other),
                )
            });
            let at = slot(other, token(other).position);
            let k = policy.rotated(&token(other).k[kv_head], at);
            let score = q.iter().zip(k).map(|(q, k)| q * k).sum::<f64>() / (q.len() as f64).sqrt();
            let slope = if step.has_alibi { f64::from(SLOPES[head]) } else { 0.0 };
            if mask != Some(false) && bias.is_none_or(|bias| bias > -1e8) {
                logits.push((
                    other,
                    f64::from(bias.unwrap_or(0.0)),
                    score - slope * (own_slot - at).abs(),
                ));
            }
        }
        let largest_bias = logits.iter().map(|logit| logit.1).fold(f64::MIN, f64::max);
        logits.retain(|(_, bias, _)| largest_bias - bias < 9000.0);

        let sink =
            if step.mask_and_bias.is_some() { SINKS[head].into() } else { f64::NEG_INFINITY };
        let shift =
            logits.iter().map(|(_, bias, rest)| bias + rest).fold(sink.max(f64::MIN), f64::max);
        let mut weights = Vec::from_iter(
            logits.iter().map(|(other, bias, rest)| (*other, (bias + rest - shift).exp())),
        );
        let total = weights.iter().map(|(_, weight)| weight).sum::<f64>() + (sink - shift).exp();
        weights.iter_mut().for_each(|(_, weight)| *weight /= total);
        let mean = |feature: usize| {
            weights.iter().map(|&(other, p)| p * token(other).v[kv_head][feature]).sum()
        };
        let out = (0..policy.features).map(mean).collect();
        let sink_mass = if total > 0.0 { (sink - shift).exp() / total } else { 0.0 };
        let largest = logits.iter().max_by(|a, b| (a.1 + a.2).total_cmp(&(b.1 + b.2)));
        Row { place, weights, argmax: largest.map(|logit| logit.0), sink_mass, out }
    }

    pub fn append(&mut self, policy: &Policy, step: &Step, arrival: &Arrival) {
        if let (Some(heavy), Some(window)) = (policy.heavy, policy.window) {
            let mut all_held = self.held.clone();
            let new = (self.tokens()..).take(arrival.rows).map(|place| (place, 0.0));
            all_held.iter_mut().for_each(|held| held.extend(new.clone()));
            for (head, own) in
                (0..HEADS).flat_map(|head| (0..arrival.rows).map(move |own| (head, own)))
            {
                for (place, weight) in self.attend(policy, step, arrival, head, own).weights {
                    all_held[head / GROUP].iter_mut().find(|held| held.0 == place).unwrap().1 +=
                        weight;
                }
            }
            self.held = all_held.map(|held| heaviest(held, policy.kept, heavy, window - 1));
        }
        self.all.extend(arrival.tokens.iter().cloned());
        self.longest = self.longest.max(self.tokens());
    }
}

fn is_in_window(policy: &Policy, place: usize, query: usize) -> bool {
    place < policy.kept || policy.window.is_none_or(|window| place + window > query)
}

/// That of a row so many columns from the end, if there are as many.
fn entry<T: Copy>(
    tensor: &Array4<T>,
    [batch, head, row]: [usize; 3],
    from_end: usize,
) -> Option<T> {
    Some(tensor[[batch, head, row, tensor.len_of(Axis(3)).checked_sub(from_end)?]])
}

/// Each newcomer to the heavy tokens takes the first slot that one of them has lost.
fn heaviest(
    mut held: Vec<(usize, f64)>,
    kept: usize,
    heavy: usize,
    recent: usize,
) -> Vec<(usize, f64)> {
    if held.len() <= kept + heavy + recent {
        return held;
    }
    let older = held[kept..held.len() - recent].to_vec();
    let stays = |own: &(usize, f64)| {
        older.iter().filter(|other| (other.1, other.0) > (own.1, own.0)).count() < heavy
    };
    let leaving: Vec<_> = held.drain(kept + heavy..held.len() - recent).collect();
    let mut newcomers = leaving.into_iter().filter(stays);
    for slot in held[kept..kept + heavy].iter_mut().filter(|own| !stays(own)) {
        *slot = newcomers.next().unwrap();
    }
    held
}
