//! How every change reaches the device: check it, make room for it, record it, and note it.

use super::KvCache;
use super::fate::Fate;
use super::journal::Lengths;
use super::memory::{Memory, Move};
use crate::error::{Error, Result};
use crate::gpu::device::Job;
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
    /// Takes a padded step's lengths back to the host.
    staging: Option<wgpu::Buffer>,
}

/// The submission that a change went in.
pub struct Sent(Fate, Option<Lengths>);

impl KvCache {
    /// `encoder` is the caller's, if the change goes in one.
    pub(super) fn admit(
        &mut self,
        change: Change,
        is_padded: bool,
        encoder: Option<&CommandEncoder>,
    ) -> Result<Admitted> {
        self.settle();
        if matches!(change, Change::Truncate { tokens: 1.., .. }) {
            self.wait_for_lengths(encoder);
        }
        let seems_full = match self.needs(&change, is_padded, encoder) {
            Ok(needs) => self.must_grow_for(needs),
            Err(error) => matches!(error, Error::Limit { .. }),
        };
        if seems_full && self.journal.may_fall(encoder) {
            self.gpu.wait_until_idle();
            self.settle();
        }
        let needs = self.needs(&change, is_padded, encoder)?;
        let growth = self.must_grow_for(needs);
        let growth = growth.then(|| self.memory.plan_move(&self.gpu, &self.config, needs));

        let config = &self.config;
        let needs_lengths =
            config.window.is_none() || config.capacity.is_some() || config.margin > 0;
        let staging = (is_padded && needs_lengths).then(|| {
            let bytes = 4 * self.config.batch as u64;
            let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
            self.gpu.buffer("a cache's lengths", bytes, usage)
        });
        let (growth, staging) = (growth.transpose()?, staging.transpose()?);
        Ok(Admitted { change, most_pages: needs[1], growth, is_padded, staging })
    }

    /// The pages that the pool needs, and those that one sequence does.
    fn needs(
        &self,
        change: &Change,
        is_padded: bool,
        encoder: Option<&CommandEncoder>,
    ) -> Result<[usize; 2]> {
        let (config, table) = (&self.config, &self.journal.expected);
        // A sequence whose padding starts in an early part may rest across one more page's edge.
        let has_parts = matches!(change, Change::Step { parts, .. } if parts.len() > 1);
        let straddles = is_padded && has_parts && config.window.is_some();
        let spare = self.spare_pages().max(if straddles { config.batch } else { 0 });
        match *change {
            // Only the device can tell how far back it reaches.
            Change::Truncate { sequence, .. }
                if self.journal.is_guessing() && config.keep_heavy.is_none() =>
            {
                config.check_sequence(sequence)?;
            }
            _ => table.check(change, spare)?,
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
        let pool = if self.grows() { table.peak(change) + spare } else { 0 };
        Ok([pool, longest].map(|pages| pages + self.journal.doubt(encoder)))
    }

    /// Fewer tokens can take more pages: a sequence may straddle another page, still have to copy a
    /// shared one, or hold more of its margin. So these are kept free until the lengths are known.
    pub(super) fn spare_pages(&self) -> usize {
        let config = &self.config;
        let for_each = 2 + config.margin.div_ceil(config.page_size);
        if self.journal.awaits_lengths() { config.batch * for_each } else { 0 }
    }

    /// For those of the padded steps in encoders other than this one.
    pub(super) fn wait_for_lengths(&mut self, encoder: Option<&CommandEncoder>) {
        if self.journal.awaits_lengths() && self.journal.may_fall(encoder) {
            self.gpu.wait_until_idle();
            self.settle();
        }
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
        bound.record(encoder);
        let lengths = self.read_lengths(&admitted, encoder);
        if lengths.is_some() {
            bound.sign_copies(encoder);
        }
        self.note(admitted, Sent(self.journal.fate_of(encoder), lengths));
    }

    /// The same into a job. Once that is submitted, [`note`](Self::note) it.
    pub(super) fn record_job(
        &self,
        admitted: &Admitted,
        bound: &Bound,
        job: &mut Job<'_>,
    ) -> Result<Sent> {
        self.moves.iter().chain(&admitted.growth).for_each(|open| job.record(&open.bound.steps));
        job.record_in_parts(bound)?;
        let lengths = self.read_lengths(admitted, &mut job.encoder);
        if lengths.is_none() {
            return Ok(Sent(Fate::certain(), None));
        }
        job.sign_copies();
        job.record(&[]);
        Ok(Sent(Fate::of(&job.encoder), lengths))
    }

    pub(super) fn note(&mut self, admitted: Admitted, Sent(fate, lengths): Sent) {
        if let Some(growth) = admitted.growth {
            self.memory = growth.to.clone();
            self.moves.push(growth);
        }
        for Move { carriers, .. } in &mut self.moves {
            carriers.retain(|other| !other.is_same(&fate));
            carriers.push(fate.clone());
        }
        let appends = matches!(admitted.change, Change::Step { appends: true, .. });
        self.journal.has_guessed |= admitted.is_padded && appends && lengths.is_none();
        self.journal.add(&fate, admitted.change, lengths);
        // A move that is certain need not keep the old memory alive.
        self.settle();
    }

    fn read_lengths(&self, admitted: &Admitted, encoder: &mut CommandEncoder) -> Option<Lengths> {
        let (staging, memory) = (admitted.staging.as_ref()?, self.memory_for(admitted));
        let start = 4 * memory.layout.lengths_at() as u64;
        encoder.copy_buffer_to_buffer(memory.state.buffer(), start, staging, 0, staging.size());
        let lengths = Lengths::default();
        let (to, mapped) = (lengths.clone(), staging.clone());
        encoder.map_buffer_on_submit(staging, wgpu::MapMode::Read, .., move |result| {
            let bytes = result.ok().and_then(|()| mapped.get_mapped_range(..).ok());
            _ = to.set(bytes.map(|bytes| bytemuck::pod_collect_to_vec(&bytes)).unwrap_or_default());
        });
        Some(lengths)
    }
}
