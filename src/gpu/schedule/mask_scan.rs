//! The passes that read `mask` and `bias` ahead of the kernels: for each row's bias cutoff, at or
//! under which a bias hides its key, and for each sequence's left padding.

use super::fit::{Piece, unbindable};
use super::queue::Queue;
use crate::error::{Error, Result};
use crate::functions::lanes::ROW_ARGUMENTS;
use crate::gpu::dispatch::{Block, Call, Dispatch, Intermediate, MaskFindings, Operand, Pass};
use crate::gpu::kernels::inputs::mask_scan::{self, Scan};
use crate::gpu::kernels::inputs::pack;
use crate::spec::Problem;

/// Sets `call.findings`. The packed inputs must be in place, and a wave must end before it is read.
pub fn find(queue: &mut Queue<'_>, call: &mut Call<'_>) -> Result<()> {
    let problem = call.problem;
    call.findings = MaskFindings::default();
    if call.mask.or(call.bias).is_none() || call.block.rows() == 0 || problem.keys == 0 {
        return Ok(());
    }
    // A partial result's findings are those of the whole sequence.
    let whole = Problem { held_keys: 0..problem.keys, ..problem.clone() };
    let mut none_kept = whole.clone();
    none_kept.options.mask.keep_first = 0;
    let mut scanned = Call {
        problem: &none_kept,
        scores: call.scores.filter(|_| call.bias.is_some()),
        ..call.without_results().without_keys()
    };
    // A cache has no left padding, and each of its rows may see other keys.
    let may_be_padded = call.cache.is_none();
    if may_be_padded {
        scanned.block = distinct_rows(&scanned);
    } else {
        scanned.problem = &whole;
    }

    let mut chain = Vec::new();
    let name = if call.bias.is_some() { "bias" } else { "mask" };
    let mut add = |call: &Call<'_>, scan, shape| {
        let found = queue.reserve_intermediate(Intermediate::Findings, shape);
        let packed = match call.findings.bias_cutoffs.filter(|_| scan == Scan::Cutoffs) {
            Some(earlier) => earlier,
            None => queue.reserve_packed(name, shape)?,
        };
        chain.push(clear(call, found));
        let pieces = Piece::whole(call).fit(queue.hardware, |piece| {
            unbindable(&dispatch(&piece.first_pass(call), scan, found), queue.hardware)
        })?;
        let passes = pieces.iter().flat_map(|piece| piece.passes(call));
        chain.extend(passes.map(|pass| dispatch(&pass, scan, found)));
        chain.push(pack::dispatch(&Block::of_rows(shape), found, packed));
        Ok::<_, Error>(Some(packed))
    };

    if call.bias.is_some() {
        scanned.findings.bias_cutoffs = add(&scanned, Scan::Cutoffs, scanned.block.shape(1))?;
    }
    if may_be_padded && problem.counts_from_first_key() {
        let shape = [scanned.block.batch.len(), 1, 1, 1];
        scanned.findings.keys_after_padding = add(&scanned, Scan::Padding, shape)?;
    }
    // Only now is it known which keys are kept.
    if may_be_padded && call.bias.is_some() && problem.keeps_first_keys() {
        scanned.problem = &whole;
        scanned.findings.bias_cutoffs = add(&scanned, Scan::Cutoffs, scanned.block.shape(1))?;
    }
    queue.push(chain);
    call.findings = scanned.findings;
    Ok(())
}

/// The call's rows, with only the first along each axis that no rule tells apart.
fn distinct_rows(call: &Call<'_>) -> Block {
    let by_position = [
        call.packed.key_lengths.or(call.packed.query_lengths).is_some(),
        false,
        call.bias.is_some() && call.problem.options.mask.hides_by_position(),
    ];
    let functions = || call.problem.options.functions().filter(|_| call.bias.is_some());
    let [batch, heads, queries] = [0, 1, 2].map(|axis| {
        let is_read = functions().any(|(_, function)| function.depends_on(ROW_ARGUMENTS[axis]));
        let mut tensors = [call.scores, call.mask, call.bias].into_iter().flatten();
        let differs =
            by_position[axis] || is_read || tensors.any(|tensor| tensor.strides[axis] != 0);
        if differs { call.block.shape(1)[axis] } else { 1 }
    });
    Block::of_rows([batch, heads, queries, 1])
}

fn clear(call: &Call<'_>, found: Operand) -> Dispatch {
    // It reads none of them, and all their rows might not fit a binding.
    let [scores, mask, bias] = [call.scores, call.mask, call.bias]
        .map(|tensor| tensor.map(|tensor| Operand { strides: [0; 4], ..tensor }));
    let call = Call { scores, mask, bias, ..call.clone() };
    dispatch(&call.pass(&Block::of_rows(found.shape), &(0..1), 1), Scan::Clear, found)
}

fn dispatch(pass: &Pass<'_>, scan: Scan, found: Operand) -> Dispatch {
    let looked_at = match scan {
        Scan::Cutoffs => pass.call.keys_in_reach(pass.keys.len(), [0, 0]),
        Scan::Clear | Scan::Padding => pass.keys.len(),
    };
    let dispatch = mask_scan::dispatch(pass, scan, looked_at, found);
    Dispatch { work: pass.call.work(pass.block, &(0..looked_at), dispatch.groups), ..dispatch }
}
