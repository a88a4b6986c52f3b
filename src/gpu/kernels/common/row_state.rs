//! What `shaders/common/row_state.wgsl` takes.

use super::StatisticsTable;
use crate::gpu::dispatch::interface;
use crate::spec::{Stats, record};

interface! {
    /// What a row's state keeps track of.
    pub struct RowState {
        constants {
            tracks_entropy: bool,
            tracks_argmax: bool,
            tracks_count: bool,
            weighted_sums: Stats,
        }
        shared {
            table: StatisticsTable,
        }
    }
}

impl RowState {
    /// The most that one takes in workgroup memory: a record's, without the temperature.
    pub const MOST_BYTES: usize = 4 * (record::WORDS - 1);

    pub fn tracking(wanted: Stats) -> Self {
        Self {
            tracks_entropy: wanted.contains(Stats::ENTROPY),
            tracks_argmax: wanted.contains(Stats::ARGMAX),
            tracks_count: wanted.contains(Stats::VISIBLE_KEYS),
            weighted_sums: wanted.weighted_sums(),
            table: StatisticsTable,
        }
    }
}
