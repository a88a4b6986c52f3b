//! A chunk's tensors, bound to a cache.

use super::KvCache;
use super::memory::Memory;
use crate::error::{Error, Result};
use crate::gpu::device::{Gpu, Workspace};
use crate::gpu::kernels::Kernel;
use crate::gpu::plan::{Bound, Buffers};
use crate::gpu::schedule::{self, cache::Form};
use crate::gpu::tensor::{DeviceTensor, OutputKind, Outputs};
use crate::spec::{Chunk, DType, Inputs, Layout, Output, Packing, PassedOver, Step};
use std::sync::Arc;

/// Shorter sequences all get one schedule.
const FEWEST_KEYS: usize = 256;
/// Past this many queries a sequence, every device has the same kernel.
const MANY_QUERIES: usize = 64;

/// A chunk's tensors bound to a [`KvCache`], ready to record any number of times.
#[derive(Debug)]
pub struct CacheStep {
    pub(super) tensors: StepTensors,
    pub(super) binding: Binding,
    /// That of the cache that it belongs to.
    pub(super) identity: Arc<()>,
}

#[derive(Debug)]
pub(super) struct StepTensors {
    pub chunk: Chunk,
    pub inputs: Inputs<DeviceTensor>,
    pub outputs: Outputs,
}

/// It is made again when the cache moves, or when its sequences need another form.
#[derive(Debug)]
pub(super) struct Binding {
    pub bound: Bound,
    pub kernel: Kernel,
    pub passed_over: Vec<PassedOver>,
    form: Form,
    state: wgpu::Buffer,
    /// Packed sequences' starts and numbers, on the host and on the device.
    list: Option<(Vec<i32>, DeviceTensor)>,
}

impl Outputs<Layout> {
    /// `per_key` gives the shape of a per-key result that has so many heads.
    pub(super) fn of_chunk(chunk: &Chunk, per_key: impl Fn(usize) -> Vec<usize>) -> Self {
        let problem = &chunk.problem;
        let mut layouts = Self::of(problem, &OutputKind::Results);
        if layouts.key_stats.is_some() {
            let statistics = problem.stats().per_key().names().count();
            let shape = [per_key(problem.heads), vec![statistics]].concat();
            layouts.key_stats = Some(Layout::new(DType::F32, &shape));
            layouts.key_tokens = Some(Layout::new(DType::I32, &per_key(problem.kv_heads)));
        }
        layouts
    }
}

impl KvCache {
    /// Sizes are rounded up to powers of two, so that few steps need a new schedule.
    pub(super) fn form(&self, tensors: &StepTensors, step: &Step, most_pages: usize) -> Form {
        let config = &self.config;
        let packing = step.is_packed.then(|| {
            let listed =
                tensors.outputs.key_tokens.as_ref().map(|tokens| match tokens.layout().shape() {
                    &[sequences, _, _] => sequences,
                    _ => 1,
                });
            let with_rows = || step.arrivals.iter().filter(|arrival| !arrival.rows.is_empty());
            let rows: usize = with_rows().map(|arrival| arrival.rows.len()).sum();
            let typical = rows.div_ceil(with_rows().count().max(1));
            Packing {
                sequences: listed
                    .unwrap_or(step.arrivals.len().next_power_of_two().min(config.batch)),
                typical_queries: typical.next_power_of_two().min(MANY_QUERIES),
            }
        });
        let arrivals = tensors.chunk.problem.queries.min(config.tokens_at_once);
        let pages = config.most_pages_with(arrivals).unwrap_or_else(|| {
            most_pages.max(FEWEST_KEYS.div_ceil(config.page_size)).next_power_of_two()
        });
        Form { packing, pages: pages.min(config.capacity_pages().unwrap_or(pages)) }
    }

    /// Makes the step's binding fit, if it does not. After an error it is as it was.
    pub(super) fn rebind(
        &self,
        bound: &mut CacheStep,
        memory: &Memory,
        step: &Step,
        form: Form,
    ) -> Result<()> {
        let CacheStep { tensors, binding, .. } = bound;
        if (form, memory.state.buffer()) != (binding.form, &binding.state) {
            *binding = self.bind_to(memory, tensors, step, form, &self.workspace)?;
        } else if let (Some(wanted), Some((list, on_device))) =
            (list_of(step, form), &mut binding.list)
            && wanted != *list
        {
            // Earlier steps that have yet to run still need the old list.
            let uploaded = self.gpu.upload(&wanted[..])?;
            binding.bound = binding.bound.replacing(on_device.buffer(), uploaded.buffer())?;
            (*list, *on_device) = (wanted, uploaded);
        }
        Ok(())
    }

