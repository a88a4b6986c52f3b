//! Cuts a call into pieces that fit the device: blocks of rows, rounds of keys, and key splits.

use crate::error::{Error, Result};
use crate::gpu::dispatch::{Block, BufferId, Call, Dispatch, KEYS, PAGES, Pass, TensorArgument};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::{Division, Launcher};
use std::ops::Range;

/// A block of rows, and how its keys are taken.
pub struct Piece {
    pub block: Block,
    /// The most keys in a round. A round's tensors fit one binding each.
    pub round_keys: usize,
    /// The most pages of a pool in one.
    pub round_pages: usize,
}

/// What stands in the way of a piece.
pub enum Obstacle {
    Binding(TensorArgument),
    /// Its records need more scratch memory than there is.
    Scratch(u64),
    // It has too many of these for one thread to loop over.
    Heads,
    Queries,
    Keys,
}

impl Piece {
    /// Of a call with no pool.
    pub fn new(block: Block, round_keys: usize) -> Self {
        Self { block, round_keys, round_pages: 1 }
    }

    pub fn whole(call: &Call<'_>) -> Self {
        let [round_keys, round_pages] =
            [&call.problem.held_keys, &call.held_pages()].map(|held| held.len().max(1));
        Self { block: call.block.clone(), round_keys, round_pages }
    }

    pub fn has_several_rounds(&self, call: &Call<'_>) -> bool {
        self.round_keys < call.problem.held_keys.len() || self.round_pages < call.held_pages().len()
    }

    /// One for each round, with one split. Without keys there is still one, which writes the empty rows.
    pub fn passes<'a>(&'a self, call: &'a Call<'a>) -> impl Iterator<Item = Pass<'a>> {
        in_runs(call.problem.held_keys.clone(), self.round_keys).flat_map(move |keys| {
            let pass = call.pass(&self.block, &keys, 1);
            in_runs(call.held_pages(), self.round_pages)
                .map(move |pages| Pass { pages, ..pass.clone() })
        })
    }

    /// No other binds more.
    pub fn first_pass<'a>(&'a self, call: &'a Call<'a>) -> Pass<'a> {
        self.passes(call).next().expect("there is at least one")
    }

    /// Halves the piece until `obstacle` finds nothing wrong with any part of it.
    pub fn fit(
        self,
        hardware: &Hardware,
        obstacle: impl Fn(&Self) -> Option<Obstacle>,
    ) -> Result<Vec<Self>> {
        let (mut fitted, mut waiting) = (Vec::new(), vec![self]);
        while let Some(piece) = waiting.pop() {
            let Some(obstacle) = obstacle(&piece) else {
                fitted.push(piece);
                continue;
            };
            let (axis, what, needed) = match obstacle {
                Obstacle::Binding(tensor) => (
                    longest_axis(&tensor),
                    format!("one row of `{}`", tensor.name),
                    tensor.operand.bytes(),
                ),
                Obstacle::Heads => (Some(1), String::new(), 0),
                Obstacle::Queries => (Some(2), String::new(), 0),
                Obstacle::Keys => (Some(KEYS), String::new(), 0),
                Obstacle::Scratch(bytes) => {
                    let keys = (piece.round_keys > 1).then_some(KEYS);
                    (
                        piece.block.outermost_axis().or(keys),
                        "one row's partial results".into(),
                        bytes,
                    )
                }
            };
            match axis {
                Some(KEYS) => {
                    waiting.push(Self { round_keys: piece.round_keys.div_ceil(2), ..piece })
                }
                Some(PAGES) => {
                    waiting.push(Self { round_pages: piece.round_pages.div_ceil(2), ..piece })
                }
                Some(axis) => {
                    let halves = piece.block.halves(axis).into_iter().rev();
                    waiting.extend(halves.map(|block| Self { block, ..piece }));
                }
                None => {
                    return Err(Error::Limit {
                        what: format!("{what}, in bytes,"),
                        limit: "max_storage_buffer_binding_size",
                        needed: needed + hardware.alignment(),
                        allowed: hardware.binding_bytes(),
                    });
                }
            }
        }
        Ok(fitted)
    }
}

/// There is at least one, even if it is empty.
pub fn in_runs(
    Range { start, end }: Range<usize>,
    most: usize,
) -> impl Iterator<Item = Range<usize>> {
    (start..end.max(start + 1)).step_by(most).map(move |first| first..end.min(first + most))
}

/// The first of its tensors that is too large to bind, wherever it may start. Scratch memory is
/// handed out to fit.
pub fn unbindable(dispatch: &Dispatch, hardware: &Hardware) -> Option<Obstacle> {
    let is_too_large = |TensorArgument { operand, .. }: &TensorArgument| {
        !matches!(operand.buffer, BufferId::Scratch(_))
            && operand.bytes() + hardware.alignment() > hardware.binding_bytes()
    };
    dispatch.arguments.tensors.iter().copied().find(is_too_large).map(Obstacle::Binding)
}

/// Dispatches of a kernel that takes whole rows, on as few parts of the block as the device can bind.
pub fn fitted(
    hardware: &Hardware,
    block: &Block,
    dispatch: impl Fn(&Block) -> Dispatch,
) -> Result<Vec<Dispatch>> {
    if block.rows() == 0 {
        return Ok(Vec::new());
    }
    fitted_even_if_empty(hardware, block, dispatch)
}

pub fn fitted_even_if_empty(
    hardware: &Hardware,
    block: &Block,
    dispatch: impl Fn(&Block) -> Dispatch,
) -> Result<Vec<Dispatch>> {
    let whole = Piece::new(block.clone(), 1);
    let pieces = whole.fit(hardware, |piece| unbindable(&dispatch(&piece.block), hardware))?;
    Ok(pieces.iter().map(|piece| dispatch(&piece.block)).collect())
}

/// Of batch, heads, queries, keys and pages, the one along which the operand reaches furthest.
fn longest_axis(tensor: &TensorArgument) -> Option<usize> {
    let reaches = tensor
        .axes
        .into_iter()
        .zip(tensor.operand.reach())
        .filter_map(|(axis, reach)| Some((axis?, reach)));
    reaches.filter(|&(_, reach)| reach > 0).max_by_key(|&(_, reach)| reach).map(|(axis, _)| axis)
}

impl Call<'_> {
    /// Enough that no workgroup has too many keys, and up to `to_fill` where keys are plenty.
    pub fn splits(
        &self,
        hardware: &Hardware,
        launcher: &Launcher,
        keys: usize,
        to_fill: usize,
    ) -> usize {
        let most_keys = self.most_keys(hardware, launcher);
        let Division::RowTiles { rows, keys: tile } = launcher.division else {
            return keys.div_ceil(most_keys).max(1);
        };
        let visited = self.keys_in_reach(keys, [rows, tile]);
        // Left padding is visited, but makes no work to share.
        let seen = self.keys_in_band(keys, self.problem.options.mask.keep_first, [rows, tile]);
        // A split's record grows with its rows.
        let fewest_keys = (4 * rows).clamp(hardware.fewest_keys_in_a_split(), 256);
        visited.div_ceil(most_keys).max(to_fill.min(seen / fewest_keys)).max(1)
    }
}
