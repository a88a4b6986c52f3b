//! How a cache without a window grows, whichever of the caller's encoders run.

use super::fate::Fate;
use super::slots::Slots;
use super::tally::Lengths;
use super::{COUNTER_BYTES, CacheStep, KvCache};
use crate::error::Result;
use crate::gpu::plan::{Bound, record_signed};
use crate::gpu::tensor::DeviceTensor;
use crate::spec::{Attention, CacheConfig, Inputs};
use wgpu::{BufferUsages, CommandEncoder};

/// Tokens on their way to larger slots, in an encoder that may yet be dropped.
#[derive(Clone, Debug)]
pub struct Move {
    from: Slots,
    to: Slots,
    /// How many of each sequence's slots have yet to move: all, and then none.
    left: DeviceTensor,
    /// The encoders that would make the move.
    carriers: Vec<Fate>,
}

/// What a step may add to the cache.
pub struct Arrivals {
    pub most: Vec<usize>,
    /// Whether only the device knows how many are real.
    pub are_padded: bool,
}

impl Arrivals {
    pub fn of(step: &CacheStep) -> Self {
        let most = vec![step.problem.queries; step.problem.batch()];
        Self { most, are_padded: step.inputs.query_lengths.is_some() }
    }
}

impl KvCache {
    fn slots_needed(&self, arrivals: &Arrivals, encoder: Option<&CommandEncoder>) -> usize {
        let held = self.tally.most(encoder);
        held.iter().zip(&arrivals.most).map(|(held, new)| held + new).max().unwrap_or(0)
    }

    /// If it seems full, the work in flight may show that it is not.
    pub(crate) fn wait_if_that_may_save_growing(
        &self,
        arrivals: &Arrivals,
        encoder: Option<&CommandEncoder>,
    ) {
        if self.tally.may_fall(encoder) && self.slots_needed(arrivals, encoder) > self.slots.count()
        {
            self.gpu.wait_until_idle();
        }
    }

    /// Records what must come before the step, and returns how many signatures that took. After an
    /// error nothing was recorded. `is_certain` says that the library will submit the encoder.
    pub(crate) fn make_room(
        &mut self,
        step: &mut CacheStep,
        encoder: &mut CommandEncoder,
        arrivals: &Arrivals,
        is_certain: bool,
    ) -> Result<u32> {
        if self.config.window.is_some() {
            return Ok(0);
        }
        self.moves.retain_mut(|Move { carriers, .. }| {
            carriers.retain(|fate| fate.has_run() != Some(false));
            carriers.iter().all(|fate| fate.has_run() != Some(true))
        });
        let lacks = |open: &Move| !open.carriers.iter().any(|fate| fate.is_of(encoder));
        let repeats = (self.moves.iter().enumerate().filter(|(_, open)| lacks(open)))
            .map(|(index, open)| Ok((index, self.bind_move(open)?)))
            .collect::<Result<Vec<_>>>()?;
        let needed = self.slots_needed(arrivals, Some(encoder));
        let growth = (needed > self.slots.count()).then(|| self.plan_move(needed)).transpose()?;
        let slots = growth.as_ref().map_or(&self.slots, |growth| &growth.to);
        if &step.keys != slots.k.buffer() {
            *step = self.bind_to(slots, step.problem.clone(), &step.inputs, &step.outputs)?;
        }
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let staging = (arrivals.are_padded && !self.tally.reads_lengths_in(encoder))
            .then(|| self.gpu.buffer("a cache's lengths", self.counters.layout().bytes(), usage))
            .transpose()?;

        let entry = self.tally.entry(encoder, is_certain && staging.is_none());
        for (change, new) in entry.changes.iter_mut().zip(&arrivals.most) {
            change.arrivals += new;
        }
        if repeats.is_empty() && growth.is_none() && staging.is_none() {
            return Ok(0);
        }
        if let Some(staging) = staging {
            entry.lengths =
                Some(read_lengths(&self.counters, self.slots.count(), staging, encoder));
        }
        let ledger = &step.bound.ledger;
        let carry = |open: &mut Move, encoder: &mut CommandEncoder| {
            encoder.clear_buffer(open.left.buffer(), 0, None);
            open.carriers.push(if is_certain { Fate::certain() } else { Fate::of(encoder) });
        };
        let mut signatures = 2;
        // Copies are signed once for each stretch between two passes.
        for (index, bound) in &repeats {
            ledger.sign_copies(encoder);
            record_signed(&bound.steps, ledger, encoder);
            carry(&mut self.moves[*index], encoder);
            signatures += 2;
        }
        if let Some(mut growth) = growth {
            growth.from.copy_to(&growth.to, encoder);
            carry(&mut growth, encoder);
            self.slots = growth.to.clone();
            // A move that is certain need not keep the old slots alive.
            self.moves.extend((!is_certain).then_some(growth));
        }
        ledger.sign_copies(encoder);
        record_signed(&[], ledger, encoder);
        Ok(signatures)
    }

    fn plan_move(&self, needed: usize) -> Result<Move> {
        Ok(Move {
            from: self.slots.clone(),
            to: self.slots.with_room(&self.gpu, &self.config, needed)?,
            left: self.gpu.upload(vec![self.slots.count() as i32; self.config.batch])?,
            carriers: Vec::new(),
        })
    }

    /// A copy cannot depend on whether an earlier one ran, but a step can: this one appends what is
    /// `left` of the old slots, unrotated, to an empty cache on the new ones.
    fn bind_move(&self, Move { from, to, left, .. }: &Move) -> Result<Bound> {
        let mut config = CacheConfig::clone(&self.config).tokens_at_once(from.count());
        config.rope = None;
        let cache = Self::on_slots(&self.gpu, &config, to.clone(), &self.workspace)?;
        let inputs = Inputs::new(from.k.slice(1, 0..0)?, &from.k, &from.v).query_lengths(left);
        let outputs = cache.allocate_outputs(&Attention::new(), &inputs)?;
        Ok(cache.bind(&Attention::new(), &inputs, &outputs)?.bound)
    }
}

/// A copy that the driver drops leaves any number, so none is taken as more than `slots`.
fn read_lengths(
    counters: &DeviceTensor,
    slots: usize,
    staging: wgpu::Buffer,
    encoder: &mut CommandEncoder,
) -> Lengths {
    encoder.copy_buffer_to_buffer(counters.buffer(), 0, &staging, 0, staging.size());
    let lengths = Lengths::default();
    let (to, mapped) = (lengths.clone(), staging.clone());
    encoder.map_buffer_on_submit(&staging, wgpu::MapMode::Read, .., move |result| {
        if let Some(bytes) = result.ok().and_then(|()| mapped.get_mapped_range(..).ok()) {
            let held = |words: &[u8]| bytemuck::pod_read_unaligned::<[u32; 4]>(words)[3] as usize;
            let counts = bytes.chunks_exact(COUNTER_BYTES as usize).map(held);
            _ = to.set(counts.map(|count| count.min(slots)).collect());
        }
    });
    lengths
}
