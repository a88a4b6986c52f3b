//! The dQ pass or the dK/dV pass of attention.
//!
//! The dQ pass adds each query's gradient into an f32 buffer, one range of keys at a time. The dK/dV
//! pass does the same for each key, one range of queries at a time. A last dispatch adds up the
//! splits, and writes the caller's tensors.

use super::fit::{Obstacle, Piece, in_runs, unbindable};
use super::queue::Queue;
use crate::error::Result;
use crate::gpu::dispatch::{Block, BufferId, Call, Dispatch, Operand, Pass};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::Launcher;
use crate::gpu::kernels::backward::{self, sum_splits};
use crate::gpu::kernels::common::{GradientBuffers, GradientPass, PairTarget, Sums};
use crate::spec::KeyPlaces;
use std::ops::Range;

/// Splitting the inner loop to fill the device stops here, where adding up would cost more than it gains.
const FEWEST_IN_A_SPLIT: usize = 256;
/// Adding a term to an exact sum takes several turns, and Mesa 22.3 allows a thread 65,535 in all.
const MOST_KEYS_WITH_TARGET: usize = 2048;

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
    let key_rows = call.key_rows();
    let outer = match kind.is_dkv {
        true => Block::of_rows([call.block.batch.len(), problem.kv_heads, key_rows, 1]),
        false => call.block.clone(),
    };
    if outer.rows() == 0 {
        return Ok(());
    }
    let splits = kernels.splits(hardware, &call.block, problem.keys);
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
        let buffers = GradientBuffers {
            kind,
            row_gradients,
            sums: Sums::OfOuterItems(sums.starting_at(&block)),
        };
        let mut chain = match splits {
            0 => Vec::new(),
            _ => kernels.rounds(hardware, kernels.pairs_of(&block), &buffers, splits)?,
        };
        chain.extend(write_gradients(&block, sums));
        queue.push(chain);
    }
    Ok(())
}

/// The dispatches that add the terms of a block's rows and some keys to a target.
pub fn adding_to(
    hardware: &Hardware,
    (call, forward, kind): (&Call<'_>, &Launcher, GradientPass),
    row_gradients: Operand,
    (block, keys, target): (&Block, Range<usize>, PairTarget),
) -> Result<Vec<Dispatch>> {
    let mut launchers = backward::launchers(hardware, forward, kind);
    launchers.iter_mut().for_each(|own| own.most_keys = own.most_keys.min(MOST_KEYS_WITH_TARGET));
    let kernels = Kernels { call, kind, launchers };
    let (splits, sums) = (kernels.splits(hardware, block, keys.len()), Sums::OfPairs(target));
    let pairs = (block.clone(), [keys, call.held_pages()]);
    kernels.rounds(hardware, pairs, &GradientBuffers { kind, row_gradients, sums }, splits)
}

impl Call<'_> {
    /// The length of the token axis of `k`.
    pub fn key_rows(&self) -> usize {
        match self.problem.key_places {
            KeyPlaces::Packed { total, .. } => total,
            _ => self.problem.keys,
        }
    }
}

/// Some rows, with their keys and the pages of packed keys.
type Pairs = (Block, [Range<usize>; 2]);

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

    /// Enough to fill the device. It is 0 if there is nothing to loop over.
    fn splits(&self, hardware: &Hardware, block: &Block, keys: usize) -> usize {
        let groups = self.launchers[0].groups(self.call.problem, block, self.call.key_rows());
        let to_fill = hardware.groups_to_fill().div_ceil(groups.max(1)) as usize;
        to_fill.min(self.inner_items(block, keys).div_ceil(FEWEST_IN_A_SPLIT))
    }

    /// Those that add to the sums of these outer items.
    fn pairs_of(&self, outer: &Block) -> Pairs {
        let (call, own) = (self.call, outer.queries.clone());
        let [keys, pages] = [0..call.problem.keys, call.held_pages()];
        if !self.kind.is_dkv {
            return (outer.clone(), [keys, pages]);
        }
        let heads = outer.heads.start * call.block.group..outer.heads.end * call.block.group;
        let block = Block { batch: outer.batch.clone(), heads, ..call.block.clone() };
        (block, if call.pool.is_some() { [keys, own] } else { [own, pages] })
    }

    fn rounds(
        &self,
        hardware: &Hardware,
        (block, [keys, pages]): Pairs,
        buffers: &GradientBuffers,
        splits: usize,
    ) -> Result<Vec<Dispatch>> {
        let Self { call, kind, launchers } = self;
        let most_items = launchers.iter().map(|launcher| call.most_keys(hardware, launcher));
        let most_items = most_items.min().expect("there is a kernel");
        let passes = |piece: &Piece| {
            let [round_keys, round_pages] = [piece.round_keys, piece.round_pages];
            let pages = pages.clone();
            in_runs(keys.clone(), round_keys).flat_map(move |keys| {
                in_runs(pages.clone(), round_pages).map(move |own| [keys.clone(), own])
            })
        };
        let whole = Piece { block, round_keys: keys.len().max(1), round_pages: pages.len().max(1) };
        let pieces = whole.fit(hardware, |piece| {
            let Piece { block, round_keys, .. } = piece;
            let too_long = self.inner_items(block, *round_keys) > splits * most_items;
            let inner_axis = match (kind.is_dkv, block.queries.len() > self.inner_tile()) {
                (false, _) => Obstacle::Keys,
                (true, true) => Obstacle::Queries,
                (true, false) => Obstacle::Heads,
            };
            let [keys, pages] = passes(piece).next().expect("there is at least one");
            let first_round = Pass { pages, ..call.pass(block, &keys, splits) };
            unbindable(&launchers[0].dispatch(&first_round, buffers), hardware)
                .or(too_long.then_some(inner_axis))
        })?;
        let mut chain = Vec::new();
        for piece in &pieces {
            for [keys, pages] in passes(piece) {
                let pass = Pass { pages, ..call.pass(&piece.block, &keys, splits) };
                chain.extend(launchers.iter().map(|launcher| pass.launch(launcher, buffers)));
            }
        }
        Ok(chain)
    }
}
