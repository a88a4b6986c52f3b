//! The backward pass: `d_q` or `d_scores` from each tile of rows, then `d_k` and `d_v` from each
//! chunk of keys, so that no sum is shared between tasks.

use super::buffer::Buffer;
use super::call::Call;
use super::columns::each_tile;
use super::forward::Sums;
use super::grid::{Parts, Place};
use super::simd::{Differentiation, Joining, Matrix, Product, padded};
use super::state::Ending;
use super::table::Table;
use super::terms::{Incoming, Terms};
use super::tile::{STRIP_ROWS, Strip, Tile, gather};
use crate::error::try_filled;
use crate::spec::Problem;
use crate::{DType, Layout, Result};
use std::f32::consts::LN_2;
use std::ops::Range;

/// A tile, and the gradient of its `out`.
struct Backward<'a> {
    tile: &'a Tile<'a>,
    d_out: Option<Buffer>,
}

impl<'a> Backward<'a> {
    fn new(tile: &'a Tile<'a>, place: &Place) -> Self {
        let (call, value_dim) = (tile.call, tile.call.problem.value_dim);
        let d_out = call.view(&call.inputs.d_out, tile.batch);
        Self { tile, d_out: d_out.map(|d_out| gather(Some(d_out), place, value_dim)) }
    }

