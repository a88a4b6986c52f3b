//! Estimates how long dispatches take, in multiply-adds, so that each stays under the watchdog.

use super::block::Block;
use super::call::Call;
use super::step::Dispatch;
use crate::gpu::kernels::{Division, Hardware, Launcher};
use std::ops::Range;

/// What a logit's masks and exponential cost.
const OF_A_LOGIT: u64 = 32;
/// What a slow GPU could do while it moves a byte.
const OF_A_BYTE: u64 = 4;
/// A tile is computed whole, even where a rule hides most of it.
const TILE: usize = 64;

/// In multiply-adds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub total: u64,
    /// The most that one workgroup does.
    pub heaviest: u64,
}

impl Call<'_> {
    /// The most of `keys` that a tile of so many rows visits.
    pub fn keys_in_reach(&self, keys: usize, tile: [usize; 2]) -> usize {
        self.keys_in_band(keys, self.most_kept_keys(), tile)
    }

    /// The same, where `kept` keys are exempt from the window.
    pub fn keys_in_band(&self, keys: usize, kept: usize, [rows, tile]: [usize; 2]) -> usize {
        let rule = &self.problem.options.mask;
        let band = rule.window.zip(rule.lookahead).map_or(keys, |(window, ahead)| {
            [ahead, kept, rows, 3 * tile].into_iter().fold(window, usize::saturating_add)
        });
        keys.min(band)
    }

    /// How far the keys that are exempt from the window may reach. Only the device knows the padding.
    pub fn most_kept_keys(&self) -> usize {
        let may_be_padded =
            self.problem.keeps_first_keys() && self.hiding.keys_after_padding.is_some();
        if may_be_padded { self.problem.keys } else { self.problem.options.mask.keep_first }
    }

    pub fn work_of_a_pair(&self) -> u64 {
        let features = [self.k, self.v].iter().flatten().map(|x| x.shape[3] as u64).sum::<u64>();
        self.products * features + OF_A_LOGIT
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
        let aligned = problem.keys as i64 - problem.queries as i64;
        let offset = rule.query_offset.map(i128::from);
        let offset = offset.or(self.small.query_lengths.is_none().then_some(aligned.into()));
        let Some((offset, ahead)) = offset.zip(rule.lookahead) else { return keys.len() };
        let width = keys.len() as i128;
        let seen_before = |query: usize| {
            let end = (query + TILE) as i128 + offset + ahead as i128 - keys.start as i128;
            end.clamp(0, width).pow(2) / 2 + (end - width).max(0) * width
        };
        let pairs = seen_before(block.queries.end) - seen_before(block.queries.start);
        (pairs / block.queries.len().max(1) as i128) as usize
    }

    /// The most keys that a workgroup may take, for a full device's workgroups to end in time.
    pub fn most_keys(&self, hardware: &Hardware, launcher: &Launcher) -> usize {
        let Division::Tiles { rows, .. } = launcher.division else { return launcher.most_keys };
        let of_a_key = hardware.full_groups() * rows as u64 * self.work_of_a_pair();
        let in_time = (hardware.most_work_when_full / of_a_key).max(256);
        launcher.most_keys.min(1 << in_time.ilog2())
    }
}

impl Dispatch {
    /// That of its arithmetic or of its memory, whichever takes longer.
    pub fn total_work(&self) -> Work {
        let moving = OF_A_BYTE * self.operands.iter().map(|slot| slot.operand.bytes()).sum::<u64>();
        Work {
            total: self.work.total.max(moving),
            heaviest: self.work.heaviest.max(moving / self.groups.max(1)),
        }
    }
}
