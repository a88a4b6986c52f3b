//! The backward pass of a call, from the records that its forward pass saved.

use super::fit::fitted;
use super::queue::Queue;
use super::task::Task;
use super::{gradient_pass, pair_sums};
use crate::error::{Error, Result};
use crate::gpu::dispatch::{Block, Call, Dispatch, Intermediate, Operand, Placed};
use crate::gpu::kernels::backward::{backward_softmax, row_gradient, unbroadcast};
use crate::gpu::kernels::common::{CONTRIBUTIONS, GradientPass, Lanes, PairTarget, SavedRow};

/// One call's backward pass.
pub struct Backward<'a> {
    /// It has `v` only if there is a `d_out`.
    call: Call<'a>,
    task: &'a Task<'a>,
    /// The call's index along any batch axes before the last.
    outer: &'a [usize],
    saved: Operand,
    /// Each row's, to the gradients of the sink and the temperature.
    contributions: Operand,
    /// For attention: what the dQ and dK/dV passes need of each row.
    row_gradients: Option<Operand>,
}

impl<'a> Backward<'a> {
    pub fn new(
        queue: &mut Queue<'_>,
        call: &Call<'a>,
        task: &'a Task<'a>,
        outer: &'a [usize],
        saved: Operand,
    ) -> Self {
        let mut reserve = |kind, words| queue.reserve_intermediate(kind, call.block.shape(words));
        let contributions = reserve(Intermediate::Contributions, CONTRIBUTIONS);
        let v = call.v.filter(|_| task.inputs.d_out.is_some());
        let call = Call { v, products: 2, ..call.without_results() };
        let mut pass = Self { call, task, outer, saved, contributions, row_gradients: None };
        let words = row_gradient::words(pass.per_query(&task.inputs.d_out));
        pass.row_gradients = pass.call.k.map(|_| reserve(Intermediate::RowGradients, words));
        pass
    }

    fn per_query(&self, tensor: &Option<Placed>) -> Option<Operand> {
        let columns = *tensor.as_ref()?.layout.shape().last()?;
        Some(tensor.as_ref()?.operand(self.outer, self.call.block.shape(columns)))
    }

    fn per_key(&self, tensor: &Option<Placed>) -> Option<Operand> {
        let (problem, features) = (self.call.problem, *tensor.as_ref()?.layout.shape().last()?);
        let shape = [problem.batch(), problem.kv_heads, self.call.key_rows(), features];
        Some(tensor.as_ref()?.operand(&[], shape))
    }

    /// For attention it makes the row gradients. For a softmax it is the whole pass.
    fn over_rows(&self, queue: &mut Queue<'_>) -> Result<()> {
        let Self { call, task, .. } = self;
        if call.block.rows() == 0 {
            return Ok(());
        }
        if let Some(to) = self.row_gradients {
            let d_out = self.per_query(&task.inputs.d_out);
            return queue.push_fitted(&call.block, |block| {
                row_gradient::dispatch(call, block, task.launcher, self.saved_row(block), d_out, to)
            });
        }

        let dispatch = |block: &Block| self.of_softmax(block, None);
        let (what, keys) = ("the backward pass of one row of `scores`", call.problem.keys as u64);
        Error::check_limit(what, keys, "softmax_backward_keys", backward_softmax::MOST_KEYS)?;
        let one_row = dispatch(&Block::of_rows([1; 4])).arguments.tensors;
        let widest = one_row.iter().map(|tensor| tensor.operand.bytes()).max();
        queue.hardware.check_binding(what, widest.unwrap_or(0))?;
        queue.push_fitted(&call.block, dispatch)
    }

    fn saved_row(&self, block: &Block) -> SavedRow {
        SavedRow::new(&self.call, block, self.saved, self.contributions)
    }

    fn of_softmax(&self, block: &Block, target: Option<PairTarget>) -> Dispatch {
        let d_weights = self.per_query(&self.task.inputs.d_weights);
        let d_scores = self.per_query(&self.task.outputs.d_scores).expect("a softmax's gradient");
        let saved = self.saved_row(block);
        backward_softmax::dispatch(&self.call, block, saved, d_weights, d_scores, target)
    }

