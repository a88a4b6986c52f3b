//! The tensors of one pass through the multi-head attention layer.

use super::check_sequence;
use super::variants::{OWN_TABLES, Variants};
use crate::device::check_same;
use crate::{Error, Result};
use attnscope::functions::{self, Int as Index, Real};
use burn::tensor::{Bool, Int, Tensor};
use std::sync::Arc;

/// The input of [`MultiHeadAttention::forward`](crate::MultiHeadAttention::forward). In its masks
/// **true is hidden**, as in Burn's.
#[derive(Clone, Debug)]
#[must_use]
pub struct MhaInput {
    pub(super) query: Tensor<3>,
    pub(super) key: Tensor<3>,
    pub(super) value: Tensor<3>,
    is_self_attn: bool,
    mask_pad: Option<Tensor<2, Bool>>,
    mask_attn: Option<Tensor<3, Bool>>,
    pub(super) registers: usize,
    pub(super) summarize: bool,
    pub(super) top_keys: Option<usize>,
    pub(super) variants: Variants,
}

impl MhaInput {
    /// Self-attention over `[B, N, d_model]`.
    pub fn self_attn(x: Tensor<3>) -> Self {
        Self { is_self_attn: true, ..Self::new(x.clone(), x.clone(), x) }
    }

    /// Queries `[B, Nq, d_model]`, and keys and values `[B, Nk, d_model]`.
    pub fn new(query: Tensor<3>, key: Tensor<3>, value: Tensor<3>) -> Self {
        Self {
            query,
            key,
            value,
            is_self_attn: false,
            mask_pad: None,
            mask_attn: None,
            registers: 0,
            summarize: false,
            top_keys: None,
            variants: Variants::default(),
        }
    }

    /// Hides the keys that are padding, `[B, Nk]`. With [`self_attn`](Self::self_attn) or in a
    /// causal layer, the queries at those places are padding too, and summaries leave them out.
    pub fn mask_pad(self, hidden: Tensor<2, Bool>) -> Self {
        Self { mask_pad: Some(hidden), ..self }
    }

    /// Hides keys from queries, `[B, Nq, Nk]`. The layer's `causal` and `window` settings are
    /// faster, and take no memory.
    pub fn mask_attn(self, hidden: Tensor<3, Bool>) -> Self {
        Self { mask_attn: Some(hidden), ..self }
    }

    /// For sequences with several documents packed into each: every token's document, `[B, N]`. A query
    /// sees only the keys of its own, and tiles of the others are skipped.
    pub fn documents(mut self, ids: Tensor<2, Int>) -> Self {
        self.variants.documents = Some(ids);
        self
    }

