//! The dQ pass or the dK/dV pass of attention.
//!
//! The dQ pass adds each query's gradient into an f32 buffer, one range of keys at a time. The dK/dV
//! pass does the same for each key, one range of queries at a time. A last dispatch adds up the
//! splits, and writes the caller's tensors.

use super::fit::{Obstacle, Piece, in_runs, unbindable};
use super::queue::Queue;
use crate::error::Result;
use crate::gpu::dispatch::{Block, BufferId, Call, Dispatch, Operand};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::Launcher;
use crate::gpu::kernels::backward::{self, sum_splits};
use crate::gpu::kernels::common::{GradientBuffers, GradientPass};

/// Splitting the inner loop to fill the device stops here, where adding up would cost more than it gains.
const FEWEST_IN_A_SPLIT: usize = 256;

/// `gradients` are `d_q` and the rows' `d_temperature`, or `d_k` and `d_v`.
pub fn lower(
    queue: &mut Queue<'_>,
    call: &Call<'_>,
    forward: &Launcher,
    kind: GradientPass,
    row_gradients: Operand,
    gradients: [Option<Operand>; 2],
) -> Result<()> {
    let (hardware, problem) = (queue.hardware, call.problem);
    let kernels = Kernels { call, kind, launchers: backward::launchers(hardware, forward, kind) };
    let outer = match kind.is_dkv {
        true => Block::of_rows([call.block.batch.len(), problem.kv_heads, problem.keys, 1]),
        false => call.block.clone(),
    };
    if outer.rows() == 0 {
        return Ok(());
    }
    let groups = kernels.launchers[0].groups(problem, &call.block, problem.keys);
    let to_fill = hardware.groups_to_fill().div_ceil(groups.max(1)) as usize;
    let splits =
        to_fill.min(kernels.inner_items(&call.block, problem.keys).div_ceil(FEWEST_IN_A_SPLIT));
    let bytes = |block: &Block| [(4 * block.rows() * splits * kind.words()) as u64, 0];
    let sums_at = |start, block: &Block| {
        Operand::dense(BufferId::Scratch(0), start, block.shape(splits * kind.words()))
    };
    let write_gradients = |block: &Block, sums: Operand| {
        let first_words = kind.head_dim.next_multiple_of(4);
        let columns = [0..first_words, first_words..kind.words()].into_iter();
        let each = columns.zip(gradients).filter_map(|(columns, gradient)| {
            // Without `d_out` nothing is summed for `d_v`.
            let splits = if columns.is_empty() { 0 } else { splits };
            let own = sums
                .columns(columns.start..if splits == 0 { columns.start } else { sums.shape[3] });
            Some(sum_splits::dispatch(own, splits, kind.words(), block.rows_of(gradient?)))
        });
        each.collect::<Vec<_>>()
    };

    let pieces = Piece::new(outer, 1).fit(hardware, |Piece { block, .. }| {
        let too_much =
            || (!queue.has_room_for(bytes(block))).then(|| Obstacle::Scratch(bytes(block)[0]));
        let writes = write_gradients(block, sums_at(0, block));
        writes.iter().find_map(|write| unbindable(write, hardware)).or_else(too_much)
    })?;
    for Piece { block, .. } in pieces {
        let sums = sums_at(queue.reserve(bytes(&block))[0], &block);
        let buffers = GradientBuffers { kind, row_gradients, sums: sums.starting_at(&block) };
        let mut chain = match splits {
            0 => Vec::new(),
            _ => kernels.rounds(hardware, &block, &buffers, splits)?,
        };
        chain.extend(write_gradients(&block, sums));
        queue.push(chain);
    }
    Ok(())
}

struct Kernels<'a> {
    call: &'a Call<'a>,
    kind: GradientPass,
    /// The first decides how the call is cut.
    launchers: Vec<Launcher<GradientBuffers>>,
}

impl Kernels<'_> {
    fn inner_tile(&self) -> usize {
        self.launchers[0].division.tile().expect("backward kernels work in tiles")[1]
    }

    /// The most that the splits of one outer tile loop over between them.
    fn inner_items(&self, block: &Block, keys: usize) -> usize {
        let heads = block.heads.len().min(block.group);
        match self.kind.is_dkv {
            true => heads * block.queries.len().next_multiple_of(self.inner_tile()),
            false => keys,
        }
    }

    /// The dispatches that add to the sums of these outer items.
    fn rounds(
        &self,
        hardware: &Hardware,
        outer: &Block,
        buffers: &GradientBuffers,
        splits: usize,
    ) -> Result<Vec<Dispatch>> {
        let Self { call, kind, launchers } = self;
        let (block, keys) = if kind.is_dkv {
            let heads = outer.heads.start * call.block.group..outer.heads.end * call.block.group;
            (
                Block { batch: outer.batch.clone(), heads, ..call.block.clone() },
                outer.queries.clone(),
            )
        } else {
            (outer.clone(), 0..call.problem.keys)
        };
        let most_items = launchers.iter().map(|launcher| call.most_keys(hardware, launcher));
        let most_items = most_items.min().expect("there is a kernel");
        let pieces = Piece::new(block, keys.len()).fit(hardware, |piece| {
            let Piece { block, round_keys, .. } = piece;
            let too_long = self.inner_items(block, *round_keys) > splits * most_items;
            let inner_axis = match (kind.is_dkv, block.queries.len() > self.inner_tile()) {
                (false, _) => Obstacle::Keys,
                (true, true) => Obstacle::Queries,
                (true, false) => Obstacle::Heads,
            };
            let first_round = call.pass(block, &(keys.start..keys.start + round_keys), splits);
            unbindable(&launchers[0].dispatch(&first_round, buffers), hardware)
                .or(too_long.then_some(inner_axis))
        })?;
        let mut chain = Vec::new();
        for piece in &pieces {
            for keys in in_runs(keys.clone(), piece.round_keys) {
                let pass = call.pass(&piece.block, &keys, splits);
                chain.extend(launchers.iter().map(|launcher| pass.launch(launcher, buffers)));
            }
        }
        Ok(chain)
    }
}
