//! Gathers what a region's rows need, and walks the tiles that see some keys.

use super::call::Call;
use super::grid::Region;
use super::tile::Tile;
use crate::cpu::memory::{Buffer, View};
use crate::cpu::simd::padded;
use std::ops::Range;

/// A region's rows of `q` or `d_out`, padded, in the order of the tile's.
pub fn gather(view: Option<View<'_>>, region: &Region, features: usize) -> Buffer {
    if let (Some(view), 1) = (view, region.heads.len()) {
        return view.rows(region.heads.start, region.rows.clone(), features);
    }
    let mut buffer = Buffer::zeros(region.heads.len() * region.rows.len(), padded(features));
    for (index, (head, row)) in region.each_row().enumerate() {
        view.iter()
            .for_each(|view| view.read(head, row, 0, &mut buffer.row_mut(index)[..features]));
    }
    buffer
}

/// A region's share of `per_row`, which has an element for each row of the call.
pub fn of_each_row<T: Copy>(call: &Call<'_>, per_row: &[T], region: &Region) -> Vec<T> {
    let problem = call.problem;
    let batch = if problem.packing.is_some() { 0 } else { region.sequence };
    let of_row = |(head, query)| per_row[(batch * problem.heads + head) * problem.queries + query];
    region.each_row().map(of_row).collect()
}

/// For a pass that holds a chunk of keys: gives `visit` each tile of these heads that may see any of
/// `keys`, and [that tile's share](of_each_row) of `per_row`.
pub fn each_tile_that_sees<T: Copy>(
    call: &Call<'_>,
    per_row: &[T],
    (sequence, heads, keys): (usize, Range<usize>, &Range<usize>),
    mut visit: impl FnMut(&Tile<'_>, &Region, &[T]),
) {
    let queries = call.visibility.queries_that_see(sequence, heads.start, keys);
    let at_once = call.queries_at_once(heads.len().max(1));
    for first in queries.clone().step_by(at_once).filter(|_| !heads.is_empty()) {
        let rows = first..queries.end.min(first + at_once);
        let region = Region { sequence, heads: heads.clone(), rows };
        visit(&Tile::new(call, &region), &region, &of_each_row(call, per_row, &region));
    }
}
