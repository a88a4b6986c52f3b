//! The options of a call.

use super::{Dropout, Gradients, Mask, Stats};
use crate::error::{Error, Result};
use crate::functions::{self, Bool, Function, Int, MaskTiles, Real, ScoreFunction};
use std::sync::Arc;

/// The largest length or query offset: positions must fit a shader's `i32`.
pub(crate) const MAX_POSITION: u64 = (1 << 30) - 1;
const MOST_TOP_KEYS: usize = 16;

/// What to compute: plain data that any backend can run. Tensors go in [`Inputs`](crate::Inputs).
///
/// ```text
/// dot(i,j) = scale * q_i . k_j
/// z(i,j)   = (softcap * tanh(dot / softcap) + bias - alibi * |pos(i) - j|) / temperature
/// p(i,j)   = exp(z(i,j)) / (exp(sink) + sum of exp(z) over visible keys)
/// out(i)   = sum of p(i,j) * v_j
/// ```
///
/// Values are checked when a call runs, so building never fails.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Attention {
    pub(crate) mask: Mask,
    pub(crate) scale: Option<f32>,
    pub(crate) softcap: Option<f32>,
    pub(crate) temperature: Option<f32>,
    pub(crate) softmax_1: bool,
    pub(crate) stats: Stats,
    pub(crate) prefix: usize,
    pub(crate) saves: bool,
    pub(crate) most_keys: Option<usize>,
    pub(crate) appends: bool,
    pub(crate) score_function: Option<Arc<ScoreFunction>>,
    pub(crate) mask_function: Option<Arc<Function>>,
    pub(crate) mask_tiles: Option<MaskTiles>,
    pub(crate) dropout: Option<Dropout>,
    pub(crate) gradients: Gradients,
    pub(crate) top: usize,
}

impl Default for Attention {
    fn default() -> Self {
        Self::new()
    }
}

impl Attention {
    /// Plain scaled dot-product attention, with no mask and no statistics.
    pub fn new() -> Self {
        Self {
            mask: Mask::none(),
            scale: None,
            softcap: None,
            temperature: None,
            softmax_1: false,
            stats: Stats::empty(),
            prefix: 1,
            saves: false,
            most_keys: None,
            appends: true,
            score_function: None,
            mask_function: None,
            mask_tiles: None,
            dropout: None,
            gradients: Gradients::empty(),
            top: 4,
        }
    }

    /// Hides keys by position.
    pub fn mask(self, mask: Mask) -> Self {
        Self { mask, ..self }
    }

    /// Multiplies each dot product or given score. The default is `1 / sqrt(D)` for `q` and `k`,
    /// and 1 for scores.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Squeezes scores into `-cap..cap` with `tanh`, before the bias is added.
    pub fn softcap(self, cap: f32) -> Self {
        Self { softcap: Some(cap), ..self }
    }

    /// Divides every logit but the sink. For one per head or row see
    /// [`Inputs::temperature`](crate::Inputs::temperature()).
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// Adds 1 to the softmax's denominator, so that a row can look nowhere: a sink of 0.
    pub fn softmax_1(self) -> Self {
        Self { softmax_1: true, ..self }
    }

    /// Chooses the statistics to compute.
    pub fn stats(self, stats: Stats) -> Self {
        Self { stats, ..self }
    }

    /// Sets how many first keys [`Stats::PREFIX_MASS`] sums over. The default is 1.
    pub fn prefix(self, keys: usize) -> Self {
        Self { prefix: keys, ..self }
    }

    /// Sets how many keys [`Stats::TOP_KEYS`] lists for each query, from 1 to 16. The default is 4.
    pub fn top(self, keys: usize) -> Self {
        Self { top: keys, ..self }
    }

