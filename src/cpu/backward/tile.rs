//! What both backward passes do to a tile: from its logits and `d_out` to its scores' gradients.

use super::row_gradient::{Incoming, RowGradient};
use crate::cpu::attention::{FinishedRow, TileState};
use crate::cpu::memory::Buffer;
use crate::cpu::simd::Differentiation;
use crate::cpu::tiling::{Call, Columns, Region, STRIP_ROWS, Strip, Tile, gather};
use crate::functions::Leaf;
use std::f32::consts::LN_2;
use std::ops::Range;

/// A tile, and the gradient of its `out`.
pub struct BackwardTile<'a> {
    pub tile: &'a Tile<'a>,
    pub d_out: Option<Buffer>,
}

impl<'a> BackwardTile<'a> {
    pub fn new(tile: &'a Tile<'a>, region: &Region) -> Self {
        let (call, value_dim) = (tile.call, tile.call.problem.value_dim);
        let d_out = call.view(&call.inputs.d_out, tile.sequence);
        Self { tile, d_out: d_out.map(|d_out| gather(Some(d_out), region, value_dim)) }
    }

    /// Gives `visit` each strip, and the gradients of its weights as dropout left them.
    pub fn each_strip(
        &self,
        chunk: &Range<usize>,
        leaf: Option<Leaf>,
        mut visit: impl FnMut(&mut Strip<'_>, &mut Buffer),
    ) {
        let (tile, Call { problem, inputs, .. }) = (self.tile, self.tile.call);
        let d_weights = tile.call.view(&inputs.d_weights, tile.sequence).map(Columns::OfEveryKey);
        let (mut gradients, mut transposed) = (Buffer::staggered(STRIP_ROWS, chunk.len()), None);
        tile.each_strip_by(chunk, leaf, |strip| {
            match self.d_out.as_ref().zip(tile.keys.v) {
                Some((d_out, v)) => {
                    let v = transposed
                        .get_or_insert_with(|| tile.transposed(v, chunk, problem.value_dim));
                    tile.multiply(
                        d_out,
                        v,
                        problem.value_dim,
                        1.0,
                        (&strip.rows, &strip.keys, chunk),
                        &mut gradients,
                    );
                }
                None => tile.read_pairs(d_weights, &strip.rows, &strip.keys, &mut gradients),
            }
            visit(strip, &mut gradients);
        });
    }

    /// Turns a strip's logits into the weights that reached `out`, and their gradients into the
    /// logits' times the slopes and `scale`. Gives `visit` what each row's temperature gets.
    pub fn differentiate(
        &self,
        row_gradients: &[RowGradient],
        scale: f32,
        strip: &mut Strip<'_>,
        gradients: &mut Buffer,
        mut visit: impl FnMut(usize, f32),
    ) {
        let (call, first, slopes) = (self.tile.call, strip.rows.start, strip.slopes);
        let first_key = strip.keys.start;
        let mut gains = Buffer::new(call.dropout.map_or(0, |_| 1), strip.keys.len());
        for (index, logits) in strip.each_row() {
            let (row, gradients) = (&self.tile.rows[index], gradients.row_mut(index - first));
            self.tile.gains(index, first_key, &mut gains);
            for (gradient, &gain) in gradients.iter_mut().zip(&*gains) {
                // A dropped key's value may be NaN.
                *gradient = if gain == 0.0 { 0.0 } else { *gradient * gain };
            }
            let how = row_gradients[index].differentiation(row, scale);
            let slopes = slopes.map(|slopes| slopes.row(index - first));
            let moment = call.arithmetic.differentiate(how, logits, gradients, slopes);
            logits.iter_mut().zip(&*gains).for_each(|(weight, gain)| *weight *= gain);
            visit(index, -LN_2 * moment / row.temperature);
        }
    }

    /// What the passes over pairs need of each row.
    pub fn row_gradients(&self, state: &TileState, finished: &[FinishedRow]) -> Vec<RowGradient> {
        let Tile { call, sequence, rows, .. } = self.tile;
        let [d_entropy, d_lse] = [&call.inputs.d_entropy, &call.inputs.d_lse]
            .map(|tensor| call.per_row(tensor, *sequence, 0.0));
        let rows = rows.iter().zip(finished).zip(self.means(state, finished));
        Vec::from_iter(rows.map(|((row, finished_row), mean)| {
            let (entropy, lse) = (d_entropy(row.head, row.query), d_lse(row.head, row.query));
            RowGradient::new(row, finished_row, Incoming { mean, entropy, lse })
        }))
    }

    /// Each row's sum of each weight times its gradient.
    fn means(&self, tile_state: &TileState, finished: &[FinishedRow]) -> Vec<f32> {
        let (tile, arithmetic) = (self.tile, self.tile.call.arithmetic);
        let mut means = vec![0.0; finished.len()];
        if let Some(d_out) = &self.d_out {
            // Summed as the gradients are, so that a row with all its weight on one key cancels exactly.
            for (row, mean) in means.iter_mut().enumerate() {
                *mean = f64::from(arithmetic.dot(d_out.row(row), tile_state.values.row(row)))
                    * finished[row].factor;
            }
        }

        for chunk in tile.chunks().filter(|_| tile.call.inputs.d_weights.is_some()) {
            self.each_strip(&chunk, None, |strip, gradients| {
                let first = strip.rows.start;
                for (row, logits) in strip.each_row() {
                    // With no level or slope, this leaves each weight times its gradient.
                    let weighing = finished[row].normaliser().weighing(tile.rows[row].sharpness());
                    let how =
                        Differentiation { weighing, level: 0.0, slope: 0.0, scales: [1.0; 2] };
                    let products = &mut gradients.row_mut(row - first)[..logits.len()];
                    arithmetic.differentiate(how, logits, products, None);
                    means[row] += products.iter().map(|&x| f64::from(x)).sum::<f64>();
                }
            });
        }
        means.into_iter().map(|mean| mean as f32).collect()
    }
}
