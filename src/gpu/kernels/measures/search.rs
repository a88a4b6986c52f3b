//! Launches `shaders/measures/search.wgsl`.

use crate::gpu::dispatch::{Block, Dispatch, Grid, Input, Operand, Output, interface};
use crate::gpu::kernels::common::{BlockParams, StatisticsTable};
use crate::gpu::shader::source;
use crate::spec::search;

interface! {
    /// `spec::search` explains the constants.
    struct Search {
        bindings {
            records: Input,
            temperatures: Output,
            progress: Output,
            results: Output,
        }
        params {
            target_entropy: f32,
            is_after_pass: bool,
        }
        constants {
            hottest: f32,
            close: f32,
            close_enough: f32,
            passes_to_come_close: u32,
            modelled_passes: u32,
            most_passes: u32,
        }
        shared {
            block: BlockParams,
            table: StatisticsTable,
        }
    }
}

/// Each has a row for each of the call's.
pub struct Tables {
    /// Of the latest forward pass.
    pub records: Operand,
    /// For the next one.
    pub temperatures: Operand,
    pub progress: Operand,
    pub results: Operand,
}

pub fn dispatch(block: &Block, tables: &Tables, target: f32, is_after_pass: bool) -> Dispatch {
    let output = |table| Output::of_rows(block.rows_of(table));
    let kernel = Search {
        records: Input::of_rows(block.rows_of(tables.records)),
        temperatures: output(tables.temperatures),
        progress: output(tables.progress),
        results: output(tables.results),
        target_entropy: target,
        is_after_pass,
        hottest: search::HIGHEST_TEMPERATURE as f32,
        close: search::CLOSE,
        close_enough: search::CLOSE_ENOUGH,
        passes_to_come_close: search::PASSES_TO_COME_CLOSE,
        modelled_passes: search::MODELLED_PASSES,
        most_passes: search::MOST_PASSES,
        block: BlockParams::new(block),
        table: StatisticsTable,
    };
    Dispatch::new(source!("measures/search"), Grid::of_items(block.rows()), &kernel)
}
