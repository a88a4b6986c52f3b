//! How every change reaches the device: check it, make room for it, record it, and note it.

use super::KvCache;
use super::fate::Fate;
use super::journal::Extents;
use super::memory::{Memory, Move};
use crate::error::{Error, Result};
use crate::gpu::device::Job;
use crate::gpu::kernels::common::StateLayout;
use crate::gpu::plan::Bound;
use crate::paging::Change;
use wgpu::{BufferUsages, CommandEncoder};

/// A change that has passed its checks, with what must come before it. Nothing is recorded yet.
pub struct Admitted {
    change: Change,
    /// The most that any sequence which it changes may then have.
    pub most_pages: usize,
    growth: Option<Move>,
    is_padded: bool,
    /// Takes the extents back to the host, where padding has left them in doubt.
    staging: Option<wgpu::Buffer>,
}

/// The submission that a change went in.
pub struct Sent(Fate, Option<Extents>);

impl KvCache {
    /// `encoder` is the caller's, if the change goes in one.
    pub(super) fn admit(
        &mut self,
        change: Change,
        is_padded: bool,
        encoder: Option<&CommandEncoder>,
    ) -> Result<Admitted> {
        self.settle();
        let seems_full = match self.needs(&change, encoder) {
            Ok(needs) => self.must_grow_for(needs),
            Err(error) => matches!(error, Error::Limit { .. }),
        };
        if seems_full && self.journal.may_fall(encoder) {
            self.gpu.wait_until_idle();
            self.settle();
        }
        let needs = self.needs(&change, encoder)?;
        let growth = self.must_grow_for(needs);
        let growth = growth.then(|| self.memory.plan_move(&self.gpu, &self.config, needs));

        let can_fill = self.config.window.is_none() || self.config.capacity.is_some();
        let is_read = encoder.is_some_and(|encoder| self.journal.has_reading_in(encoder));
        let staging = (is_padded && can_fill && !is_read).then(|| {
            let bytes = 4 * self.memory.layout.sequences(0..self.config.batch).len() as u64;
            let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
            self.gpu.buffer("a cache's lengths", bytes, usage)
        });
        let (growth, staging) = (growth.transpose()?, staging.transpose()?);
        Ok(Admitted { change, most_pages: needs[1], growth, is_padded, staging })
    }

    /// The pages that the pool needs, and those that one sequence does.
    fn needs(&self, change: &Change, encoder: Option<&CommandEncoder>) -> Result<[usize; 2]> {
        let (config, table) = (&self.config, &self.journal.expected);
        match *change {
            // Only the device can tell how far back it reaches.
            Change::Truncate { sequence, .. }
                if self.journal.has_guessed && config.keep_heavy.is_none() =>
            {
                config.check_sequence(sequence)?;
            }
            _ => table.check(change)?,
        }
        let longest = match change {
            Change::Step { parts, .. } => {
                let slots = |(index, &(sequence, _)): (usize, &(usize, usize))| {
                    let arrivals: usize = parts.iter().map(|part| part[index].1).sum();
                    table.extent(sequence).slots(config) + arrivals
                };
                let most =
                    parts.first().and_then(|first| first.iter().enumerate().map(slots).max());
                most.unwrap_or(0).div_ceil(config.page_size)
            }
            Change::Resume { extent, .. } => extent.pages(config),
            Change::Fork { .. } | Change::Truncate { .. } => return Ok([0; 2]),
        };
        let pool = if self.grows() { table.peak(change) } else { 0 };
        Ok([pool, longest].map(|pages| pages + self.journal.doubt(encoder)))
    }

    fn grows(&self) -> bool {
        self.config.window.or(self.config.capacity).is_none()
    }

    fn must_grow_for(&self, [pool_pages, table_width]: [usize; 2]) -> bool {
        let layout = self.memory.layout;
        self.grows() && (pool_pages > layout.pool_pages || table_width > layout.table_width)
    }

    pub(super) fn settle(&mut self) {
        self.journal.settle();
        self.moves.retain_mut(|Move { carriers, .. }| {
            carriers.retain(|fate| fate.has_run() != Some(false));
            carriers.iter().all(|fate| fate.has_run() != Some(true))
        });
    }

    /// Where the change must be made.
    pub(super) fn memory_for<'a>(&'a self, admitted: &'a Admitted) -> &'a Memory {
        admitted.growth.as_ref().map_or(&self.memory, |growth| &growth.to)
    }

    /// Records the change, which `bound` makes, into the caller's encoder.
    pub(super) fn record_change(
        &mut self,
        admitted: Admitted,
        bound: &Bound,
        encoder: &mut CommandEncoder,
    ) {
        let is_missing = |open: &&Move| !open.carriers.iter().any(|fate| fate.is_of(encoder));
        let moves = Vec::from_iter(self.moves.iter().chain(&admitted.growth).filter(is_missing));
        moves.into_iter().for_each(|open| open.bound.record(encoder));
        let reading = self.read_extents(&admitted, encoder);
        if reading.is_some() {
            bound.ledger.sign_copies(encoder);
            bound.ledger.expect_from(encoder);
        }
        bound.record(encoder);
        self.note(admitted, Sent(self.journal.fate_of(encoder), reading));
    }

    /// Records what must come before the change into a job. Once that is submitted, [`note`](Self::note) it.
    pub(super) fn start_job(&self, admitted: &Admitted, job: &mut Job<'_>) -> Sent {
        self.moves.iter().chain(&admitted.growth).for_each(|open| job.record(&open.bound.steps));
        let reading = self.read_extents(admitted, &mut job.encoder);
        if reading.is_none() {
            return Sent(Fate::certain(), None);
        }
        job.sign_copies();
        Sent(Fate::of(&job.encoder), reading)
    }

    pub(super) fn note(&mut self, admitted: Admitted, Sent(fate, reading): Sent) {
        if let Some(growth) = admitted.growth {
            self.memory = growth.to.clone();
            self.moves.push(growth);
        }
        for Move { carriers, .. } in &mut self.moves {
            carriers.retain(|other| !other.is_same(&fate));
            carriers.push(fate.clone());
        }
        self.journal.has_guessed |= admitted.is_padded;
        self.journal.add(&fate, reading, admitted.change);
        // A move that is certain need not keep the old memory alive.
        self.settle();
    }

    fn read_extents(&self, admitted: &Admitted, encoder: &mut CommandEncoder) -> Option<Extents> {
        let (staging, memory) = (admitted.staging.as_ref()?, self.memory_for(admitted));
        let start = 4 * memory.layout.sequences(0..0).start as u64;
        encoder.copy_buffer_to_buffer(memory.state.buffer(), start, staging, 0, staging.size());
        let extents = Extents::default();
        let (to, mapped) = (extents.clone(), staging.clone());
        encoder.map_buffer_on_submit(staging, wgpu::MapMode::Read, .., move |result| {
            if let Some(bytes) = result.ok().and_then(|()| mapped.get_mapped_range(..).ok()) {
                _ = to.set(StateLayout::extents(&bytemuck::pod_collect_to_vec(&bytes)).collect());
            }
        });
        Some(extents)
    }
}
