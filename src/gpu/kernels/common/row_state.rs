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
            /// How many top keys a thread lists beside it.
            top: usize,
        }
        shared {
            table: StatisticsTable,
        }
    }
}

impl RowState {
    /// What one takes in workgroup memory: a record's fixed words but the temperature, and its sums.
    pub fn bytes(wanted: Stats) -> usize {
        4 * (record::FIRST_WEIGHTED_SUM - 1 + wanted.weighted_sums().iter().count())
    }

    pub fn tracking(wanted: Stats, top: usize) -> Self {
        Self {
            tracks_entropy: wanted.contains(Stats::ENTROPY),
            tracks_argmax: wanted.contains(Stats::ARGMAX),
            tracks_count: wanted.contains(Stats::VISIBLE_KEYS),
            weighted_sums: wanted.weighted_sums(),
            top,
            table: StatisticsTable,
        }
    }
}
