//! What `shaders/common/backward_passes.wgsl` takes.

use super::{Logits, PairSums, PairTarget, QueriesAndKeys, ValueSize};
use crate::gpu::dispatch::{Input, Operand, Output, Pass, interface};

/// A row gradient's four words, and four more for the matrix kernels. The row's `d_out` follows.
pub const ROW_GRADIENT_WORDS: usize = 8;

/// The dQ pass or the dK/dV pass.
#[derive(Clone, Copy, Debug)]
pub struct GradientPass {
    pub is_dkv: bool,
    pub head_dim: usize,
    /// 0 without `d_out`.
    pub value_dim: usize,
    pub has_temperature: bool,
    /// Whether it is a dQ pass that only adds to a [`PairTarget`].
    pub has_pair_sums: bool,
}

impl GradientPass {
    /// The words of a row's or a key's sums, in each split.
    pub fn words(self) -> usize {
        let rest = if self.is_dkv { self.value_dim } else { self.has_temperature.into() };
        self.head_dim.next_multiple_of(4) + rest.next_multiple_of(4)
    }
}

/// The buffers of such a pass, indexed as the whole call is.
#[derive(Clone, Copy, Debug)]
pub struct GradientBuffers {
    pub kind: GradientPass,
    pub row_gradients: Operand,
    pub sums: Sums,
}

/// Where a pass adds.
#[derive(Clone, Copy, Debug)]
pub enum Sums {
    /// f32, with each split's sums side by side.
    OfOuterItems(Operand),
    OfPairs(PairTarget),
}

interface! {
    /// What every kernel of the dQ and dK/dV passes reads and writes.
    pub struct BackwardPass {
        bindings {
            v: Option<Input>,
            row_gradients: Input,
            gradient_sums: Option<Output>,
        }
        params {
            splits: usize,
            /// Whether an earlier dispatch has left sums to add to.
            accumulates: bool,
        }
        constants {
            dkv_pass: bool,
            row_gradient_words: usize,
            sum_quads: usize,
            sums_temperature: bool,
        }
        shared {
            operands: QueriesAndKeys,
            values: ValueSize,
            logits: Logits,
            pairs: PairSums,
        }
    }
}

impl BackwardPass {
    pub fn new(pass: &Pass<'_>, buffers: &GradientBuffers) -> Self {
        let (&GradientBuffers { kind, row_gradients, sums }, block) = (buffers, pass.block);
        let has_earlier_rows =
            block.queries.start > 0 || !block.heads.start.is_multiple_of(block.group);
        let (gradient_sums, accumulates) = match sums {
            Sums::OfPairs(_) => (None, true),
            Sums::OfOuterItems(sums) if !kind.is_dkv => {
                let has_earlier_keys = pass.keys.start > 0 || pass.pages.start > 0;
                (Some(Output::of_rows(block.rows_of(sums))), has_earlier_keys)
            }
            Sums::OfOuterItems(sums) if pass.call.pool.is_some() => {
                let own = sums.heads(block.kv_heads()).rows(pass.pages.clone());
                (Some(Output::of_heads(own)), has_earlier_rows)
            }
            Sums::OfOuterItems(sums) => {
                (Some(Output::of_keys(pass.keys_of(sums))), has_earlier_rows)
            }
        };
        let target = if let Sums::OfPairs(target) = sums { Some(target) } else { None };
        Self {
            v: pass.call.v.map(|v| pass.key_input(v).in_quads()),
            row_gradients: Input::of_rows(block.rows_of(row_gradients)).wide(),
            gradient_sums: gradient_sums.map(Output::wide),
            splits: pass.splits,
            accumulates,
            dkv_pass: kind.is_dkv,
            row_gradient_words: ROW_GRADIENT_WORDS,
            sum_quads: kind.words() / 4,
            sums_temperature: !kind.is_dkv && kind.has_temperature,
            operands: QueriesAndKeys::new(pass),
            values: ValueSize::new(kind.value_dim),
            logits: Logits::with_slopes(pass, PairTarget::leaf(target)),
            pairs: PairSums::new(block, target),
        }
    }
}
