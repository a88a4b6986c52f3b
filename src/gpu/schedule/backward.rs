//! The backward pass of a call, from the records that its forward pass saved.

use super::Task;
use super::block::Block;
use super::call::Call;
use super::fit::{Obstacle, Piece, unbindable};
use super::operand::{Kept, Operand, Placed};
use super::queue::Queue;
use super::sides;
use super::step::{Dispatch, Slot};
use crate::gpu::kernels::backward::Side;
use crate::gpu::shader::Constant::{Count, Flag};
use crate::gpu::shader::{Role, source};
use crate::spec::Operation;
use crate::{Error, Result};

/// A row's share of the sink's gradient, then two of the temperature's.
const SHARES: usize = 3;
/// A row's four terms, and four more words for the matrix kernels.
const TERMS: usize = 8;
/// Mesa 22.3 allows each thread 65,535 turns of all its loops, and 256 threads share a sum.
const MOST_TERMS: u64 = 256 * 65_000;

/// One call's backward pass.
pub struct Backward<'a> {
    call: Call<'a>,
    task: &'a Task<'a>,
    /// The call's index along any batch axes before the last.
    outer: &'a [usize],
    saved: Operand,
    shares: Operand,
    /// For attention, each row's `TERMS` and then its `d_out`.
    terms: Operand,
}

impl<'a> Backward<'a> {
    pub fn new(
        queue: &mut Queue<'_>,
        call: &Call<'a>,
        task: &'a Task<'a>,
        outer: &'a [usize],
        saved: Operand,
    ) -> Self {
        let words = match (call.problem.operation, &task.inputs.d_out) {
            (Operation::Attention, Some(_)) => TERMS + call.value_dim.next_multiple_of(4),
            (Operation::Attention, None) => TERMS,
            _ => 0,
        };
        let shares = queue.reserve_kept(Kept::Shares, call.block.shape(SHARES));
        let terms = queue.reserve_kept(Kept::Terms, call.block.shape(words));
        Self { call: call.without_results(), task, outer, saved, shares, terms }
    }

    fn per_query(&self, tensor: &Option<Placed>) -> Option<Operand> {
        let columns = *tensor.as_ref()?.layout.shape().last()?;
        Some(tensor.as_ref()?.operand(self.outer, self.call.block.shape(columns)))
    }

    fn per_key(&self, tensor: &Option<Placed>) -> Option<Operand> {
        let (problem, features) = (self.call.problem, *tensor.as_ref()?.layout.shape().last()?);
        Some(
            tensor
                .as_ref()?
                .operand(&[], [problem.batch(), problem.kv_heads, problem.keys, features]),
        )
    }

    /// For a softmax this is the whole pass; for attention it makes the terms.
    fn over_rows(&self, queue: &mut Queue<'_>) -> Result<()> {
        if self.call.block.rows() == 0 {
            return Ok(());
        }
        let hardware = queue.hardware;
        let dispatch = |block: &Block| match self.call.problem.operation {
            Operation::Attention => self.make_terms(block),
            _ => self.softmax(block),
        };
        if self.call.problem.operation == Operation::Softmax {
            let (what, keys) =
                ("the backward pass of one row of `scores`", self.call.problem.keys as u64);
            Error::check_limit(what, keys, "softmax_backward_keys", 2 * MOST_TERMS)?;
            let one_row = Block { batch: 0..1, heads: 0..1, queries: 0..1, ..self.call.block };
            let widest = dispatch(&one_row)
                .operands
                .iter()
                .filter(|slot| slot.role != Role::Small)
                .map(|slot| slot.operand.bytes())
                .max();
            hardware.check_binding(what, widest.unwrap_or(0))?;
        }
        let obstacle = |piece: &Piece| -> Option<Obstacle> {
            let whole_rows = dispatch(&piece.block).operands.into_iter();
            unbindable(whole_rows.map(|slot| Slot::of_rows(slot.role, slot.operand)), hardware)
        };
        for piece in Piece::whole(&self.call).fit(hardware, obstacle)? {
            queue.push([dispatch(&piece.block)]);
        }
        Ok(())
    }

    fn row_slots(&self, block: &Block) -> Vec<Slot> {
        let slots = [(Role::K, self.saved), (Role::Stats, self.shares)];
        slots.map(|(role, tensor)| Slot::of_rows(role, block.rows_of(tensor))).into()
    }

    fn make_terms(&self, block: &Block) -> Dispatch {
        let d_out = self.per_query(&self.task.inputs.d_out);
        let mut slots = self.row_slots(block);
        slots.extend(d_out.map(|d_out| Slot::of_rows(Role::V, block.rows_of(d_out)).in_fours()));
        slots.push(Slot::of_rows(Role::Out, block.rows_of(self.terms)).in_wide_words());
        let mut dispatch =
            self.call.reduction(source!("backward_terms"), block, slots, block.rows(), 1);
        let value_dim = d_out.map_or(0, |d_out| d_out.shape[3] as u32);
        dispatch.segment.value_dim = value_dim;
        dispatch.constants.push(("SECOND_QUADS", Count(value_dim.div_ceil(4))));
        dispatch.constants.extend(["SOFTCAP", "MASK", "BIAS"].map(|name| (name, Flag(false))));
        dispatch.constants.push(("HALVES", Flag(self.task.launcher.has_f16_matrices())));
        dispatch.constants.push(("SCALED", Flag(self.task.launcher.fallback.is_some())));
        dispatch
    }

