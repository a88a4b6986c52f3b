//! The table that sums up a result, a line per head.

use super::text::{count, number};
use super::{Result, Rows, is_gradient};
use crate::ndarray::{Array1, Array3, Axis, s};
use crate::{Attention, HeadSummary, Inputs, Output, Stats, Tensor};
use std::cmp::Reverse;
use std::collections::BTreeMap;

const MOST_LINES: usize = 1024;

/// A title, and a cell for each head.
type Column = (String, Vec<String>);

/// A call's results summed up for people, with a line for each of the first 1,024 heads.
///
/// A line covers the rows that see a key, in all sequences. A per-row statistic shows as its mean,
/// unless another summary says more about it.
#[derive(Clone, Debug, PartialEq)]
pub struct HeadTable {
    /// The title of each column. There are none if there is nothing to sum up.
    pub titles: Vec<String>,
    /// A cell for each head and column.
    pub lines: Vec<Vec<String>>,
    /// What the lines cover, or why there are none.
    pub caption: String,
}

impl HeadTable {
    /// Sums up `output`.
    ///
    /// # Panics
    ///
    /// It may panic if `output` is not what `attention` gave for `inputs`.
    pub fn new(
        attention: &Attention,
        inputs: &Inputs<Tensor<'_>>,
        output: &Output,
    ) -> Result<Self> {
        let results = output.iter().filter(|(name, _)| !is_gradient(name)).collect();
        tabulate(Rows::under(attention, inputs)?, results)
    }

