//! The table that sums up a result, a line per head.

use crate::table::{count, number, table};
use anyhow::Result;
use attnscope::{Inputs, Output, Tensor};
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Where each row of a result belongs.
struct Rows {
    heads: usize,
    queries: usize,
    total: usize,
    /// Empty if no query is padding.
    query_lengths: Vec<usize>,
}

impl Rows {
    fn of(inputs: &Inputs<Tensor<'_>>) -> Result<Self> {
        let main = inputs.q.as_ref().or(inputs.scores.as_ref()).expect("the call ran");
        let axes = || main.shape().iter().rev().skip(1).copied();
        let query_lengths = match &inputs.query_lengths {
            Some(lengths) => lengths.as_array::<i32>()?.iter().map(|&len| len as usize).collect(),
            None => Vec::new(),
        };
        let (queries, heads) = (axes().next().unwrap_or(1), axes().nth(1).unwrap_or(1));
        Ok(Self { heads, queries, total: axes().product(), query_lengths })
    }

    /// The rows of one head in every sequence, without padding.
    fn of_head(&self, head: usize) -> impl Iterator<Item = usize> {
        (0..self.total / (self.heads * self.queries)).flat_map(move |sequence| {
            let first = (sequence * self.heads + head) * self.queries;
            first..first + self.query_lengths.get(sequence).copied().unwrap_or(self.queries)
        })
    }
}

type Summary = fn(&[f64]) -> String;

/// The titles of a result's columns, and how each sums up one head's rows.
fn columns(result: &str) -> Vec<(String, Summary)> {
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
        other => vec![column(&format!("mean {other}"), |rows| number(mean(rows.iter().copied())))],
    }
}

pub fn head_table(inputs: &Inputs<Tensor<'_>>, output: &Output) -> Result<String> {
    let rows = Rows::of(inputs)?;
    if rows.total == 0 || rows.of_head(0).next().is_none() {
        return Ok("There are no queries to sum up.".into());
    }
    if output.iter().all(|(_, tensor)| tensor.shape().contains(&0)) {
        return Ok("There are no keys, and so no weights to sum up.".into());
    }
    let mut results: Vec<_> =
        output.iter().map(|(name, tensor)| (name, per_row(name, &tensor, &rows))).collect();
    // The statistics are what people read, so they come first.
    results.sort_by_key(|(name, _)| matches!(*name, "out" | "weights"));

    let mut header = vec!["head".to_owned()];
    let mut lines: Vec<_> = (0..rows.heads).map(|head| vec![head.to_string()]).collect();
    for (name, values) in &results {
        for (title, summary) in columns(name) {
            header.push(title);
            for (head, line) in lines.iter_mut().enumerate() {
                line.push(summary(&rows.of_head(head).map(|row| values[row]).collect::<Vec<_>>()));
            }
        }
    }
    let has_nan = |row: &usize| results.iter().any(|(_, values)| values[*row].is_nan());
    let nan_rows: Vec<_> =
        (0..rows.heads).map(|head| rows.of_head(head).filter(has_nan).count()).collect();
    if nan_rows.iter().any(|&rows| rows > 0) {
        header.push("NaN rows".into());
        lines.iter_mut().zip(nan_rows).for_each(|(line, rows)| line.push(rows.to_string()));
    }
    let summed = count(rows.of_head(0).count(), "query", "queries");
    Ok(format!("{}\n\nEach line covers {summed}.", table(header, 0, lines)))
}

/// One number a row: the statistic itself, or the largest magnitude in a row of `out` or `weights`.
fn per_row(name: &str, tensor: &Tensor<'_>, rows: &Rows) -> Vec<f64> {
    if let Ok(indices) = tensor.as_array::<i32>() {
        return indices.iter().map(|&index| index.into()).collect();
    }
    let values = tensor.to_f32();
    if !matches!(name, "out" | "weights") {
        return values.iter().map(|&x| x.into()).collect();
    }
    if values.is_empty() {
        return vec![0.0; rows.total];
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
