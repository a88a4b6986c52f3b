//! Divides a call into tasks, and its results into the parts that each task writes.
//!
//! A grid's division depends on shapes alone, so results do not depend on the number of threads.

use crate::cpu::memory::{Extent, Part, Table};
use crate::cpu::simd::Upcoming;
use crate::cpu::threads::share;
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
    /// Roughly the multiply-adds of all its tasks. It decides only how many threads take part.
    pub work: f64,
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
        let each_head = match &self.spans {
            Some(spans) => spans.iter().map(|span| self.tasks_down(&span.rows)).sum(),
            None => self.batch * self.tasks_down(&self.rows),
        };
        each_head * self.tasks_across()
    }

    /// Runs `task` on each region, with its part of each table. A table has a row for each of the grid's.
    pub fn run(&self, tables: &mut [Table], task: impl Fn(&Region, &mut Parts<'_>) + Sync) {
        self.run_looking_ahead(tables, |region, _, parts| task(region, parts));
    }

    /// The same, and `task` is also given the region that its thread is likely to take next.
    pub fn run_looking_ahead(
        &self,
        tables: &mut [Table],
        task: impl Fn(&Region, Option<&Region>, &mut Parts<'_>) + Sync,
    ) {
        let tasks = self.tasks();
        if tasks == 0 || !self.covers_every_row() {
            tables.iter_mut().for_each(Table::fill_now);
        }
        if tasks == 0 || tables.iter().all(Table::is_empty) {
            return;
        }
        let (locate, rows) = (self.locator(), self.batch * self.heads.len() * self.rows.len());
        let lent = Vec::from_iter(tables.iter_mut().map(|table| table.lend(rows)));
        share(tasks, self.work, |own| {
            let mut parts = Parts(Vec::with_capacity(lent.len()));
            let places = (own.start..tasks).map(&locate);
            let mut places = places.map(|(batch, x)| (self.extent(batch, &x), x)).peekable();
            for _ in own {
                let (extent, region) = places.next().expect("there is one for each task");
                parts.0.clear();
                // SAFETY: each task runs once, and no two tasks' regions overlap.
                parts.0.extend(lent.iter().map(|table| unsafe { table.part(extent) }));
                let next = places.peek();
                Upcoming::with(|upcoming| {
                    upcoming.clear();
                    next.iter().for_each(|(next, _)| lent[0].will_be_filled(*next, upcoming));
                });
                task(&region, next.map(|(_, region)| region), &mut parts);
            }
        });
        // SAFETY: a table is still unfilled only if the tasks cover every row, and each has had its part.
        tables.iter_mut().for_each(|table| unsafe { table.assume_filled() });
    }

    /// The locator makes sure that no two spans overlap.
    fn covers_every_row(&self) -> bool {
        let in_spans = |spans: &Vec<Span>| spans.iter().map(|span| span.rows.len()).sum::<usize>();
        self.heads.len().is_multiple_of(self.heads_at_once)
            && self.spans.iter().all(|spans| in_spans(spans) == self.batch * self.rows.len())
    }

    /// Those of all its tasks.
    pub fn regions(&self) -> Vec<Region> {
        (0..self.tasks()).map(self.locator()).map(|(_, region)| region).collect()
    }

    fn tasks_down(&self, rows: &Range<usize>) -> usize {
        rows.len().div_ceil(self.rows_at_once)
    }

    fn tasks_across(&self) -> usize {
        self.heads.len() / self.heads_at_once
    }

    /// Finds a task's index along the batch axis, and its region. Tasks go by span, heads and rows.
    fn locator(&self) -> impl Fn(usize) -> (usize, Region) + Sync {
        let (mut firsts, mut tasks, mut passed) = (Vec::new(), 0, (0, 0));
        for Span { batch, rows, .. } in self.spans.iter().flatten() {
            firsts.push(tasks);
            tasks += self.tasks_down(rows) * self.tasks_across();
            if !rows.is_empty() {
                let is_inside = self.rows.start <= rows.start && rows.end <= self.rows.end;
                assert!(is_inside && passed <= (*batch, rows.start), "spans must not overlap");
                passed = (*batch, rows.end);
            }
        }
        move |task| {
            let (Span { sequence, batch, rows }, own) = match &self.spans {
                Some(spans) => {
                    let index = firsts.partition_point(|&first| first <= task) - 1;
                    (spans[index].clone(), task - firsts[index])
                }
                None => {
                    let each = self.tasks_down(&self.rows) * self.tasks_across();
                    let batch = task / each;
                    (Span { sequence: batch, batch, rows: self.rows.clone() }, task % each)
                }
            };
            let down = self.tasks_down(&rows);
            let head = self.heads.start + own / down * self.heads_at_once;
            // Late rows see the most keys under a causal mask, so they start first.
            let first = rows.start + (down - 1 - own % down) * self.rows_at_once;
            let rows = first..rows.end.min(first + self.rows_at_once);
            (batch, Region { sequence, heads: head..head + self.heads_at_once, rows })
        }
    }

    fn extent(&self, batch: usize, Region { heads, rows, .. }: &Region) -> Extent {
        let head = batch * self.heads.len() + (heads.start - self.heads.start);
        let first = head * self.rows.len() + (rows.start - self.rows.start);
        Extent { first, rows: rows.len(), heads: heads.len(), head_stride: self.rows.len() }
    }
}

/// What one task writes.
pub struct Parts<'a>(Vec<Part<'a>>);

impl<'a> Parts<'a> {
    pub fn get(&mut self, name: &str) -> Option<&mut Part<'a>> {
        self.0.iter_mut().find(|part| part.name() == name)
    }

    pub fn each(&mut self) -> impl Iterator<Item = &mut Part<'a>> {
        self.0.iter_mut()
    }

    /// Those of a grid with one table.
    pub fn only(&mut self) -> &mut Part<'a> {
        &mut self.0[0]
    }
}
