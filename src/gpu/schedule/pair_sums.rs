//! The gradient of a tensor that many pairs share: `bias`, `alibi` or a table.
//!
//! Its exact sums take ten words an element, so it goes a part at a time: the sums are cleared, each
//! source's pass adds to them, and they are rounded into the gradient.

use super::fit::{Obstacle, Piece, in_runs, unbindable};
use super::queue::Queue;
use crate::error::Result;
use crate::gpu::dispatch::{Block, BufferId, Call, Dispatch, Operand, Placed};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::backward::round_sums;
use crate::gpu::kernels::common::{PairSource, PairTarget, SUM_DIGITS};
use crate::spec::PairTensor;
use std::ops::Range;

/// `outer` is the call's index along any batch axes before the last. `pass` gives the dispatches that
/// add the terms of a block's rows and some keys.
pub fn lower(
    queue: &mut Queue<'_>,
    (call, outer): (&Call<'_>, &[usize]),
    (tensor, gradient): (PairTensor, &Placed),
    pass: impl Fn(&Hardware, &Block, Range<usize>, PairTarget) -> Result<Vec<Dispatch>>,
) -> Result<()> {
    if gradient.layout.bytes() == 0 {
        return Ok(());
    }
    let (hardware, problem) = (queue.hardware, call.problem);
    let (whole, accumulates) = match tensor {
        PairTensor::Bias => gradient.unbroadcast(outer),
        PairTensor::Alibi => gradient.with_trailing_axes(2).unbroadcast(outer),
        PairTensor::Table(_) => (gradient.unbroadcast(&[]).0, outer.iter().any(|&index| index > 0)),
    };
    let is_table = matches!(tensor, PairTensor::Table(_));
    if is_table {
        hardware.check_binding(format_args!("`{}`", tensor.gradient_name()), whole.bytes())?;
    }
    // A table counts as one row, which every pair may read anywhere.
    let shape = if is_table { [1, 1, 1, whole.shape.iter().product()] } else { whole.shape };
    let words = |block: &Block, columns: usize| block.rows() * columns * (SUM_DIGITS + 1);
    let rounding = |block: &Block, columns: &Range<usize>, start| {
        let sums =
            Operand::dense(BufferId::Scratch(0), start, [1, 1, 1, words(block, columns.len())]);
        let (to, first) = match is_table {
            true => (whole, columns.start),
            false => (whole.part(block.query_rows(columns.clone())), 0),
        };
        (sums, round_sums::dispatches(sums, to, first, accumulates))
    };

    let group = if shape[1] > 1 { call.block.group } else { 1 };
    let all = Piece::new(Block { group, ..Block::of_rows(shape) }, shape[3]);
    let pieces = all.fit(hardware, |Piece { block, round_keys, .. }| {
        let bytes =
            4 * (block.rows() as u64).saturating_mul((round_keys * (SUM_DIGITS + 1)) as u64);
        if !queue.has_room_for([bytes, 0]) {
            return Some(Obstacle::Scratch(bytes));
        }
        unbindable(&rounding(block, &(0..*round_keys), 0).1[1], hardware)
    })?;
    if accumulates {
        queue.end_wave();
    }
    for Piece { block, round_keys, .. } in pieces {
        for columns in in_runs(0..shape[3], round_keys) {
            let start = queue.reserve([4 * words(&block, columns.len()) as u64, 0])[0];
            let (sums, [clear, round]) = rounding(&block, &columns, start);
            let (rows, elements) = rows_that_share(call, &block, shape, columns.len());
            let follows_keys = tensor == PairTensor::Bias && shape[3] > 1;
            let keys = if follows_keys { columns.clone() } else { 0..problem.keys };
            let mut chain = vec![clear];
            for source in sources(call, tensor, follows_keys) {
                let target = PairTarget { source, sums, elements, first_column: columns.start };
                chain.extend(pass(hardware, &rows, keys.clone(), target)?);
            }
            chain.push(round);
            queue.push(chain);
        }
    }
    Ok(())
}

fn sources(call: &Call<'_>, tensor: PairTensor, follows_keys: bool) -> Vec<PairSource> {
    match tensor {
        _ if call.block.rows() == 0 || call.problem.keys == 0 => Vec::new(),
        PairTensor::Bias => vec![PairSource::Bias(follows_keys)],
        PairTensor::Alibi => vec![PairSource::Alibi],
        PairTensor::Table(table) => {
            call.problem.options.reads_of(table).map(PairSource::Read).collect()
        }
    }
}

/// The call's rows that add to this block of a tensor of this shape, and [`PairTarget::elements`].
fn rows_that_share(
    call: &Call<'_>,
    own: &Block,
    shape: [usize; 4],
    columns: usize,
) -> (Block, Operand) {
    let mut elements = Operand::dense(BufferId::Discard, 0, own.shape(columns));
    let [batch, heads, queries] = [0, 1, 2].map(|axis| {
        if shape[axis] == 1 {
            elements.strides[axis] = 0;
        }
        let block = if shape[axis] == 1 { &call.block } else { own };
        block.query_rows(0..0)[axis].clone()
    });
    let rows = Block { batch, heads, queries, group: call.block.group };
    let elements = elements.starting_at(&rows);
    (rows, elements)
}
