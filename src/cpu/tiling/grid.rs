//! Divides a call into tasks, and its results into the parts that each task writes.
//!
//! The division depends on shapes alone, so results do not depend on the number of threads.

use crate::cpu::memory::{Part, Table};
use rayon::prelude::*;
use std::ops::Range;

/// Regions of sequences, heads and rows. The rows are queries or keys.
pub struct Grid {
    pub batch: usize,
    pub heads: Range<usize>,
    /// Heads in a region. It divides their number.
    pub heads_at_once: usize,
    pub rows: Range<usize>,
    pub rows_at_once: usize,
    /// The rows that have tasks, in the order in which they lie. Without it, each index of the batch
    /// is a sequence with all of `rows`.
    pub spans: Option<Vec<Span>>,
}

/// Some rows of a sequence, along the batch axis and the token axis.
#[derive(Clone)]
pub struct Span {
    pub sequence: usize,
    pub batch: usize,
    pub rows: Range<usize>,
}

#[derive(Clone)]
pub struct Region {
    pub sequence: usize,
    pub heads: Range<usize>,
    /// Along the token axis.
    pub rows: Range<usize>,
}

impl Region {
    /// Each row's head and index. Heads alternate, so that neighbours see much the same keys.
    pub fn each_row(&self) -> impl Iterator<Item = (usize, usize)> {
        self.rows.clone().flat_map(|row| self.heads.clone().map(move |head| (head, row)))
    }
}

impl Grid {
    pub fn tasks(&self) -> usize {
        let down = |rows: &Range<usize>| rows.len().div_ceil(self.rows_at_once);
        let each_head = match &self.spans {
            Some(spans) => spans.iter().map(|span| down(&span.rows)).sum(),
            None => self.batch * down(&self.rows),
        };
        each_head * (self.heads.len() / self.heads_at_once)
    }

    /// Runs `task` on each region, with its part of each table. A table has a row for each of the grid's.
    pub fn run(&self, tables: &mut [Table], task: impl Fn(&Region, &mut Parts<'_>) + Sync) {
        if self.tasks() == 0 || tables.iter().all(Table::is_empty) {
            return;
        }
        // Late rows see the most keys under a causal mask, so they start first.
        let tasks = self.divide(tables).into_par_iter().rev().with_max_len(1);
        tasks.for_each(|(region, mut parts)| task(&region, &mut parts));
    }

    /// Those of all its tasks.
    pub fn regions(&self) -> Vec<Region> {
        let tasks = if self.tasks() == 0 { Vec::new() } else { self.divide(&mut []) };
        tasks.into_iter().map(|(region, _)| region).collect()
    }

    fn divide<'t>(&self, tables: &'t mut [Table]) -> Vec<(Region, Parts<'t>)> {
        let whole = |batch| Span { sequence: batch, batch, rows: self.rows.clone() };
        let spans = self.spans.clone().unwrap_or_else(|| (0..self.batch).map(whole).collect());
        let (mut tasks, mut pieces) = (Vec::with_capacity(self.tasks()), Vec::new());
        for spans in spans.chunk_by(|a, b| a.batch == b.batch) {
            for first_head in self.heads.clone().step_by(self.heads_at_once) {
                let (heads, first_task) =
                    (first_head..first_head + self.heads_at_once, tasks.len());
                for &Span { sequence, ref rows, .. } in spans {
                    for first in rows.clone().step_by(self.rows_at_once) {
                        let rows = first..rows.end.min(first + self.rows_at_once);
                        let region = Region { sequence, heads: heads.clone(), rows };
                        tasks.push((region, Parts(Vec::new())));
                    }
                }
                for head in heads {
                    let picture = spans[0].batch * self.heads.len() + (head - self.heads.start);
                    let in_table = |row| picture * self.rows.len() + (row - self.rows.start);
                    for (task, (Region { rows, .. }, _)) in (first_task..).zip(&tasks[first_task..])
                    {
                        pieces.push((task, in_table(rows.start)..in_table(rows.end)));
                    }
                }
            }
        }
        let rows = self.batch * self.heads.len() * self.rows.len();
        for table in tables {
            let divided = table.divide(rows, tasks.len(), &pieces);
            tasks.iter_mut().zip(divided).for_each(|((_, parts), part)| parts.0.push(part));
        }
        tasks
    }
}

/// What one task writes.
pub struct Parts<'a>(Vec<Part<'a>>);

impl<'a> Parts<'a> {
    pub fn get(&mut self, name: &str) -> Option<&mut Part<'a>> {
        self.0.iter_mut().find(|part| part.name == name)
    }

    /// Those of a grid with one table.
    pub fn only(&mut self) -> &mut Part<'a> {
        &mut self.0[0]
    }
}
