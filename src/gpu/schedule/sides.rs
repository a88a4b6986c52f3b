//! One of the two passes of attention's backward kernels: over queries, or over keys.
//!
//! A box of the held side has f32 sums in scratch memory. Dispatches add the other side to them a
//! round at a time, and a last one writes them to the caller's tensors.

use super::block::Block;
use super::call::Call;
use super::fit::{Obstacle, Piece, unbindable};
use super::operand::{BufferId, Operand};
use super::queue::Queue;
use super::step::{Dispatch, Slot};
use crate::Result;
use crate::gpu::kernels::backward::{Pass, Side};
use crate::gpu::kernels::{Division, Launcher};
use crate::gpu::shader::{Role, source};
use std::ops::Range;

/// Splitting the walk to fill the device stops here, where adding up would cost more than it gains.
const FEWEST_IN_A_SPLIT: usize = 256;

/// `call.stats` has each row's terms. `targets` get the sums of the first vectors, and the rest.
pub fn sum(
    queue: &mut Queue<'_>,
    call: &Call<'_>,
    forward: &Launcher,
    side: Side,
    targets: [Option<Operand>; 2],
) -> Result<()> {
    let hardware = queue.hardware;
    let walk = Walk { call, side, passes: side.passes(hardware, forward) };
    let (problem, all_keys) = (call.problem, 0..call.problem.keys);
    let held = match side.by_key {
        true => Block {
            heads: 0..problem.kv_heads,
            queries: all_keys.clone(),
            group: 1,
            ..call.block.clone()
        },
        false => call.block.clone(),
    };
    if held.rows() == 0 {
        return Ok(());
    }
    let to_fill = hardware
        .groups_to_fill()
        .div_ceil(walk.groups(&walk.passes[0], &call.block, &all_keys).max(1));
    let splits =
        (to_fill as usize).min(walk.length(&call.block, problem.keys).div_ceil(FEWEST_IN_A_SPLIT));
    let bytes = |block: &Block| [(4 * block.rows() * splits * side.words()) as u64, 0];

    let boxes = Piece { block: held, round_keys: 1 }.fit(hardware, |Piece { block, .. }| {
        let slots = targets.iter().flatten().map(|&to| Slot::of_rows(Role::Out, block.rows_of(to)));
        let too_much =
            || (!queue.has_room_for(bytes(block))).then(|| Obstacle::Scratch(bytes(block)[0]));
        unbindable(slots, hardware).or_else(too_much)
    })?;
    for Piece { block: held, .. } in boxes {
        let start = queue.reserve(bytes(&held))[0];
        let sums = Operand::dense(BufferId::Scratch(0), start, held.shape(splits * side.words()));
        let mut chain = match splits {
            0 => Vec::new(),
            _ => walk.rounds(queue, &held, sums.starting_at(&held), splits)?,
        };
        let first_words = side.head_dim.next_multiple_of(4);
        for (columns, to) in [0..first_words, first_words..side.words()].into_iter().zip(targets) {
            // Without `d_out` nothing is summed for `d_v`.
            let splits = if columns.is_empty() { 0 } else { splits };
            let end = if splits == 0 { columns.start } else { sums.shape[3] };
            let from = sums.columns(columns.start..end);
            chain.extend(
                to.map(|to| collect(call, &held, from, held.rows_of(to), [splits, side.words()])),
            );
        }
        queue.push(chain);
    }
    Ok(())
}

struct Walk<'a> {
    call: &'a Call<'a>,
    side: Side,
    /// The first decides how the call is cut.
    passes: Vec<Pass>,
}