    /// A dQ pass with nothing more.
    fn plain_pass(&self) -> GradientPass {
        GradientPass {
            is_dkv: false,
            head_dim: self.call.problem.head_dim,
            value_dim: self.call.v.map_or(0, |v| v.shape[3]),
            has_temperature: false,
            has_pair_sums: false,
        }
    }

    fn over_pairs(&self, queue: &mut Queue<'_>, is_dkv: bool) -> Result<()> {
        let Self { call, task, .. } = self;
        let Some(row_gradients) = self.row_gradients else { return Ok(()) };
        let has_temperature = task.outputs.d_temperature.is_some();
        let kind = GradientPass { is_dkv, has_temperature, ..self.plain_pass() };
        let of_temperature = self.contributions.columns(CONTRIBUTIONS - 1..CONTRIBUTIONS);
        let gradients = match is_dkv {
            true => [&task.outputs.d_k, &task.outputs.d_v].map(|tensor| self.per_key(tensor)),
            false => {
                [self.per_query(&task.outputs.d_q), kind.has_temperature.then_some(of_temperature)]
            }
        };
        gradient_pass::lower(queue, call, task.launcher, kind, row_gradients, gradients)
    }

    /// The gradients of `bias`, `alibi` and the tables.
    fn over_shared_tensors(&self, queue: &mut Queue<'_>) -> Result<()> {
        let Self { call, task, .. } = self;
        let kernels =
            (call, task.launcher, GradientPass { has_pair_sums: true, ..self.plain_pass() });
        for (tensor, _) in call.problem.pair_tensors() {
            let gradient = task.outputs.get(tensor.gradient_name()).expect("checked");
            pair_sums::lower(
                queue,
                (call, self.outer),
                (tensor, gradient),
                |hardware, block, keys, target| {
                    if let Some(rows) = self.row_gradients {
                        return gradient_pass::adding_to(
                            hardware,
                            kernels,
                            rows,
                            (block, keys, target),
                        );
                    }
                    let what = format!("a row of `scores` that has `{}`", tensor.gradient_name());
                    let (keys, most) =
                        (call.problem.keys as u64, backward_softmax::MOST_KEYS_WITH_TARGET);
                    Error::check_limit(what, keys, "softmax_backward_keys", most)?;
                    fitted(hardware, block, |block| self.of_softmax(block, Some(target)))
                },
            )?;
        }
        Ok(())
    }

    /// Sums the rows' contributions into the gradients of the sink and the temperature.
    fn over_broadcasts(&self, queue: &mut Queue<'_>) -> Result<()> {
        let outputs = &self.task.outputs;
        for (what, gradient, columns, axes_after) in [
            ("`d_sink`'s terms", &outputs.d_sink, 0..1, 2),
            ("`d_temperature`'s terms", &outputs.d_temperature, 1..CONTRIBUTIONS, 1),
        ] {
            let Some(gradient) = gradient else { continue };
            let (to, accumulates) = gradient.with_trailing_axes(axes_after).unbroadcast(self.outer);
            let from = self.contributions.columns(columns);
            let Some(terms) = self.call.block.rows().checked_div(to.shape.iter().product()) else {
                continue;
            };
            queue.hardware.check_binding(what, from.bytes().max(to.bytes()))?;
            Error::check_limit(what, terms as u64, "rows_in_a_sum", Lanes::MOST_TERMS)?;

            if accumulates {
                queue.end_wave();
            }
            queue.push([unbroadcast::dispatch(from, to, accumulates)]);
        }
        Ok(())
    }
}

pub fn lower(queue: &mut Queue<'_>, passes: &[Backward<'_>]) -> Result<()> {
    queue.end_wave();
    passes.iter().try_for_each(|pass| pass.over_rows(queue))?;
    for is_dkv in [false, true] {
        queue.end_wave();
        passes.iter().try_for_each(|pass| pass.over_pairs(queue, is_dkv))?;
    }
    queue.end_wave();
    passes.iter().try_for_each(|pass| pass.over_broadcasts(queue))?;
    queue.end_wave();
    passes.iter().try_for_each(|pass| pass.over_shared_tensors(queue))
}