    /// For results that no single call gave.
    pub(super) fn of_rows(rows: Rows, results: &[(&str, Tensor<'_>)]) -> Result<Self> {
        tabulate(rows, results.iter().map(|(name, tensor)| (*name, tensor.view())).collect())
    }

    fn empty(reason: &str) -> Self {
        Self { titles: Vec::new(), lines: Vec::new(), caption: reason.into() }
    }
}

fn tabulate(rows: Rows, mut results: Vec<(&str, Tensor<'_>)>) -> Result<HeadTable> {
    if rows.heads == 0 || (0..rows.sequences).all(|sequence| rows.length(sequence) == 0) {
        return Ok(HeadTable::empty("There are no queries to sum up."));
    }
    if results.is_empty() {
        return Ok(HeadTable::empty("There are no statistics to sum up."));
    }
    if results.iter().all(|(_, tensor)| tensor.shape().contains(&0)) {
        return Ok(HeadTable::empty("There are no keys, and so no weights to sum up."));
    }
    if rows.counted() == 0 {
        return Ok(HeadTable::empty("No query sees a key, so there are no weights to sum up."));
    }
    // The statistics are what people read, so they come first.
    results.sort_by_key(|(name, _)| matches!(*name, "out" | "weights"));

    let shown = rows.heads.min(MOST_LINES);
    let mut columns = vec![("head".into(), (0..shown).map(|head| head.to_string()).collect())];
    let mut is_nan = vec![false; rows.total()];
    for (name, tensor) in &results {
        if let Some(own) = other_columns(name, tensor, &rows)? {
            columns.extend(own);
            continue;
        }
        let values = per_row(name, tensor, &rows);
        is_nan.iter_mut().zip(&values).for_each(|(is_nan, x)| *is_nan |= x.is_nan());
        let of_head = |head| rows.of_head(head).map(|row| values[row]).collect::<Vec<_>>();
        for (title, summary) in row_columns(name) {
            columns.push(column(&title, &rows, |head| summary(&of_head(head))));
        }
    }
    let nan_rows = |head| rows.of_head(head).filter(|&row| is_nan[row]).count();
    if (0..rows.heads).any(|head| nan_rows(head) > 0) {
        columns.push(column("NaN rows", &rows, |head| nan_rows(head).to_string()));
    }
    let titles = columns.iter().map(|(title, _)| title.clone()).collect();
    let lines =
        (0..shown).map(|head| columns.iter().map(|(_, cells)| cells[head].clone()).collect());
    let counts = Vec::from_iter((0..shown).map(|head| rows.of_head(head).count()));
    let most = counts.iter().copied().fold(0, usize::max);
    let up_to = if counts.iter().all(|&count| count == most) { "" } else { "up to " };
    let summed = format!("{up_to}{}", count(most, "query", "queries"));
    let is_padded = (0..rows.sequences).any(|sequence| rows.left_padding(sequence) > 0);
    let padding = if is_padded { " Keys count from the end of the left padding." } else { "" };
    let rest = match rows.heads - shown {
        0 => String::new(),
        rest => format!(" The table leaves out {}.", count(rest, "more head", "more heads")),
    };
    let caption = format!("Each line covers {summed}.{padding}{rest}");
    Ok(HeadTable { titles, lines: lines.collect(), caption })
}

fn column(title: &str, rows: &Rows, cell: impl Fn(usize) -> String) -> Column {
    let cell = |head| if rows.of_head(head).next().is_some() { cell(head) } else { "-".into() };
    (title.into(), (0..rows.heads.min(MOST_LINES)).map(cell).collect())
}

/// The columns of a result that does not have one value a row.
fn other_columns(name: &str, tensor: &Tensor<'_>, rows: &Rows) -> Result<Option<Vec<Column>>> {
    let per_key = || -> Result<Array3<f64>> {
        Ok(rows.at_rank_3(tensor.as_array::<f32>()?)?.mapv(f64::from))
    };
    let is_per_key = Stats::all().per_key().names().any(|known| known == name);
    Ok(Some(match name {
        _ if is_per_key && rows.keys == 0 => Vec::new(),
        "key_mass" => {
            let mass = per_key()?;
            let shares = |head| {
                let mut sums = Array1::zeros(rows.keys);
                for (sequence, keys) in rows.real_keys(mass.len_of(Axis(0))) {
                    let real = mass.slice(s![sequence, head, keys]);
                    sums.slice_mut(s![..real.len()]).scaled_add(1.0, &real);
                }
                sums / rows.of_head(head).count() as f64
            };
            let most = |head| largest(shares(head).into_iter());
            let key = |head| {
                let most = most(head);
                let key = shares(head).iter().position(|&share| share == most && most > 0.0);
                key.map_or("none".into(), |key| key.to_string())
            };
            vec![
                column("heaviest key", rows, key),
                column("its key_mass per query", rows, |head| number(most(head))),
            ]
        }
        // The mean leaves out keys that no query sees.
        _ if is_per_key => {
            let values = per_key()?;
            vec![column(&format!("mean {name}"), rows, |head| {
                let mut seen: Vec<_> = values.index_axis(Axis(1), head).iter().copied().collect();
                seen.retain(|&value| value != 0.0);
                number(if seen.is_empty() { 0.0 } else { mean(seen.into_iter()) })
            })]
        }
        "width_by_position" => {
            let widths = tensor.as_array::<f32>()?;
            vec![column("last width", rows, |head| {
                // A position that no sequence has is 0.
                let last = widths.slice(s![head, ..]).into_iter().rfind(|&&width| width != 0.0);
                number(last.map_or(0.0, |&width| width.into()))
            })]
        }
        // Its other fields have columns already, from the per-row statistics that it turns on.
        "head_summary" => {
            let heads = HeadSummary::of_each_head(tensor.as_array()?);
            vec![column("entropy share", rows, |head| number(heads[head].entropy_share.into()))]
        }
        _ => return Ok(None),
    }))
}

type Summary = fn(&[f64]) -> String;

/// The titles of a per-row result's columns, and how each sums up one head's rows.
fn row_columns(result: &str) -> Vec<(String, Summary)> {
    let column = |title: &str, summary: Summary| (title.to_owned(), summary);
    match result {
        "entropy" => vec![
            column("mean entropy", |rows| number(mean(rows.iter().copied()))),
            column("least entropy", |rows| number(-largest(rows.iter().map(|x| -x)))),
            column("mean width", |rows| number(mean(rows.iter().map(|x| x.exp())))),
        ],
        "out" => vec![column("largest |out|", |rows| number(largest(rows.iter().copied())))],
        "weights" => vec![column("largest weight", |rows| number(largest(rows.iter().copied())))],
        "max_logit" => vec![column("largest logit", |rows| number(largest(rows.iter().copied())))],
        "argmax" => vec![column("commonest argmax", commonest_key)],
        "top_keys" => vec![column("commonest top key", commonest_key)],
        "top_weights" => {
            vec![column("weight on top keys", |rows| number(mean(rows.iter().copied())))]
        }
        other => vec![column(&format!("mean {other}"), |rows| number(mean(rows.iter().copied())))],
    }
}

/// One number a row: the statistic itself, the first top key, the sum of the top weights, or the
/// largest magnitude in a row of `out` or `weights`.
fn per_row(name: &str, tensor: &Tensor<'_>, rows: &Rows) -> Vec<f64> {
    if let Ok(indices) = tensor.as_array::<i32>() {
        let after_padding =
            |(row, &key)| f64::from(key) - rows.left_padding(rows.sequence_of(row)) as f64;
        let width = if name == "top_keys" { indices.len() / rows.total() } else { 1 };
        return indices.iter().step_by(width).enumerate().map(after_padding).collect();
    }
    let values = tensor.to_f32();
    if name == "top_weights" {
        return values.rows().into_iter().map(|row| row.sum().into()).collect();
    }
    if !matches!(name, "out" | "weights") {
        return values.iter().map(|&x| x.into()).collect();
    }
    if values.is_empty() {
        return vec![0.0; rows.total()];
    }
    values.rows().into_iter().map(|row| largest(row.iter().map(|x| x.abs().into()))).collect()
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let len = values.len() as f64;
    values.sum::<f64>() / len
}

/// Unlike `f64::max`, this keeps a NaN.
fn largest(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(f64::NEG_INFINITY, |most, x| if x > most || x.is_nan() { x } else { most })
}

fn commonest_key(rows: &[f64]) -> String {
    let mut votes = BTreeMap::new();
    for &key in rows.iter().filter(|&&key| key >= 0.0) {
        *votes.entry(key as usize).or_insert(0usize) += 1;
    }
    match votes.into_iter().min_by_key(|&(_, votes)| Reverse(votes)) {
        Some((key, votes)) => format!("{key} ({:.0}%)", 100.0 * votes as f64 / rows.len() as f64),
        None => "none".into(),
    }
}