    fn softmax(&self, block: &Block) -> Dispatch {
        let Self { call, task, .. } = self;
        let d_weights = self.per_query(&task.inputs.d_weights);
        let pairs = [
            (Role::Q, call.first),
            (Role::V, d_weights),
            (Role::Mask, call.mask),
            (Role::Bias, call.bias),
            (Role::Out, self.per_query(&task.outputs.d_scores)),
        ];
        let mut slots = self.row_slots(block);
        slots.extend(
            pairs
                .into_iter()
                .filter_map(|(role, tensor)| Some(Slot::of_rows(role, block.rows_of(tensor?)))),
        );
        let mut dispatch = call.reduction(
            source!("backward_softmax"),
            block,
            slots,
            block.rows(),
            call.problem.keys,
        );
        dispatch.constants.retain(|(name, _)| !["ALIBI", "HIDING"].contains(name));
        dispatch.constants.extend(call.option_constants());
        dispatch.constants.push(("D_WEIGHTS", Flag(d_weights.is_some())));
        dispatch
    }

    fn over_pairs(&self, queue: &mut Queue<'_>, by_key: bool) -> Result<()> {
        let (Self { task, .. }, problem) = (self, self.call.problem);
        let v = self.per_key(&task.inputs.v).filter(|_| task.inputs.d_out.is_some());
        let side = Side {
            by_key,
            head_dim: problem.head_dim,
            value_dim: v.map_or(0, |_| problem.value_dim),
            has_temperature: task.outputs.d_temperature.is_some(),
        };
        let targets = match by_key {
            true => [&task.outputs.d_k, &task.outputs.d_v].map(|tensor| self.per_key(tensor)),
            false => [
                self.per_query(&task.outputs.d_q),
                side.has_temperature.then(|| self.shares.columns(SHARES - 1..SHARES)),
            ],
        };
        let call = Call { v, stats: Some(self.terms), products: 2, ..self.call.clone() };
        sides::sum(queue, &call, task.launcher, side, targets)
    }

    /// Sums the rows' shares into the gradients of the sink and the temperature.
    fn over_broadcasts(&self, queue: &mut Queue<'_>) -> Result<()> {
        let (block, outputs) = (&self.call.block, &self.task.outputs);
        for (name, gradient, columns, axes_after) in [
            ("`d_sink`", &outputs.d_sink, 0..1, 2),
            ("`d_temperature`", &outputs.d_temperature, 1..SHARES, 1),
        ] {
            let Some(gradient) =
                gradient.as_ref().map(|gradient| gradient.with_trailing_axes(axes_after))
            else {
                continue;
            };
            let mut own_shape = vec![1; self.outer.len() + 4 - gradient.layout.shape().len()];
            own_shape.extend(gradient.layout.shape());
            let (own_outer, &kept) = own_shape.split_last_chunk::<4>().expect("padded");
            let (to, from) = (gradient.operand(self.outer, kept), self.shares.columns(columns));
            let items: usize = kept.iter().product();
            let Some(terms) = block.rows().checked_div(items) else { continue };
            queue
                .hardware
                .check_binding(format_args!("{name}'s terms"), from.bytes().max(to.bytes()))?;
            Error::check_limit(
                format_args!("{name}'s terms"),
                terms as u64,
                "rows_in_a_sum",
                MOST_TERMS,
            )?;

            let slots = vec![Slot::of_rows(Role::Q, from), Slot::of_rows(Role::Out, to)];
            let mut dispatch =
                self.call.reduction(source!("unbroadcast"), block, slots, items, terms);
            let segment = &mut dispatch.segment;
            segment.splits = from.shape[3] as u32;
            segment.stat_bits = (0..3).map(|axis| u32::from(kept[axis] != 1) << axis).sum();
            let goes_on =
                self.outer.iter().zip(own_outer).any(|(&index, &len)| len == 1 && index > 0);
            segment.accumulates = goes_on.into();
            if goes_on {
                queue.end_wave();
            }
            queue.push([dispatch]);
        }
        Ok(())
    }
}

pub fn lower(queue: &mut Queue<'_>, passes: &[Backward<'_>]) -> Result<()> {
    queue.end_wave();
    passes.iter().try_for_each(|pass| pass.over_rows(queue))?;
    for by_key in [false, true] {
        queue.end_wave();
        let mut attention = passes.iter().filter(|pass| pass.call.k.is_some());
        attention.try_for_each(|pass| pass.over_pairs(queue, by_key))?;
    }
    queue.end_wave();
    passes.iter().try_for_each(|pass| pass.over_broadcasts(queue))
}
