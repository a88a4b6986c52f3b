//! A head's weights, pooled into a picture.

use super::finished_tile;
use crate::cpu::attention::each_weight;
use crate::cpu::memory::Part;
use crate::cpu::tiling::{Call, Region};
use std::ops::Range;

/// One axis of a picture.
struct Cells {
    count: u64,
    tokens: u64,
}

impl Cells {
    fn tokens_of(&self, cells: Range<usize>) -> Range<usize> {
        let edge = |cell: usize| (cell as u64 * self.tokens / self.count) as usize;
        edge(cells.start)..edge(cells.end)
    }

    fn cell_of(&self, token: usize) -> usize {
        (((token as u64 + 1) * self.count - 1) / self.tokens) as usize
    }
}

/// The region's rows are those of the picture.
pub fn compute(call: &Call<'_>, region: &Region, [height, width]: [usize; 2], part: &mut Part<'_>) {
    let down = Cells { count: height as u64, tokens: call.problem.queries as u64 };
    let across = Cells { count: width as u64, tokens: call.problem.keys as u64 };
    let (queries, at_once) = (down.tokens_of(region.rows.clone()), call.queries_at_once(1));
    let mut sums = vec![0.0f64; region.rows.len() * width];
    for first in queries.clone().step_by(at_once) {
        let (tile, finished) = finished_tile(
            call,
            &Region { rows: first..queries.end.min(first + at_once), ..region.clone() },
        );
        let line = |row: usize| (down.cell_of(first + row) - region.rows.start) * width;
        for chunk in tile.chunks() {
            each_weight(&tile, &finished, &chunk, |row, mut key, mut weights| {
                for cell in across.cell_of(key)..=across.cell_of(key + weights.len() - 1) {
                    let own;
                    (own, weights) = weights
                        .split_at(weights.len().min(across.tokens_of(cell..cell + 1).end - key));
                    sums[line(row) + cell] += f64::from(own.iter().sum::<f32>());
                    key += own.len();
                }
            });
        }
        for row in (0..finished.len()).filter(|&row| finished[row].state.is_poisoned()) {
            sums[line(row)..][..width].fill(f64::NAN);
        }
    }
    for (line, (cell, sums)) in region.rows.clone().zip(sums.chunks(width)).enumerate() {
        let queries = down.tokens_of(cell..cell + 1).len() as f64;
        part.row_mut(line).iter_mut().zip(sums).for_each(|(to, sum)| *to = (sum / queries) as f32);
    }
}
