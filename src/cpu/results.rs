//! The results that come from a tile of rows: `out`, the per-row statistics and the weights.

use super::forward::{Sums, each_weight};
use super::grid::Parts;
use super::state::Ending;
use super::table::{Part, Table};
use super::tile::Tile;
use crate::spec::Problem;
use crate::{Layout, Result, Stats};

/// A table for `out`, if there is one, and for each of `stats`.
pub fn tables(problem: &Problem, with_out: bool, stats: Stats) -> Result<Vec<Table>> {
    let out = ("out", Layout::new(problem.dtype, &problem.result_shape(problem.value_dim)));
    let stats = stats
        .named()
        .map(|(stat, name)| (name, Layout::new(stat.dtype(), &problem.shape_of(stat))));
    let all = (with_out && problem.value_dim > 0).then_some(out).into_iter().chain(stats);
    all.map(|(name, layout)| Table::zeros(name, layout)).collect()
}

pub fn write_rows(sums: &Sums, endings: &[Ending], parts: &mut Parts<'_>) {
    if let Some(out) = parts.get("out") {
        let mut values = vec![0.0; out.columns()];
        for (row, ending) in
            endings.iter().enumerate().filter(|(_, ending)| !ending.state.is_empty())
        {
            let factor = ending.factor as f32;
            values.iter_mut().zip(sums.values.row(row)).for_each(|(to, sum)| *to = sum * factor);
            out.write(row, &values);
        }
    }
    for (stat, name) in Stats::all().per_row().named() {
        let Some(part) = parts.get(name) else { continue };
        for (row, ending) in endings.iter().enumerate() {
            part.row_mut(row)[0] = statistic(stat, ending);
        }
    }
}

fn statistic(stat: Stats, ending: &Ending) -> f32 {
    let value = match stat {
        Stats::ENTROPY => ending.entropy,
        Stats::LSE => ending.lse,
        Stats::MAX_WEIGHT => ending.factor,
        Stats::MAX_LOGIT => ending.max_logit,
        Stats::ARGMAX => return f32::from_bits(ending.state.argmax),
        Stats::SINK_MASS => ending.sink_mass,
        Stats::PREFIX_MASS => ending.state.prefix * ending.factor,
        Stats::VISIBLE_KEYS => ending.state.count,
        _ => unreachable!("{stat} is not a per-row statistic"),
    };
    value as f32
}

pub fn write_weights(tile: &Tile<'_>, endings: &[Ending], part: &mut Part<'_>) {
    for chunk in tile.chunks() {
        each_weight(tile, endings, &chunk, |row, first, weights| {
            part.row_mut(row)[first..][..weights.len()].copy_from_slice(weights);
        });
    }
    for (row, _) in endings.iter().enumerate().filter(|(_, ending)| ending.state.is_poisoned()) {
        part.row_mut(row).fill(f32::NAN);
    }
}
