//! Orders dispatches into steps, and hands out scratch memory.
//!
//! Work arrives as chains, in which each dispatch needs the one before. Chains in one wave are
//! independent, so all their first dispatches run, then all their second ones, and so on. That
//! lets the requests of a batch share dispatches. Scratch memory is reused from wave to wave.

use super::fit::{fitted, fitted_even_if_empty};
use super::step::Step;
use crate::error::Result;
use crate::gpu::dispatch::{Block, BufferId, Dispatch, Intermediate, Operand};
use crate::gpu::hardware::Hardware;
use crate::gpu::shader::Shader;

pub struct Queue<'a> {
    pub hardware: &'a Hardware,
    batched: bool,
    stages: Vec<Vec<Step>>,
    in_use: [u64; 2],
    packed_bytes: u64,
    intermediate_bytes: [u64; 7],
    schedule: Schedule,
}

#[derive(Default)]
pub struct Schedule {
    pub steps: Vec<Step>,
    /// Shaders that the same call would need at another length.
    pub spares: Vec<Shader>,
}

impl<'a> Queue<'a> {
    pub fn new(hardware: &'a Hardware, batched: bool) -> Self {
        let schedule = Schedule::default();
        Self {
            hardware,
            batched,
            stages: Vec::new(),
            in_use: [0; 2],
            packed_bytes: 0,
            intermediate_bytes: [0; 7],
            schedule,
        }
    }

    pub fn has_room_for(&self, bytes: [u64; 2]) -> bool {
        bytes.into_iter().zip(self.hardware.scratch_bytes()).all(|(bytes, room)| bytes <= room)
    }

    /// Where the next chain's scratch memory starts, in each buffer.
    pub fn reserve(&mut self, bytes: [u64; 2]) -> [u64; 2] {
        if !self.has_room_for([0, 1].map(|buffer| self.in_use[buffer] + bytes[buffer])) {
            self.end_wave();
        }
        let starts = self.in_use;
        self.in_use = [0, 1].map(|buffer| starts[buffer] + bytes[buffer]);
        starts
    }

    /// A place in the packed inputs, which is kept to the end.
    pub fn reserve_packed(&mut self, name: &str, shape: [usize; 4]) -> Result<Operand> {
        let place = Operand::dense(BufferId::PackedInputs, self.packed_bytes, shape);
        self.packed_bytes += place.bytes();
        self.hardware.check_binding(format_args!("`{name}`"), self.packed_bytes)?;
        Ok(place)
    }

    /// A place that is kept to the end.
    pub fn reserve_intermediate(&mut self, kind: Intermediate, shape: [usize; 4]) -> Operand {
        let bytes = &mut self.intermediate_bytes[kind as usize];
        let place = Operand::dense(BufferId::Intermediate(kind), *bytes, shape);
        *bytes += place.bytes();
        place
    }

    pub fn push(&mut self, chain: impl IntoIterator<Item = Dispatch>) {
        for (stage, dispatch) in chain.into_iter().enumerate() {
            if stage == self.stages.len() {
                self.stages.push(Vec::new());
            }
            let mut step = Step::new(dispatch, self.hardware, self.batched);
            // Older steps are full, or bind other buffers.
            let mut recent = self.stages[stage].iter_mut().rev().take(8);
            if !recent.any(|other| other.absorb(&mut step, self.hardware)) {
                self.stages[stage].push(step);
            }
        }
    }

    /// Runs a kernel that takes whole rows, on parts of the block if the whole is too large to bind.
    pub fn push_fitted(
        &mut self,
        block: &Block,
        dispatch: impl Fn(&Block) -> Dispatch,
    ) -> Result<()> {
        fitted(self.hardware, block, dispatch)?
            .into_iter()
            .for_each(|dispatch| self.push([dispatch]));
        Ok(())
    }

    /// The same, for a kernel that has work even with no rows.
    pub fn push_fitted_even_if_empty(
        &mut self,
        block: &Block,
        dispatch: impl Fn(&Block) -> Dispatch,
    ) -> Result<()> {
        let all = fitted_even_if_empty(self.hardware, block, dispatch)?;
        all.into_iter().for_each(|dispatch| self.push([dispatch]));
        Ok(())
    }

    /// Has the dispatch's shader compiled with the others, and does not run it.
    pub fn keep_ready(&mut self, dispatch: Dispatch) {
        let shader = Step::new(dispatch, self.hardware, self.batched).shader;
        if !self.schedule.spares.contains(&shader) {
            self.schedule.spares.push(shader);
        }
    }

    /// Whatever is pushed next runs after all that came before.
    pub fn end_wave(&mut self) {
        self.schedule.steps.extend(self.stages.drain(..).flatten());
        self.in_use = [0; 2];
    }

    pub fn finish(mut self) -> Schedule {
        self.end_wave();
        self.schedule
    }
}
