//! One random step: its rows, its options and its tensors.

use super::list::{List, Token};
use super::policy::{GROUP, KV_HEADS, Policy, SEQUENCES, TOKENS_AT_ONCE};
use crate::support::Owned;
use crate::support::inputs::normal;
use attnscope::ndarray::{Array2, Array4, Axis, aview1, s};
use attnscope::{Attention, Inputs, Mask, Stats, Tensor};
use fastrand::Rng;

pub const HEADS: usize = KV_HEADS * GROUP;
pub const PREFIX: usize = 3;
pub const SLOPES: [f32; HEADS] = [0.5, 0.125, 0.03, 0.0];
pub const SINKS: [f32; HEADS] = [0.0, 1.0, -1.0, f32::NEG_INFINITY];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Appending,
    Forgetting,
    /// It does not append, and has positions of its own.
    Tree,
    QueriesAlone,
}

/// One sequence's part of a step.
pub struct Arrival {
    pub sequence: usize,
    /// Where its rows start in the step's tensors.
    pub batch: usize,
    pub first_row: usize,
    pub rows: usize,
    /// As the cache will hold them.
    pub tokens: Vec<Token>,
}

/// Tensors have four axes here, even in a packed step.
pub struct Step {
    pub kind: Kind,
    pub is_packed: bool,
    pub lookahead: usize,
    pub has_alibi: bool,
    pub arrivals: Vec<Arrival>,
    pub q: Array4<f32>,
    /// A step with these also has sinks, per-key statistics and summaries.
    pub mask_and_bias: Option<(Array4<bool>, Array4<f32>)>,
    k: Array4<f32>,
    v: Array4<f32>,
    depths: Array2<i32>,
    has_lengths: bool,
    stats: Stats,
}

impl Step {
    /// Only if it `may_pad` does a step of the whole batch have `query_lengths`.
    pub fn random(rng: &mut Rng, policy: &Policy, lists: &[List], may_pad: bool) -> Self {
        let kind = match rng.u8(..10) {
            0 => Kind::QueriesAlone,
            1 | 2 if policy.window.is_none() && rng.bool() => Kind::Tree,
            1 | 2 => Kind::Forgetting,
            _ => Kind::Appending,
        };
        let (is_packed, has_masks) = (rng.bool(), rng.u8(..3) == 0);
        let lookahead = if rng.u8(..6) == 0 { 2 } else { 0 };
        let may_go_in_parts =
            kind == Kind::Appending && !has_masks && lookahead == 0 && policy.heavy.is_none();
        let most = match rng.u8(..4) {
            0 => 1,
            1 if may_go_in_parts => 2 * TOKENS_AT_ONCE + 1,
            _ => TOKENS_AT_ONCE,
        };

        let mut sequences = Vec::from_iter(0..SEQUENCES);
        if is_packed {
            rng.shuffle(&mut sequences);
            sequences.truncate(rng.usize(1..=SEQUENCES));
        }
        let (mut arrivals, mut end) = (Vec::new(), 0);
        for sequence in sequences {
            let (batch, first_row) = if is_packed { (0, end) } else { (sequence, 0) };
            let rows = if is_packed || may_pad { rng.usize(..=most) } else { most };
            arrivals.push(Arrival { sequence, batch, first_row, rows, tokens: Vec::new() });
            end += rows;
        }
        let (batch, rows) = if is_packed {
            (1, end + rng.usize(..2).max(usize::from(end == 0)))
        } else {
            (SEQUENCES, most)
        };

        let mut random =
            |shape: &[usize]| normal(rng.u64(..), shape).into_dimensionality().unwrap();
        let q = random(&[batch, HEADS, rows, policy.features]);
        let columns = [1, 4, 30][end % 3];
        let mask_and_bias = has_masks.then(|| {
            let mut bias: Array4<f32> = random(&[1, HEADS, rows, columns + 1]);
            for (mut bias, sink) in bias.axis_iter_mut(Axis(1)).zip(SINKS) {
                // A row that had only biases of -10,000 and no sink would lose digits to them.
                let low = if sink.is_finite() { -1e4 } else { -1e9 };
                bias.mapv_inplace(|x| if x > 1.5 { low } else { x });
            }
            let mask: Array4<f32> = random(&[batch, 1, rows, columns]);
            (mask.mapv(|x| x > -1.0), bias)
        });
        let mut stats = Stats::all().per_row();
        // A tree has no distances.
        stats.set(Stats::MEAN_DISTANCE, policy.window.is_some());
        stats.set(Stats::KEY_MASS | Stats::VISIBLE_QUERIES | Stats::HEAD_SUMMARY, has_masks);
        // Rows of padding must never be stored.
        let k = Array4::from_elem((batch, KV_HEADS, rows, policy.features), f32::NAN);
        let mut step = Self {
            kind,
            is_packed,
            lookahead,
            has_alibi: policy.window.is_some(),
            arrivals,
            q,
            mask_and_bias,
            v: k.clone(),
            k,
            depths: Array2::zeros((batch, rows)),
            has_lengths: may_pad && !is_packed,
            stats,
        };
        if kind != Kind::QueriesAlone {
            step.add_tokens(rng, policy, lists);
        }
        step
    }

