//! The gradients of the tensors that many pairs share: `bias`, `alibi` and the tables.
//!
//! Each takes one more pass over the pairs. Tasks only list their terms, which are then added in one
//! fixed order, so that results do not depend on the number of threads.

use super::row_gradient::RowGradient;
use super::tile::BackwardTile;
use crate::cpu::memory::Table;
use crate::cpu::tiling::{Call, Tile, of_each_row};
use crate::error::{Result, try_filled};
use crate::functions::Leaf;
use crate::spec::{Layout, PairTensor};
use rayon::prelude::*;
use std::ops::Range;

/// Tasks for each thread whose terms wait to be added. More would take more memory.
const TASKS_IN_A_WAVE: usize = 4;

/// Those that the call gives.
pub fn compute(call: &Call<'_>, all_rows: &[RowGradient]) -> Result<Vec<Table>> {
    let of_tensor = |(tensor, layout): (PairTensor, &Layout)| {
        let mut table = Table::zeros(tensor.gradient_name(), layout.clone())?;
        let mut sums = try_filled(table.name, table.as_floats().len(), 0.0f64)?;
        for source in sources(call, tensor, layout) {
            add_terms(call, all_rows, &source, &mut sums);
        }
        table.as_floats_mut().iter_mut().zip(sums).for_each(|(to, sum)| *to = sum as f32);
        Ok(table)
    };
    call.problem.pair_tensors().map(of_tensor).collect()
}

/// One way in which a tensor enters the logits.
enum Source {
    /// With its strides along the batch axes, heads, queries and keys.
    Bias(Vec<u64>),
    Alibi,
    Read(Leaf),
}

fn sources(call: &Call<'_>, tensor: PairTensor, layout: &Layout) -> Vec<Source> {
    match tensor {
        PairTensor::Bias => {
            vec![Source::Bias(layout.broadcast_strides(call.problem.batch_shape.len() + 3))]
        }
        PairTensor::Alibi => vec![Source::Alibi],
        PairTensor::Table(table) => {
            let reads = call.problem.options.reads_of(table);
            reads.map(|read| Source::Read(Leaf::Read(read))).collect()
        }
    }
}

fn add_terms(call: &Call<'_>, all_rows: &[RowGradient], source: &Source, sums: &mut [f64]) {
    if sums.is_empty() {
        return;
    }
    let wave = TASKS_IN_A_WAVE * rayon::current_num_threads();
    for regions in call.tiles().regions().chunks(wave) {
        let tiles: Vec<_> = regions.par_iter().map(|region| Tile::new(call, region)).collect();
        let open = |(tile, region)| {
            let rows = of_each_row(call, all_rows, region);
            (tile, BackwardTile::new(tile, region), rows)
        };
        let opened: Vec<_> = tiles.par_iter().zip(regions).map(open).collect();
        let tasks = opened.iter().flat_map(|own| own.0.chunks().map(move |chunk| (own, chunk)));
        for tasks in Vec::from_iter(tasks).chunks(wave) {
            crate::stopping::check();
            let lists: Vec<_> = (tasks.par_iter().with_max_len(1))
                .map(|((tile, backward, rows), chunk)| terms((tile, backward, rows), chunk, source))
                .collect();
            lists.iter().flatten().for_each(|&(place, term)| sums[place] += term);
        }
    }
}

/// Each with its element. Neighbouring terms of one element are already summed.
fn terms(
    (tile, backward, rows): (&Tile<'_>, &BackwardTile<'_>, &[RowGradient]),
    chunk: &Range<usize>,
    source: &Source,
) -> Vec<(usize, f64)> {
    let mut terms: Vec<(usize, f64)> = Vec::new();
    let leaf = if let Source::Read(leaf) = source { Some(*leaf) } else { None };
    backward.each_strip(chunk, leaf, |strip, gradients| {
        strip.slopes = strip.slopes.filter(|_| leaf.is_some());
        backward.differentiate(rows, 1.0, strip, gradients, |_, _| ());
        for (index, row) in tile.rows[strip.rows.clone()].iter().enumerate() {
            let own = &gradients.row(index)[..strip.keys.len()];
            let first_key = strip.keys.start;
            match source {
                Source::Bias(strides) => {
                    let start = row_start(tile.call, strides, tile.sequence, [row.head, row.query]);
                    let stride = strides[strides.len() - 1] as usize;
                    add_row(&mut terms, own, |column| start + (first_key + column) * stride);
                }
                Source::Alibi => {
                    let distances = (first_key as i64..).map(|key| (row.position - key).abs());
                    let products =
                        own.iter().zip(distances).map(|(&x, far)| f64::from(x) * far as f64);
                    terms.push((row.head, -products.sum::<f64>()));
                }
                Source::Read(_) => {
                    let places = strip.places.expect("a read has them").row(index);
                    add_row(&mut terms, own, |column| places[column].to_bits() as usize);
                }
            }
        }
    });
    terms
}

#[inline(always)]
fn add_row(terms: &mut Vec<(usize, f64)>, row: &[f32], place_of: impl Fn(usize) -> usize) {
    let mut run = (place_of(0), 0.0);
    for (column, &term) in row.iter().enumerate().filter(|(_, term)| **term != 0.0) {
        if place_of(column) != run.0 {
            terms.push(std::mem::replace(&mut run, (place_of(column), 0.0)));
        }
        run.1 += f64::from(term);
    }
    terms.push(run);
}

/// In a tensor of these strides.
fn row_start(
    call: &Call<'_>,
    strides: &[u64],
    sequence: usize,
    [head, query]: [usize; 2],
) -> usize {
    let (outer, &[of_head, of_query, _]) = strides.split_last_chunk().expect("three more axes");
    let axes = call.problem.batch_shape.iter().zip(outer).rev();
    let (start, _) = axes.fold((0, sequence), |(start, rest), (len, &stride)| {
        (start + rest % len * stride as usize, rest / len)
    });
    start + head * of_head as usize + query * of_query as usize
}
