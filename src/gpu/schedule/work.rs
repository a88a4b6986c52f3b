//! Estimates how long dispatches take, in multiply-adds, so that each stays under the watchdog.

use crate::gpu::dispatch::{Block, Call, Dispatch, Pass, Work};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::Launcher;
use std::ops::Range;

/// What a logit's masks and exponential cost.
const OF_A_LOGIT: u64 = 32;
/// What each operation of a function costs, and what dropout's random bits do.
const OF_AN_OPERATION: u64 = 4;
const OF_DROPOUT: u64 = 32;
/// What a slow GPU could do while it moves a byte.
const OF_A_BYTE: u64 = 4;
/// A tile is computed whole, even where a rule hides most of it.
const TILE: usize = 64;

impl Pass<'_> {
    /// The kernel's dispatch, with an estimate of its work.
    pub fn launch<Results>(&self, launcher: &Launcher<Results>, results: &Results) -> Dispatch {
        let dispatch = launcher.dispatch(self, results);
        Dispatch { work: self.call.work(self.block, &self.keys, dispatch.groups), ..dispatch }
    }
}

impl Call<'_> {
    /// The most of `keys` that a tile of so many rows visits.
    pub fn keys_in_reach(&self, keys: usize, tile: [usize; 2]) -> usize {
        self.keys_in_band(keys, self.most_kept_keys(), tile)
    }

    /// The same, where `kept` keys are exempt from the window.
    pub fn keys_in_band(&self, keys: usize, kept: usize, [rows, tile]: [usize; 2]) -> usize {
        // Beside heavy keys, a query sees all of its chunk.
        let chunk =
            self.cache.and_then(|slots| slots.heavy_keys).map_or(0, |_| self.problem.queries);
        let (reach, kept) = (self.problem.options.mask.reach(), kept.saturating_add(chunk));
        let band = reach.end - reach.start - 1 + kept as i128 + (rows + 3 * tile) as i128;
        let allowed =
            self.mask_tiles.map_or(keys, |tiles| tiles.most_keys + 2 * tile + kept.min(keys));
        band.min(keys.min(allowed) as i128) as usize
    }

    /// How far the keys that are exempt from the window may reach. Only the device knows the padding.
    pub fn most_kept_keys(&self) -> usize {
        let may_be_padded =
            self.problem.keeps_first_keys() && self.findings.keys_after_padding.is_some();
        if may_be_padded { self.problem.keys } else { self.problem.options.mask.keep_first }
    }

    pub fn work_of_a_pair(&self) -> u64 {
        let features = [self.k, self.v].iter().flatten().map(|x| x.shape[3] as u64).sum::<u64>();
        let of_dropout = self.problem.dropout().map_or(0, |_| OF_DROPOUT);
        self.products * (features + self.work_of_functions()) + OF_A_LOGIT + of_dropout
    }

    /// For one pair.
    pub fn work_of_functions(&self) -> u64 {
        let functions = self.problem.options.functions();
        OF_AN_OPERATION * functions.map(|(_, function)| function.steps.len() as u64).sum::<u64>()
    }

    /// Of a dispatch of `groups` workgroups.
    pub fn work(&self, block: &Block, keys: &Range<usize>, groups: u64) -> Work {
        let of_rows = |keys: usize| {
            (block.rows() as u64).saturating_mul(keys as u64).saturating_mul(self.work_of_a_pair())
        };
        let (mut most, mut mean) = (keys.len(), keys.len());
        if self.k.is_some() {
            most = self.keys_in_reach(most, [TILE; 2]);
            mean = most.min(self.mean_keys_up_to_lookahead(block, keys));
        }
        Work { total: of_rows(mean), heaviest: of_rows(most).div_ceil(groups.max(1)) }
    }

    /// Under a causal rule the block's pairs form a triangle, or a part of one.
    fn mean_keys_up_to_lookahead(&self, block: &Block, keys: &Range<usize>) -> usize {
        let (problem, rule) = (self.problem, &self.problem.options.mask);
        // Fewer queries than planned stand later, and lengths are known only to the device.
        if rule.lookahead.is_none()
            || problem.packing.is_some()
            || (rule.query_offset.is_none() && self.packed.query_lengths.is_some())
        {
            return keys.len();
        }
        let last_key = rule.position(0, [problem.queries, problem.keys]) + rule.reach().end - 1;
        let width = keys.len() as i128;
        let seen_before = |query: usize| {
            let end = (query + TILE) as i128 + last_key - keys.start as i128;
            end.clamp(0, width).pow(2) / 2 + (end - width).max(0) * width
        };
        let pairs = seen_before(block.queries.end) - seen_before(block.queries.start);
        (pairs / block.queries.len().max(1) as i128) as usize
    }

    /// The most keys that a workgroup may take, for a full device's workgroups to end in time.
    pub fn most_keys<Results>(&self, hardware: &Hardware, launcher: &Launcher<Results>) -> usize {
        let Some([rows, _]) = launcher.division.tile() else { return launcher.most_keys };
        let of_a_key = hardware.full_groups() * rows as u64 * self.work_of_a_pair();
        let in_time = (hardware.most_work_when_full / of_a_key).max(256);
        launcher.most_keys.min(1 << in_time.ilog2())
    }
}

impl Dispatch {
    /// That of its arithmetic or of its memory, whichever takes longer.
    pub fn total_work(&self) -> Work {
        let moved = self.arguments.tensors.iter().filter(|tensor| !tensor.is_pool);
        let moving = OF_A_BYTE * moved.map(|tensor| tensor.operand.bytes()).sum::<u64>();
        Work {
            total: self.work.total.max(moving),
            heaviest: self.work.heaviest.max(moving / self.groups.max(1)),
        }
    }
}