impl Walk<'_> {
    /// Workgroups for one split.
    fn groups(&self, pass: &Pass, block: &Block, keys: &Range<usize>) -> u64 {
        let held = if self.side.by_key { keys.len() } else { block.rows_per_kv_head() };
        let tiles = held.div_ceil(tile_of(pass)[0]) * pass.parts;
        (block.batch.len() * block.kv_heads().len() * tiles) as u64
    }

    /// The most items that the splits of a tile walk between them.
    fn length(&self, block: &Block, keys: usize) -> usize {
        match self.side.by_key {
            true => {
                block.heads.len().min(block.group)
                    * block.queries.len().next_multiple_of(tile_of(&self.passes[0])[1])
            }
            false => keys,
        }
    }

    fn rounds(
        &self,
        queue: &Queue<'_>,
        held: &Block,
        sums: Operand,
        splits: usize,
    ) -> Result<Vec<Dispatch>> {
        let (hardware, whole) = (queue.hardware, &self.call.block);
        let (block, keys) = if self.side.by_key {
            let heads = held.heads.start * whole.group..held.heads.end * whole.group;
            (Block { batch: held.batch.clone(), heads, ..whole.clone() }, held.queries.clone())
        } else {
            (held.clone(), 0..self.call.problem.keys)
        };
        let most_walked = |pass: &Pass| self.call.most_keys(hardware, &pass.launcher);
        let most_walked = self.passes.iter().map(most_walked).min().expect("there is a pass");
        let pieces = Piece { block, round_keys: keys.len() }.fit(hardware, |piece| {
            let Piece { block, round_keys } = piece;
            let too_long = self.length(block, *round_keys) > splits * most_walked;
            let walked_axis =
                match (self.side.by_key, block.queries.len() > tile_of(&self.passes[0])[1]) {
                    (false, _) => Obstacle::Keys,
                    (true, true) => Obstacle::Queries,
                    (true, false) => Obstacle::Heads,
                };
            let slots = self.call.slots(block, &(keys.start..keys.start + round_keys));
            unbindable(slots, hardware).or(too_long.then_some(walked_axis))
        })?;
        let mut chain = Vec::new();
        for piece in &pieces {
            for keys in piece.rounds_of(keys.clone()) {
                let dispatch = |pass| self.dispatch(pass, &piece.block, &keys, sums, splits);
                chain.extend(self.passes.iter().map(dispatch));
            }
        }
        Ok(chain)
    }

    fn dispatch(
        &self,
        pass: &Pass,
        block: &Block,
        keys: &Range<usize>,
        sums: Operand,
        splits: usize,
    ) -> Dispatch {
        let mut dispatch = self.call.dispatch(&pass.launcher, block, keys, splits, None);
        let (sums, goes_on) = if self.side.by_key {
            let later_rows =
                block.queries.start > 0 || !block.heads.start.is_multiple_of(block.group);
            (sums.part(block.key_rows(keys.clone(), sums.shape[3])), later_rows)
        } else {
            (block.rows_of(sums), keys.start > 0)
        };
        dispatch.operands.push(Slot::of_rows(Role::Out, sums));
        for slot in dispatch.operands.iter_mut().filter(|slot| slot.role.is_written()) {
            slot.wide = true;
            if slot.role == Role::Stats && pass.launcher.has_f16_matrices() {
                slot.operand = slot.operand.as_halves();
            }
        }
        dispatch.segment.accumulates = goes_on.into();
        dispatch.segment.value_dim = self.side.value_dim as u32;
        dispatch.groups = self.groups(pass, block, keys) * splits as u64;
        dispatch.work = self.call.work(block, keys, dispatch.groups);
        dispatch
    }
}

/// How many items a workgroup holds, and how many it walks at a stop.
fn tile_of(pass: &Pass) -> [usize; 2] {
    let Division::Tiles { rows, keys } = pass.launcher.division else {
        unreachable!("backward kernels work in tiles")
    };
    [rows, keys]
}

fn collect(
    call: &Call<'_>,
    held: &Block,
    from: Operand,
    to: Operand,
    [splits, words]: [usize; 2],
) -> Dispatch {
    let slots =
        vec![Slot::of_rows(Role::Q, from).in_wide_words(), Slot::of_rows(Role::Out, to).in_fours()];
    // The block may be one of keys, which the small inputs have no rows for.
    let call = Call { small: Default::default(), ..call.clone() };
    let mut dispatch =
        call.reduction(source!("collect"), held, slots, held.rows() * to.shape[3].div_ceil(4), 1);
    (dispatch.segment.splits, dispatch.segment.value_dim) = (splits as u32, words as u32);
    dispatch
}