    /// A [score function](attnscope::Attention::score_mod). Any relative bias is added to its result.
    /// Its indices leave out sink tokens and registers, whose scores it does not change.
    pub fn score_mod(
        mut self,
        closure: impl for<'a> Fn(Real<'a>, Index<'a>, Index<'a>, Index<'a>, Index<'a>) -> Real<'a>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.variants.score_mod = Some(Arc::new(closure));
        self
    }

    /// A [mask function](attnscope::Attention::mask_mod), with the same indices. As in FlexAttention,
    /// and unlike in the mask tensors, **true is visible**.
    pub fn mask_mod(
        mut self,
        closure: impl for<'a> Fn(Index<'a>, Index<'a>, Index<'a>, Index<'a>) -> functions::Bool<'a>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.variants.mask_mod = Some(Arc::new(closure));
        self
    }

    /// What those functions read as `Table::floats(number)`, for a number of 0 or 1. It can be learned.
    pub fn table<const D: usize>(mut self, number: usize, table: Tensor<D>) -> Self {
        self.variants.tables.push((number, table.into_dispatch()));
        self
    }

    /// What they read as `Table::integers(number)`.
    pub fn int_table<const D: usize>(mut self, number: usize, table: Tensor<D, Int>) -> Self {
        self.variants.tables.push((number, table.into_dispatch()));
        self
    }

    /// Lists so many [`TopKeys`](crate::TopKeys) of each query, from 1 to 16.
    pub fn top_keys(self, count: usize) -> Self {
        Self { top_keys: Some(count), ..self }
    }

    /// Says that the queries, keys and values start with this many
    /// [`LearnedTokens`](crate::LearnedTokens). Every other query sees them, and the masks' `Nq`
    /// and `Nk` leave them out.
    ///
    /// So that nothing leaks through them, they do not see a key that `causal`, `mask_pad` or
    /// `mask_attn` hides from any query. With documents or a mask function they see only each other
    /// and the sink tokens.
    pub fn registers(self, count: usize) -> Self {
        Self { registers: count, ..self }
    }

    /// Whether to compute [`Summaries`](crate::Summaries) too. The default is not to.
    pub fn summarize(self, summarize: bool) -> Self {
        Self { summarize, ..self }
    }

    /// `weights` are any of the layer's, `[d_model, ..]`.
    pub(super) fn check(&self, weights: &Tensor<2>) -> Result<()> {
        let ([batch, queries, _], [_, keys, _]) = (self.query.dims(), self.key.dims());
        let d_model = weights.dims()[0];
        for (name, x) in [("query", &self.query), ("key", &self.key), ("value", &self.value)] {
            check_sequence(name, x, d_model, weights)?;
            if x.dims().contains(&0) {
                let found = format!("{:?}", x.dims());
                return Err(Error::argument(name, found, "at least one token"));
            }
            if name != "query" && x.dims() != [batch, keys, d_model] {
                let expected = format!("{:?}", [batch, keys, d_model]);
                return Err(Error::argument(name, format!("{:?}", x.dims()), expected));
            }
        }
        if self.registers >= queries.min(keys) {
            let expected =
                format!("fewer than the {queries} queries and {keys} keys that hold them");
            return Err(Error::argument("registers", self.registers, expected));
        }
        let (queries, keys) = (queries - self.registers, keys - self.registers);
        if let Some(mask) = &self.mask_pad {
            self.check_mask("mask_pad", mask, [batch, keys])?;
        }
        if let Some(mask) = &self.mask_attn {
            self.check_mask("mask_attn", mask, [batch, queries, keys])?;
        }
        if let Some(ids) = &self.variants.documents {
            let [sequences, tokens] = ids.dims();
            if [tokens; 2] != [queries, keys] || ![1, batch].contains(&sequences) {
                let expected =
                    format!("[{batch}, N] for N queries and N keys, not {queries} and {keys}");
                return Err(Error::argument("documents", format!("{:?}", ids.dims()), expected));
            }
        }
        if let Some((number, _)) = self.variants.tables.iter().find(|own| own.0 >= OWN_TABLES) {
            return Err(Error::argument("table", number, "0 or 1, since the layer has the others"));
        }
        Ok(())
    }

    fn check_mask<const D: usize>(
        &self,
        name: &'static str,
        mask: &Tensor<D, Bool>,
        wanted: [usize; D],
    ) -> Result<()> {
        check_same(name, &mask.device(), &self.query.device())?;
        let found = mask.dims();
        if found[1..] == wanted[1..] && [1, wanted[0]].contains(&found[0]) {
            return Ok(());
        }
        let note = if self.registers > 0 { ", which leaves out the registers" } else { "" };
        Err(Error::argument(name, format!("{found:?}"), format!("{wanted:?}{note}")))
    }

    /// A bias, `[B, 1, Nq, 1]`, that hides every key from the queries that `mask_pad` marks. It
    /// marks none of another sequence than the keys'.
    pub(super) fn bias_of_padded_queries(&self, causal: bool) -> Option<Tensor<4>> {
        let padding = self.mask_pad.clone().filter(|_| self.is_self_attn || causal)?;
        let ([batch, keys], queries) = (padding.dims(), self.query.dims()[1] - self.registers);
        let padding = padding.narrow(1, keys.checked_sub(queries)?, queries);
        let zeros =
            |count| Tensor::<2>::zeros([batch, count], (&self.query.device(), self.query.dtype()));
        let mut bias = zeros(queries).mask_fill(padding, f32::NEG_INFINITY);
        if self.registers > 0 {
            bias = Tensor::cat(vec![zeros(self.registers), bias], 1);
        }
        Some(bias.unsqueeze_dims(&[1, 3]))
    }

    /// Both masks as one, over keys that start with `sink_tokens` and then the registers.
    pub(super) fn hidden(&self, sink_tokens: usize) -> Option<Tensor<4, Bool>> {
        let padding = self.mask_pad.clone().map(|mask| mask.unsqueeze_dim::<3>(1));
        let pairs = self.mask_attn.clone().map(|mask| match self.registers {
            0 => mask,
            rows => Tensor::cat(vec![mask.clone().any_dim(1).repeat_dim(1, rows), mask], 1),
        });
        let mut hidden = match (padding, pairs) {
            (Some(padding), Some(pairs)) => {
                let [_, queries, keys] = pairs.dims();
                let shape = [self.query.dims()[0], queries, keys];
                padding.expand(shape).bool_or(pairs.expand(shape))
            }
            (padding, pairs) => padding.or(pairs)?,
        };
        let first = sink_tokens + self.registers;
        if first > 0 {
            let [batch, queries, _] = hidden.dims();
            let options = (&hidden.device(), hidden.dtype());
            hidden =
                Tensor::cat(vec![Tensor::full([batch, queries, first], false, options), hidden], 2);
        }
        Some(hidden.unsqueeze_dim(1))
    }
}