    fn add_tokens(&mut self, rng: &mut Rng, policy: &Policy, lists: &[List]) {
        for arrival in &mut self.arrivals {
            for own in 0..arrival.rows {
                let (batch, row) = (arrival.batch, arrival.first_row + own);
                let depth = if self.kind == Kind::Tree { rng.usize(..=own) } else { own };
                self.depths[[batch, row]] = depth as i32;
                let position = lists[arrival.sequence].tokens() + depth;
                let mut token = Token { position, k: Vec::new(), v: Vec::new() };
                for head in 0..KV_HEADS {
                    let ([k, held_k], [v, held_v]) = (policy.key(rng, position), policy.value(rng));
                    for (tensor, features) in [(&mut self.k, k), (&mut self.v, v)] {
                        let features = aview1(&features).mapv(|x| x as f32);
                        tensor.slice_mut(s![batch, head, row, ..]).assign(&features);
                    }
                    token.k.push(held_k);
                    token.v.push(held_v);
                }
                arrival.tokens.push(token);
            }
        }
    }

    pub fn attention(&self) -> Attention {
        let mask = Mask::none().lookahead(self.lookahead);
        let attn = Attention::new().mask(mask).prefix(PREFIX).stats(self.stats);
        if self.kind == Kind::Appending { attn } else { attn.without_appending() }
    }

    /// Each sequence with its number of rows.
    pub fn sequences(&self) -> Vec<(usize, usize)> {
        self.arrivals.iter().map(|arrival| (arrival.sequence, arrival.rows)).collect()
    }

    pub fn inputs(&self) -> Owned {
        let in_rank = |tensor: &Array4<f32>| match self.is_packed {
            true => Tensor::from(tensor.index_axis(Axis(0), 0).to_owned()),
            false => tensor.clone().into(),
        };
        let mut inputs = match self.kind {
            Kind::QueriesAlone => Inputs::from_q(in_rank(&self.q)),
            _ => Inputs::new(in_rank(&self.q), in_rank(&self.k), in_rank(&self.v)),
        };
        if let Some((mask, bias)) = self.mask_and_bias.clone() {
            inputs = inputs.mask(mask).bias(bias).sink(SINKS.to_vec());
        }
        let lengths = Vec::from_iter(self.arrivals.iter().map(|arrival| arrival.rows as i32));
        inputs.query_lengths = self.has_lengths.then(|| lengths.into());
        inputs.alibi = self.has_alibi.then(|| SLOPES.to_vec().into());
        inputs.positions = (self.kind == Kind::Tree).then(|| self.depths.clone().into());
        inputs
    }
}

impl std::fmt::Debug for Step {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { kind, is_packed, lookahead, q, .. } = self;
        let (form, rows) = (if *is_packed { "packed" } else { "batch" }, q.len_of(Axis(2)));
        let columns = self.mask_and_bias.as_ref().map(|(mask, _)| mask.len_of(Axis(3)));
        write!(f, "{kind:?} {form} {:?} of {rows} rows, ", self.sequences())?;
        write!(f, "lookahead {lookahead}, mask of {columns:?} columns")
    }
}