    /// Replaces each scaled dot product by `closure(score, b, h, i, j)`, ahead of the softcap, the
    /// bias, ALiBi and the temperature. A result of -inf hides the key.
    ///
    /// `b` is the sequence and `h` the query head. `i` and `j` are the indices of the query and the
    /// key in their sequence. The closure is called once, on [symbols](crate::functions).
    pub fn score_mod(
        self,
        closure: impl for<'a> FnOnce(Real<'a>, Int<'a>, Int<'a>, Int<'a>, Int<'a>) -> Real<'a>,
    ) -> Self {
        Self { score_function: Some(functions::trace_score(closure).into()), ..self }
    }

    /// Hides each key for which `closure(b, h, i, j)` is false, beside those that other rules hide.
    /// The arguments are those of [`score_mod`](Self::score_mod). Tiles that it hides cost nothing.
    pub fn mask_mod(
        self,
        closure: impl for<'a> FnOnce(Int<'a>, Int<'a>, Int<'a>, Int<'a>) -> Bool<'a>,
    ) -> Self {
        let mask_function = Some(functions::trace_mask(closure).into());
        Self { mask_function, mask_tiles: None, ..self }
    }

    /// Reuses what [`find_mask_tiles`](Self::find_mask_tiles) found for the mask function, so that no
    /// call has to find it again. A [`Plan`](crate::Plan) cannot see the values of the tables that
    /// the function reads, so there they must be the ones that the tiles were found for.
    pub fn mask_tiles(self, tiles: MaskTiles) -> Self {
        Self { mask_tiles: Some(tiles), ..self }
    }

    /// Drops each weight with this probability on its way to `out`, and scales up the rest.
    /// Statistics and `weights` describe the weights before that.
    ///
    /// The seed and a pair's indices alone decide its fate, on every backend and in the backward
    /// pass. So use a new seed for each layer and step. [`Inputs::seed`](crate::Inputs::seed()) gives
    /// one to a plan that is already bound.
    pub fn dropout(self, probability: f32, seed: u64) -> Self {
        Self { dropout: (probability != 0.0).then_some(Dropout { probability, seed }), ..self }
    }

    /// Asks a backward pass for the gradients of `bias`, `alibi` or tables too. Each takes one more
    /// pass over the pairs.
    pub fn gradients(self, gradients: Gradients) -> Self {
        Self { gradients, ..self }
    }

    /// Makes a [`Plan`](crate::Plan) write [`Outputs::saved`](crate::Outputs::saved) too, so that
    /// the backward pass can run later. It has no effect on any other call.
    pub fn save_for_backward(self) -> Self {
        Self { saves: true, ..self }
    }

    /// Promises that no packed sequence has more keys than this, as FlashAttention's
    /// `max_seqlen_k` does. A [`Plan`](crate::Plan) cannot see the starts, so without it the plan
    /// allows for one sequence that has all the keys, which is slower. A longer sequence is an error
    /// on the host, and gives NaN on a device.
    pub fn most_keys(self, keys: usize) -> Self {
        Self { most_keys: Some(keys), ..self }
    }

    /// Makes a cache attend to a chunk's tokens and then forget them, as for a tree of guesses. It
    /// has no effect on any other call.
    pub fn without_appending(self) -> Self {
        Self { appends: false, ..self }
    }

    /// That of every head, without a `sink` tensor.
    pub(crate) fn sink(&self) -> f32 {
        if self.softmax_1 { 0.0 } else { f32::NEG_INFINITY }
    }

    /// For a call that is not a plan.
    pub(crate) fn unsaved(&self) -> Self {
        Self { saves: false, ..self.clone() }
    }

    pub(super) fn check(&self) -> Result<()> {
        if let Some(scale) = self.scale.filter(|scale| !scale.is_finite()) {
            return Err(Error::argument("scale", scale, "a finite number"));
        }
        for (name, value) in [("softcap", self.softcap), ("temperature", self.temperature)] {
            if let Some(value) = value.filter(|&value| !is_positive(value)) {
                return Err(Error::argument(name, value, POSITIVE));
            }
        }
        if self.mask.window == Some(0) {
            return Err(Error::argument("window", 0, "at least 1, the query's own key"));
        }
        if !(1..=MOST_TOP_KEYS).contains(&self.top) {
            return Err(Error::argument("top", self.top, format!("1 to {MOST_TOP_KEYS}")));
        }
        self.dropout.iter().try_for_each(Dropout::check)?;
        self.check_functions()?;
        let offset = self.mask.query_offset.unwrap_or(0).unsigned_abs();
        Error::check_limit("`query_offset`", offset, "max_position", MAX_POSITION)
    }
}

pub(super) const POSITIVE: &str = "a finite number above 0 (at least 1.2e-38)";

/// GPUs may read a subnormal as 0, so those do not count.
pub(super) fn is_positive(value: f32) -> bool {
    value.is_normal() && value > 0.0
}
