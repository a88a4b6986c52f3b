//! Sequences that have the same leading pages attend to those together, as one tall tile. The keys
//! are then read and transposed once, which is most of what decoding costs.

use super::tiles::{Tiles, rows_in};
use crate::cpu::attention::TileState;
use crate::cpu::tiling::{Region, Row, TILE_ROWS, splits_among};
use rayon::prelude::*;
use std::ops::Range;

/// Fewer keys than this do not pay for merging.
const FEWEST_SHARED_KEYS: usize = 64;

/// What a part's rows got from the keys that their sequences share.
pub struct Shared {
    /// For each group, one for each KV head.
    states: Vec<TileState>,
    shares: Vec<Share>,
}

/// One sequence's.
#[derive(Clone, Default)]
struct Share {
    /// In the order of their keys: each group that it is in, and its first row there.
    groups: Vec<(usize, usize)>,
    /// Where the keys of those groups end.
    end: usize,
}

/// Sequences whose rows fit a tile, and keys that all of them have in the same pages.
struct Group {
    members: Vec<usize>,
    keys: Range<usize>,
}

impl Shared {
    pub fn attend(tiles: &Tiles<'_>) -> Self {
        let (groups, problem) = (groups(tiles), tiles.call.problem);
        let regions = |group: &Group, head: usize| {
            let heads = head * problem.group()..(head + 1) * problem.group();
            let region = |&sequence: &usize| Region {
                sequence,
                heads: heads.clone(),
                rows: tiles.all[sequence].rows.clone(),
            };
            Vec::from_iter(group.members.iter().map(region))
        };
        let tasks = groups.len() * problem.kv_heads;
        let of_task = |task: usize| {
            let group = &groups[task / problem.kv_heads];
            let regions = regions(group, task % problem.kv_heads);
            tiles.attend(&regions, group.keys.clone(), splits_among(tasks))
        };
        let states = (0..tasks).into_par_iter().with_max_len(1).map(of_task).collect();

        let mut shares = vec![Share::default(); tiles.all.len()];
        for (index, group) in groups.iter().enumerate() {
            let mut first_row = 0;
            for region in regions(group, 0) {
                shares[region.sequence].groups.push((index * problem.kv_heads, first_row));
                shares[region.sequence].end = group.keys.end;
                first_row += rows_in(&[region]);
            }
        }
        Self { states, shares }
    }

    /// The first key that is left for a sequence to attend to alone.
    pub fn end(&self, sequence: usize) -> usize {
        self.shares[sequence].end
    }

    /// Adds what one sequence's `rows` of one KV head got.
    pub fn merge_into(&self, total: &mut TileState, sequence: usize, head: usize, rows: &[Row]) {
        for &(first_state, first_row) in &self.shares[sequence].groups {
            total.merge(&self.states[first_state + head], first_row, rows);
        }
    }
}

/// Walks the tree that the sequences' lists of pages make, so that beams share what they can.
fn groups(tiles: &Tiles<'_>) -> Vec<Group> {
    let (config, all) = (&tiles.cache.config, tiles.all);
    let rows = |index: usize| all[index].rows.len() * tiles.call.problem.group();
    // Sequences that have evicted as many tokens give a slot's key the same number.
    let pages = |index: usize| tiles.cache.table.pages_of(all[index].sequence);
    let evicted = |index: usize| all[index].extent.evicted;

    // A long chunk is tall already, and a tile has only one sequence's mask and bias.
    let mut candidates = Vec::from_iter((0..all.len()).filter(|&index| {
        (1..=TILE_ROWS / 2).contains(&rows(index)) && all[index].mask.or(all[index].bias).is_none()
    }));
    candidates.sort_by_key(|&index| (evicted(index), pages(index)));

    // Each has sequences, how many first pages they are known to share, and their first key in no group.
    let alike = candidates.chunk_by(|&a, &b| evicted(a) == evicted(b));
    let mut branches = Vec::from_iter(alike.map(|members| (members, 0, 0)));
    let mut groups = Vec::new();
    while let Some((members, known, mut first_key)) = branches.pop() {
        let &[first, .., last] = members else { continue };
        let common = pages(first)[known..].iter().zip(&pages(last)[known..]);
        let common = known + common.take_while(|(a, b)| a == b).count();
        let (slots, fixed) = (common * config.page_size, config.fixed_slots());
        let skipped = all[first].extent.slot_of_held(config, fixed) - fixed;
        let end = slots.saturating_sub(skipped).max(slots.min(fixed));
        if end >= first_key + FEWEST_SHARED_KEYS {
            let mut height = TILE_ROWS;
            for &member in members {
                height += rows(member);
                if height > TILE_ROWS {
                    groups.push(Group { members: Vec::new(), keys: first_key..end });
                    height = rows(member);
                }
                groups.last_mut().expect("just made").members.push(member);
            }
            first_key = end;
        }
        let next = |index: usize| pages(index).get(common);
        let forks = members.chunk_by(|&a, &b| next(a).is_some() && next(a) == next(b));
        branches.extend(forks.map(|members| (members, common, first_key)));
    }
    groups
}
