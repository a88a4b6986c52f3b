//! The passes that read `mask` and `bias` ahead of the kernels: for each row's floor, at or under
//! which a bias hides its key, and for each sequence's left padding.

use super::block::Block;
use super::call::Call;
use super::fit::{Piece, unbindable};
use super::operand::{Kept, Operand};
use super::queue::Queue;
use super::small;
use super::step::{Dispatch, Slot};
use crate::gpu::segment::Segment;
use crate::gpu::shader::Constant::{Count, Flag};
use crate::gpu::shader::{Role, source};
use crate::spec::{Operation, Problem};
use crate::{DType, Result};
use std::ops::Range;

const THREADS: usize = 256;
const THREAD_KEYS: usize = 64;

/// Where the findings lie among the small inputs. Each broadcasts to `[batch, heads, queries, 1]`.
#[derive(Clone, Copy, Default)]
pub struct Hiding {
    /// As ranks, which `shaders/common/logits.wgsl` defines.
    pub floors: Option<Operand>,
    /// How many of a sequence's keys follow its left padding.
    pub keys_after_padding: Option<Operand>,
}

/// The `mode`s of `shaders/hiding.wgsl`.
#[derive(Clone, Copy, PartialEq)]
enum Finding {
    Nothing,
    Floors,
    Padding,
}

/// Sets `call.hiding`. The small inputs must be in place, and a wave must end before it is read.
pub fn find(queue: &mut Queue<'_>, call: &mut Call<'_>) -> Result<()> {
    let problem = call.problem;
    call.hiding = Hiding::default();
    if call.mask.or(call.bias).is_none() || call.block.rows() == 0 || problem.keys == 0 {
        return Ok(());
    }
    // A partial result's findings are those of the whole sequence.
    let whole = Problem { held_keys: 0..problem.keys, ..problem.clone() };
    let mut none_kept = whole.clone();
    none_kept.options.mask.keep_first = 0;
    let has_scores = problem.operation == Operation::Softmax && call.bias.is_some();
    let mut scan = Call {
        problem: &none_kept,
        first: call.first.filter(|_| has_scores),
        k: None,
        ..call.without_results()
    };
    scan.block = distinct_rows(&scan);

    let mut chain = Vec::new();
    let mut add = |scan: &Call<'_>, finding, shape| {
        let found = queue.reserve_kept(Kept::Findings, shape);
        let kept = match scan.hiding.floors.filter(|_| finding == Finding::Floors) {
            Some(earlier) => earlier,
            None => {
                queue.reserve_small(if call.bias.is_some() { "bias" } else { "mask" }, shape)?
            }
        };
        let [batch, heads, queries, _] = shape.map(|len| 0..len);
        let words = Block { batch, heads, queries, group: 1 };
        chain.push(dispatch(scan, &words, &(0..1), Finding::Nothing, found));
        let pieces = Piece::whole(scan).fit(queue.hardware, |Piece { block, round_keys }| {
            let first_round = dispatch(scan, block, &(0..*round_keys), finding, found);
            unbindable(first_round.operands, queue.hardware)
        })?;
        for piece in pieces {
            let rounds = piece.rounds(scan).into_iter();
            chain.extend(rounds.map(|keys| dispatch(scan, &piece.block, &keys, finding, found)));
        }
        chain.push(small::copy(found, kept));
        Ok::<_, crate::Error>(Some(kept))
    };

    if call.bias.is_some() {
        scan.hiding.floors = add(&scan, Finding::Floors, scan.block.shape(1))?;
    }
    if problem.counts_from_first_key() {
        let shape = [scan.block.batch.len(), 1, 1, 1];
        scan.hiding.keys_after_padding = add(&scan, Finding::Padding, shape)?;
    }
    // Only now is it known which keys are kept.
    if call.bias.is_some() && problem.keeps_first_keys() {
        scan.problem = &whole;
        scan.hiding.floors = add(&scan, Finding::Floors, scan.block.shape(1))?;
    }
    queue.push(chain);
    call.hiding = scan.hiding;
    Ok(())
}

/// The call's rows, with only the first along each axis that no rule tells apart.
fn distinct_rows(call: &Call<'_>) -> Block {
    let (rule, small) = (&call.problem.options.mask, &call.small);
    let by_position = [
        small.key_lengths.or(small.query_lengths).is_some(),
        false,
        call.bias.is_some() && rule.window.or(rule.lookahead).is_some(),
    ];
    let [batch, heads, queries] = [0, 1, 2].map(|axis| {
        let mut tensors = [call.first, call.mask, call.bias].into_iter().flatten();
        let differs = by_position[axis] || tensors.any(|tensor| tensor.strides[axis] != 0);
        0..if differs { call.block.shape(1)[axis] } else { 1 }
    });
    Block { batch, heads, queries, group: 1 }
}

fn dispatch(
    call: &Call<'_>,
    block: &Block,
    keys: &Range<usize>,
    finding: Finding,
    found: Operand,
) -> Dispatch {
    let looked_at = match finding {
        Finding::Floors => call.keys_in_reach(keys.len(), [0, 0]),
        _ => keys.len(),
    };
    let lanes = looked_at.div_ceil(THREAD_KEYS).next_power_of_two().min(THREADS);
    let splits = looked_at.div_ceil(lanes * THREAD_KEYS).max(1);
    let groups = (block.rows().div_ceil(THREADS / lanes) * splits) as u64;

    let mut operands = call.slots(block, keys);
    if finding == Finding::Nothing {
        // It reads none of them, and all their rows might not fit a binding.
        operands.iter_mut().for_each(|slot| slot.operand.shape = [1; 4]);
    }
    let found = Operand { dtype: DType::I32, ..block.rows_of(found) };
    operands.extend([Slot::of_rows(Role::Out, found), call.small_slot()]);
    let mut constants = call.state_constants();
    constants.extend(["ALIBI", "SOFTCAP"].map(|name| (name, Flag(false))));
    constants.extend([
        ("HIDING", Flag(true)),
        ("MASK", Flag(call.mask.is_some())),
        ("BIAS", Flag(call.bias.is_some())),
        ("SCORES", Flag(call.first.is_some())),
        ("THREADS", Count(THREADS as u32)),
        ("THREAD_KEYS", Count(THREAD_KEYS as u32)),
    ]);
    Dispatch {
        source: source!("hiding"),
        constants,
        operands,
        segment: Segment {
            mode: finding as u32,
            lanes: lanes as u32,
            splits: splits as u32,
            ..call.segment(block, keys)
        },
        groups,
        work: call.work(block, &(0..looked_at), groups),
    }
}
