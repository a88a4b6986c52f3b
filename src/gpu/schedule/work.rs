//! Estimates how long dispatches take, in multiply-adds, so that each stays under the watchdog.

use super::call::Call;
use super::fit::{Obstacle, Piece};
use super::step::Dispatch;
use crate::gpu::kernels::Hardware;

/// What a logit's masks and exponential cost.
const OF_A_LOGIT: u64 = 32;
/// What a slow GPU could do while it moves a byte.
const OF_A_BYTE: u64 = 4;
/// Fewer rows than this would leave a large GPU idle, so the keys are halved instead.
const FEWEST_ROWS: usize = 1024;

impl Call<'_> {
    /// The most of `keys` that a tile of so many rows visits.
    pub fn keys_in_reach(&self, keys: usize, [rows, tile]: [usize; 2]) -> usize {
        let rule = &self.problem.options.mask;
        let band = rule.window.zip(rule.lookahead).map_or(keys, |(window, ahead)| {
            [ahead, rule.keep_first, rows, 3 * tile].into_iter().fold(window, usize::saturating_add)
        });
        keys.min(band)
    }

    pub fn work(&self, rows: usize, keys: usize) -> u64 {
        let features =
            [self.k, self.v].iter().flatten().map(|tensor| tensor.shape[3] as u64).sum::<u64>();
        let visited = if self.k.is_some() { self.keys_in_reach(keys, [64, 64]) } else { keys };
        (rows as u64)
            .saturating_mul(visited as u64)
            .saturating_mul(self.products * features + OF_A_LOGIT)
    }
}

impl Piece {
    pub fn too_much_work(&self, call: &Call<'_>, hardware: &Hardware) -> Option<Obstacle> {
        let is_too_much = call.work(self.block.rows(), self.round_keys) > hardware.most_work;
        is_too_much.then(|| match self.block.rows() {
            ..=FEWEST_ROWS => Obstacle::Keys,
            _ => Obstacle::Rows,
        })
    }
}

impl Dispatch {
    /// That of its arithmetic or of its memory, whichever takes longer.
    pub fn total_work(&self) -> u64 {
        self.work
            .max(OF_A_BYTE * self.operands.iter().map(|slot| slot.operand.bytes()).sum::<u64>())
    }
}