    pub(super) fn bind_to(
        &self,
        memory: &Memory,
        StepTensors { chunk, inputs, outputs }: &StepTensors,
        step: &Step,
        form: Form,
        workspace: &Workspace,
    ) -> Result<Binding> {
        let (gpu, config) = (&self.gpu, &self.config);
        let rows = chunk.parts(config).first().map_or(0, |part| part.len());
        let (part, mut passed_over) = (form.problem(config, chunk, rows), Vec::new());
        let hardware = gpu.proven_hardware([&part], &OutputKind::Results, &mut passed_over)?;
        let choice = gpu.choose(&hardware, &part)?;
        passed_over.extend_from_slice(&choice.passed_over);
        let upload =
            |list: Vec<i32>| gpu.upload(&list[..]).map(|uploaded| (list.clone(), uploaded));
        let list = list_of(step, form).map(upload).transpose()?;

        let mut buffers = Buffers::default();
        let placed = memory.place(config, &mut buffers);
        let inputs = inputs.map(|tensor| buffers.place(tensor));
        let task =
            choice.task(&chunk.problem, inputs, outputs.map(|_, tensor| buffers.place(tensor)));
        let placed_list = list.as_ref().map(|(_, uploaded)| buffers.place(uploaded));
        let schedule =
            schedule::cache::lower(&hardware, &placed, (chunk, form), &task, placed_list.as_ref())?;
        let bound = gpu.bind(&schedule, &buffers, workspace)?;
        let state = memory.state.buffer().clone();
        Ok(Binding { bound, kernel: choice.kernel, passed_over, form, state, list })
    }

    pub(super) fn check_key_columns(&self, tensors: &StepTensors, step: &Step) -> Result<()> {
        let Some(tokens) = &tensors.outputs.key_tokens else { return Ok(()) };
        let needed = self.journal.expected.key_columns(step);
        if tokens.layout().shape().last() < Some(&needed) {
            let expected = format!("{needed} columns by now, so allocate the outputs again");
            return Err(Error::argument("key_tokens", tokens.layout(), expected));
        }
        Ok(())
    }
}

/// As `advance.wgsl` reads it. Entries past the step's own name no sequence.
fn list_of(step: &Step, form: Form) -> Option<Vec<i32>> {
    let (count, arrivals) = (form.packing?.sequences, &step.arrivals);
    let end = arrivals.last().map_or(0, |last| last.rows.end);
    let starts =
        (0..=count).map(|index| arrivals.get(index).map_or(end, |one| one.rows.start) as i32);
    let sequences =
        (0..count).map(|index| arrivals.get(index).map_or(-1, |one| one.sequence as i32));
    Some(starts.chain(sequences).collect())
}

impl CacheStep {
    /// The name of the kernel that attends.
    pub fn kernel(&self) -> String {
        self.binding.kernel.to_string()
    }

    /// How many dispatches it records.
    pub fn dispatches(&self) -> usize {
        self.binding.bound.steps()
    }

    /// Device memory that it uses beyond its tensors and the cache. Most of it is scratch memory
    /// that all the caches of a [`Gpu`] share.
    pub fn extra_bytes(&self) -> u64 {
        self.binding.bound.extra_bytes()
    }

    /// How many submissions [`KvCache::submit`] makes of it.
    pub fn submissions(&self) -> usize {
        self.binding.bound.submissions().len()
    }

    /// Copies its outputs to the host, after all the work that was submitted before.
    #[cfg(not(target_family = "wasm"))]
    pub fn read(&self) -> Result<Output> {
        pollster::block_on(self.read_async())
    }

    /// [`read`](Self::read) without blocking. This call submits the copy, so the future gives the
    /// results of the last step submitted, however late it is awaited. It borrows nothing.
    pub fn read_async(&self) -> impl Future<Output = Result<Output>> + use<> {
        self.read_some(self.tensors.outputs.clone())
    }

    /// [`read_async`](Self::read_async) without `out`.
    pub fn read_statistics_async(&self) -> impl Future<Output = Result<Output>> + use<> {
        self.read_some(self.tensors.outputs.statistics())
    }

    fn read_some(&self, some: Outputs) -> impl Future<Output = Result<Output>> + use<> {
        let (gpu, stats): (&Gpu, _) = (&self.binding.bound.gpu, self.tensors.chunk.problem.stats());
        let pending =
            gpu.start_reading_output(some, stats, self.kernel(), &self.binding.passed_over);
        async move { pending?.await }
    }
}
