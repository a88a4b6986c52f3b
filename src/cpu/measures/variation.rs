//! The total variation between the weights of two settings.

use super::finished_tile;
use crate::cpu::attention::each_weight;
use crate::cpu::memory::{Buffer, Part};
use crate::cpu::tiling::{Call, Region};
use std::collections::BTreeSet;

pub fn compute(calls: [&Call<'_>; 2], region: &Region, part: &mut Part<'_>) {
    let (settings, keys, len) = (
        calls.map(|call| finished_tile(call, region)),
        calls[0].problem.keys,
        calls[0].chunk_keys(),
    );
    let mut totals = vec![0.0f64; settings[0].1.len()];
    let seen =
        settings.iter().flat_map(|(tile, _)| tile.seen_by_any()).filter(|keys| !keys.is_empty());
    let chunks: BTreeSet<_> =
        seen.flat_map(|keys| keys.start / len..keys.end.div_ceil(len)).collect();
    for chunk in chunks.into_iter().map(|index| index * len..keys.min((index + 1) * len)) {
        let mut differences = Buffer::zeros(totals.len(), len);
        for ((tile, finished), sign) in settings.iter().zip([1.0, -1.0]) {
            each_weight(tile, finished, &chunk, |row, first, weights| {
                let own = &mut differences.row_mut(row)[first - chunk.start..];
                own.iter_mut().zip(weights).for_each(|(difference, p)| *difference += sign * p);
            });
        }
        for (row, total) in totals.iter_mut().enumerate() {
            *total += differences.row(row).iter().map(|x| f64::from(x.abs())).sum::<f64>();
        }
    }
    for (row, total) in totals.into_iter().enumerate() {
        let [a, b] =
            settings.each_ref().map(|(_, finished)| finished[row].state.l * finished[row].factor);
        part.write(row, &[((total + (a - b).abs()) / 2.0) as f32]);
    }
}
