//! The results that come from a tile of rows: `out`, the per-row statistics and the weights.

use super::forward::{TileState, each_weight};
use super::row_state::{FinishedRow, RowState};
use crate::cpu::memory::{Part, Table};
use crate::cpu::simd::SimdLevel;
use crate::cpu::tiling::{Call, Parts, Region, Tile};
use crate::error::Result;
use crate::spec::{Layout, Output, Problem, Stats};

/// A table for `out`, if there is one, and for each of `stats`.
pub fn tables(problem: &Problem, with_out: bool, stats: Stats) -> Result<Vec<Table>> {
    let stats = stats
        .named()
        .map(|(stat, name)| (name, Layout::new(stat.dtype(), &problem.shape_of(stat))));
    let out = out_layout(problem).filter(|_| with_out).map(|layout| ("out", layout));
    out.into_iter().chain(stats).map(|(name, layout)| Table::zeros(name, layout)).collect()
}

pub fn out_layout(problem: &Problem) -> Option<Layout> {
    let Problem { dtype, value_dim, .. } = *problem;
    (value_dim > 0).then(|| Layout::new(dtype, &problem.result_shape(value_dim)))
}

pub fn output(level: SimdLevel, tables: Vec<Table>) -> Output {
    Output {
        tensors: tables.into_iter().map(Table::into_tensor).collect(),
        backend: "cpu",
        kernel: level.to_string(),
        passed_over: Vec::new(),
        left_padding: None,
    }
}

pub fn write_rows(tile_state: &TileState, finished: &[FinishedRow], parts: &mut Parts<'_>) {
    if let Some(out) = parts.get("out") {
        out.write_scaled(tile_state.values.matrix(), finished.len(), |row| {
            (!finished[row].state.is_empty()).then_some(finished[row].factor as f32)
        });
    }
    for part in parts.each().filter(|part| part.name() != "out") {
        let mut per_row = Stats::all().per_row().named();
        let Some((stat, _)) = per_row.find(|(_, name)| *name == part.name()) else { continue };
        part.each_row(finished.len(), |row, to| to[0] = finished[row].statistic(stat));
    }
}

/// For rows that see no key. Their `out` and weights stay 0.
pub fn write_padding(call: &Call<'_>, region: &Region, parts: &mut Parts<'_>) {
    let sinks = call.sinks();
    for (stat, name) in Stats::all().per_row().named() {
        let Some(part) = parts.get(name) else { continue };
        let of_head = |head| RowState::EMPTY.finish(1.0, sinks(head)).statistic(stat);
        let values = Vec::from_iter(region.heads.clone().map(of_head));
        for (row, (head, _)) in region.each_row().enumerate() {
            part.row_mut(row)[0] = values[head - region.heads.start];
        }
    }
    if let Some(part) = parts.get(Stats::TOP_KEYS.name()) {
        let no_key = f32::from_bits((-1i32).cast_unsigned());
        (0..region.each_row().count()).for_each(|row| part.row_mut(row).fill(no_key));
    }
}

pub fn write_weights(tile: &Tile<'_>, finished: &[FinishedRow], part: &mut Part<'_>) {
    for chunk in tile.chunks() {
        each_weight(tile, finished, &chunk, |row, first, weights| {
            part.row_mut(row)[first..][..weights.len()].copy_from_slice(weights);
        });
    }
    for (row, _) in
        finished.iter().enumerate().filter(|(_, finished_row)| finished_row.state.is_poisoned())
    {
        part.row_mut(row).fill(f32::NAN);
    }
}
