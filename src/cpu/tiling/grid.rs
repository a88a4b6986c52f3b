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
}

#[derive(Clone)]
pub struct Region {
    pub batch: usize,
    pub heads: Range<usize>,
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
        self.batch
            * (self.heads.len() / self.heads_at_once)
            * self.rows.len().div_ceil(self.rows_at_once)
    }

    /// Runs `task` on each region, with its part of each table. A table has a row for each of the grid's.
    pub fn run(&self, tables: &mut [Table], task: impl Fn(&Region, &mut Parts<'_>) + Sync) {
        if self.tasks() == 0 || tables.iter().all(Table::is_empty) {
            return;
        }
        let (down, across) =
            (self.rows.len().div_ceil(self.rows_at_once), self.heads.len() / self.heads_at_once);
        let mut parts: Vec<_> = (0..self.tasks()).map(|_| Parts(Vec::new())).collect();
        for table in tables {
            let divided = table.divide(
                self.batch * self.heads.len(),
                self.heads_at_once,
                self.rows.len(),
                self.rows_at_once,
            );
            parts.iter_mut().zip(divided).for_each(|(parts, part)| parts.0.push(part));
        }
        // Late rows see the most keys under a causal mask, so they start first.
        parts.into_par_iter().enumerate().rev().with_max_len(1).for_each(|(index, mut parts)| {
            let head = self.heads.start + index / down % across * self.heads_at_once;
            let row = self.rows.start + index % down * self.rows_at_once;
            let region = Region {
                batch: index / down / across,
                heads: head..head + self.heads_at_once,
                rows: row..self.rows.end.min(row + self.rows_at_once),
            };
            task(&region, &mut parts);
        });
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