    /// Gives `visit` each strip, and the gradients of its weights.
    fn sweep(&self, chunk: &Range<usize>, mut visit: impl FnMut(&mut Strip<'_>, &mut Buffer)) {
        let (tile, Call { problem, inputs, .. }) = (self.tile, self.tile.call);
        let d_weights = tile.call.view(&inputs.d_weights, tile.batch);
        let (mut gradients, mut transposed) = (Buffer::staggered(STRIP_ROWS, chunk.len()), None);
        tile.sweep(chunk, |strip| {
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

    /// Turns a strip's logits into weights, and their gradients into the scores'. Gives `visit`
    /// what each row's temperature gets.
    fn differentiate(
        &self,
        terms: &[Terms],
        strip: &mut Strip<'_>,
        gradients: &mut Buffer,
        mut visit: impl FnMut(usize, f32),
    ) {
        let (call, first, slopes) = (self.tile.call, strip.rows.start, strip.slopes);
        for (index, logits) in strip.each_row() {
            let row = &self.tile.rows[index];
            let how = terms[index].differentiation(row, call.problem.scale() as f32);
            let slopes = slopes.map(|slopes| slopes.row(index - first));
            let moment = call.arithmetic.differentiate(
                how,
                logits,
                gradients.row_mut(index - first),
                slopes,
            );
            visit(index, -LN_2 * moment / row.temperature);
        }
    }

    /// Each row's sum of each weight times its gradient.
    fn means(&self, sums: &Sums, endings: &[Ending]) -> Vec<f32> {
        let (tile, arithmetic) = (self.tile, self.tile.call.arithmetic);
        let mut means = vec![0.0; endings.len()];
        if let Some(d_out) = &self.d_out {
            // Summed as the gradients are, so that a row with all its weight on one key cancels exactly.
            for (row, mean) in means.iter_mut().enumerate() {
                *mean = f64::from(arithmetic.dot(d_out.row(row), sums.values.row(row)))
                    * endings[row].factor;
            }
        }

        for chunk in tile.chunks().filter(|_| tile.call.inputs.d_weights.is_some()) {
            self.sweep(&chunk, |strip, gradients| {
                let first = strip.rows.start;
                for (row, logits) in strip.each_row() {
                    // These terms leave each weight times its gradient.
                    let weighing = Terms::of_weights(&endings[row]).weighing(&tile.rows[row]);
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

/// Writes the tile's `d_q` or `d_scores`, and returns its rows' terms.
pub fn of_rows(
    tile: &Tile<'_>,
    place: &Place,
    sums: &Sums,
    endings: &[Ending],
    parts: &mut Parts<'_>,
) -> Vec<Terms> {
    let (call, backward, head_dim) =
        (tile.call, Backward::new(tile, place), tile.call.problem.head_dim);
    let [d_entropy, d_lse] = [&call.inputs.d_entropy, &call.inputs.d_lse]
        .map(|tensor| call.per_row(tensor, tile.batch, 0.0));
    let rows = tile.rows.iter().zip(endings).zip(backward.means(sums, endings));
    let mut terms: Vec<_> = rows
        .map(|((row, ending), mean)| {
            let (entropy, lse) = (d_entropy(row.head, row.query), d_lse(row.head, row.query));
            Terms::new(row, ending, Incoming { mean, entropy, lse })
        })
        .collect();

    let mut of_temperatures = vec![0.0f64; terms.len()];
    let mut d_q = Buffer::zeros(terms.len(), padded(head_dim));
    for chunk in tile.chunks() {
        let mut k = tile.keys.k.map(|k| tile.keys.read(k, &chunk, head_dim));
        k.iter_mut().for_each(Buffer::tame);
        backward.sweep(&chunk, |strip, gradients| {
            backward.differentiate(&terms, strip, gradients, |row, x| {
                of_temperatures[row] += f64::from(x)
            });
            let Strip { rows, keys, .. } = strip;
            let Some(k) = &k else {
                let d_scores = parts.get("d_scores").expect("given scores have it");
                for (index, row) in rows.clone().enumerate() {
                    d_scores.row_mut(row)[keys.clone()]
                        .copy_from_slice(&gradients.row(index)[..keys.len()]);
                }
                return;
            };
            let (a, b) = (gradients.matrix(), k.matrix().starting_at(keys.start - chunk.start, 0));
            let product = Product {
                a,
                b,
                rows: rows.len(),
                depth: keys.len(),
                columns: k.stride,
                joining: Joining::Added,
            };
            call.arithmetic.multiply(&product, &mut d_q[rows.start * k.stride..], k.stride);
        });
    }
    if let Some(part) = parts.get("d_q") {
        (0..terms.len()).for_each(|row| part.write(row, d_q.row(row)));
    }
    terms
        .iter_mut()
        .zip(of_temperatures)
        .for_each(|(terms, sum)| terms.of_temperature += sum as f32);
    terms
}

/// `d_k` and `d_v`, if the call gives them.
pub fn of_keys(call: &Call<'_>, all_terms: &[Terms]) -> Result<Vec<Table>> {
    let problem = call.problem;
    let (mut tables, features) =
        (tables(problem, ["d_k", "d_v"])?, [problem.head_dim, problem.value_dim]);
    call.chunks_of(problem.kv_heads).run(&mut tables, |chunk, parts| {
        let keys = &chunk.rows;
        // With a row for each feature, the strips' rows serve as they are.
        let mut sums = features.map(|features| Buffer::staggered(features, keys.len()));
        sums.iter_mut().for_each(|sums| sums.fill(0.0));
        let group = problem.heads / problem.kv_heads;
        let heads = chunk.heads.start * group..chunk.heads.end * group;
        each_tile(call, all_terms, (chunk.batch, heads, keys), |tile, place, terms| {
            let backward = Backward::new(tile, place);
            let vectors = [Some(&tile.q), backward.d_out.as_ref()].map(|vectors| {
                let mut transposed = call.transposed(vectors?, terms.len());
                transposed.tame();
                Some(transposed)
            });
            backward.sweep(keys, |strip, gradients| {
                backward.differentiate(terms, strip, gradients, |_, _| ());
                for (side, b) in [gradients.matrix(), strip.logits.matrix()].into_iter().enumerate()
                {
                    let Some(a) = vectors[side].as_ref().map(Buffer::matrix) else { continue };
                    add_strip(call, a, b, features[side], strip, (keys.start, &mut sums[side]));
                }
            });
        });
        for (side, name) in ["d_k", "d_v"].into_iter().enumerate() {
            let Some(part) = parts.get(name) else { continue };
            let rows = call.transposed(&sums[side], features[side]);
            (0..keys.len()).for_each(|key| part.write(key, rows.row(key)));
        }
    });
    Ok(tables)
}

fn add_strip(
    call: &Call<'_>,
    vectors: Matrix<'_>,
    multipliers: Matrix<'_>,
    features: usize,
    strip: &Strip<'_>,
    (first_key, sums): (usize, &mut Buffer),
) {
    let product = Product {
        a: vectors.starting_at(0, strip.rows.start),
        b: multipliers,
        rows: features,
        depth: strip.rows.len(),
        columns: padded(strip.keys.len()),
        joining: Joining::Added,
    };
    let stride = sums.stride;
    call.arithmetic.multiply(&product, &mut sums[strip.keys.start - first_key..], stride);
}

/// `d_sink` and `d_temperature`, if the call gives them.
pub fn of_broadcasts(problem: &Problem, all_terms: &[Terms]) -> Result<Vec<Table>> {
    let mut tables = tables(problem, ["d_sink", "d_temperature"])?;
    let row_shape = [&problem.batch_shape[..], &[problem.heads, problem.queries]].concat();
    for table in &mut tables {
        let is_sink = table.name == "d_sink";
        let shape = if is_sink { vec![problem.heads, 1] } else { table.shape().to_vec() };
        let strides = Layout::new(DType::F32, &shape).broadcast_strides(row_shape.len());
        let mut sums = try_filled(table.name, table.as_floats().len(), 0.0f64)?;
        for (row, terms) in all_terms.iter().enumerate() {
            let axes = row_shape.iter().zip(&strides).rev();
            let (at, _) = axes.fold((0, row), |(at, rest), (len, &stride)| {
                (at + rest % len * stride as usize, rest / len)
            });
            sums[at] += f64::from(if is_sink { terms.of_sink } else { terms.of_temperature });
        }
        table.as_floats_mut().iter_mut().zip(sums).for_each(|(to, sum)| *to = sum as f32);
    }
    Ok(tables)
}

/// A table for each of these gradients that the call gives.
pub fn tables(problem: &Problem, names: [&'static str; 2]) -> Result<Vec<Table>> {
    let given = names.into_iter().filter_map(|name| Some((name, problem.gradient(name)?.clone())));
    given.map(|(name, layout)| Table::zeros(name, layout)).collect()
}
