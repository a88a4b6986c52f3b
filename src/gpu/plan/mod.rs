//! A checked call with its kernel chosen and compiled, waiting for tensors.

mod bind;
mod bound;
mod choice;
mod partial;
mod results;
mod submit;
pub(crate) mod timing;
mod trials;

pub(crate) use bind::Buffers;
pub use bound::Bound;

use crate::error::{Error, Result, each_request};
use crate::gpu::device::{Gpu, Workspace};
use crate::gpu::dispatch::Placed;
use crate::gpu::hardware::Hardware;
use crate::gpu::schedule::{self, Task};
use crate::gpu::shader::Shader;
use crate::gpu::tensor::{DeviceTensor, OutputKind, Outputs, check_apart, check_records};
use crate::spec::{
    Attention, HeadSummary, Inputs, Layout, Output, PassedOver, Problem, Stats, Tensor,
};
use choice::Choice;
use std::sync::Arc;

/// A call, or a batch of them, checked and compiled for given shapes and types.
///
/// Plan once, [`bind`](Self::bind) once for each set of tensors, and
/// [`record`](Bound::record) as often as you like. Planning again for another length is cheap,
/// since pipelines are cached. Lengths that change with every run can live on the device, in
/// [`Inputs::key_lengths`](Inputs::key_lengths()).
///
/// ```
/// use attnscope::{Attention, Gpu, Inputs, Mask, Stats, ndarray::Array4};
///
/// let gpu = Gpu::new()?; // or Gpu::from_wgpu(device, queue)
/// let x = gpu.upload(Array4::<f32>::ones((1, 2, 16, 8)))?; // or DeviceTensor::new(buffer, ..)
/// let inputs = Inputs::new(&x, &x, &x);
///
/// let plan = gpu.plan(&Attention::new().mask(Mask::causal()).stats(Stats::ENTROPY), &inputs)?;
/// let outputs = plan.allocate_outputs()?;
/// let layer = plan.bind(&inputs, &outputs)?;
///
/// let mut encoder = gpu.device().create_command_encoder(&Default::default());
/// layer.record(&mut encoder);
/// gpu.queue().submit([encoder.finish()]); // or just gpu.submit(&layer)
///
/// assert!((plan.read(&outputs)?.entropy()?[[0, 0, 1]] - 2f32.ln()).abs() < 1e-5);
/// # Ok::<(), attnscope::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) gpu: Gpu,
    /// Never empty.
    pub(crate) requests: Vec<Planned>,
    kind: OutputKind,
    /// Whether it gives the final results of partial ones.
    only_merges: bool,
    /// With the optional features that passed their trials.
    hardware: Hardware,
    passed_over: Vec<PassedOver>,
    pub(crate) shaders: Vec<Shader>,
    pub(crate) workspace: Arc<Workspace>,
}

#[derive(Clone, Debug)]
pub(crate) struct Planned {
    pub problem: Problem,
    pub choice: Choice,
    inputs: Inputs<Layout>,
}

impl Gpu {
    /// Checks a call and compiles its kernels. Only the inputs' layouts are looked at.
    pub fn plan(&self, attention: &Attention, inputs: &Inputs<impl AsRef<Layout>>) -> Result<Plan> {
        self.plan_batch(attention, std::slice::from_ref(inputs))
    }

    /// Plans calls of unequal shapes. Those whose tensors share buffers also share dispatches.
    pub fn plan_batch(
        &self,
        attention: &Attention,
        batch: &[Inputs<impl AsRef<Layout>>],
    ) -> Result<Plan> {
        let checked = each_request(batch, |inputs| {
            let layouts = inputs.map(|tensor| tensor.as_ref().clone());
            let mut problem = Problem::new(attention, &layouts)?;
            problem.find_mask_tiles_from_shapes()?;
            Ok((problem, layouts))
        })?;
        let mut plan = Plan::new(self, checked, OutputKind::Results)?;
        plan.compile()?;
        Ok(plan)
    }
}

impl Plan {
    /// The name of the kernel that does the work; for a batch, those of all that do.
    pub fn kernel(&self) -> String {
        let mut names: Vec<_> =
            self.requests.iter().map(|request| request.choice.kernel.to_string()).collect();
        names.sort_unstable();
        names.dedup();
        names.join(", ")
    }

    /// What would have run, had it not failed a known problem on this device. Usually nothing.
    pub fn passed_over(&self) -> &[PassedOver] {
        &self.passed_over
    }

    /// The name and exact text of each shader that runs, on aligned tensors in buffers of their own.
    pub fn wgsl(&self) -> Vec<(String, String)> {
        self.shaders.iter().map(|shader| (shader.source.name().into(), shader.wgsl())).collect()
    }

    /// The types and shapes of the tensors that it writes; for a batch, those of its first call.
    pub fn output_layouts(&self) -> Outputs<Layout> {
        Outputs::of(&self.requests[0].problem, &self.kind)
    }

    /// New tensors for the results; for a batch, those of its first call.
    pub fn allocate_outputs(&self) -> Result<Outputs> {
        Ok(self.gpu.allocate_outputs(&[self.output_layouts()])?.remove(0))
    }

    /// New tensors for the results of each call, packed into few buffers.
    pub fn allocate_batch_outputs(&self) -> Result<Vec<Outputs>> {
        let layouts = self.requests.iter().map(|request| Outputs::of(&request.problem, &self.kind));
        self.gpu.allocate_outputs(&layouts.collect::<Vec<_>>())
    }

    /// Binds tensors of the planned types and shapes, with any strides.
    ///
    /// Inputs and outputs may be ranges of one buffer, but an output may overlap nothing else. A
    /// browser also needs each tensor in such a buffer to lie 256 bytes or more from the next.
    /// Values on the device cannot be checked: lengths are clamped, and a temperature, sink, start
    /// or page that the host would refuse makes its rows NaN.
    pub fn bind(&self, inputs: &Inputs<DeviceTensor>, outputs: &Outputs) -> Result<Bound> {
        self.bind_batch(std::slice::from_ref(inputs), std::slice::from_ref(outputs))
    }

    /// [`bind`](Self::bind) for each call of a batch.
    pub fn bind_batch(
        &self,
        inputs: &[Inputs<DeviceTensor>],
        outputs: &[Outputs],
    ) -> Result<Bound> {
        if self.only_merges {
            return Err(Error::argument("plan", "a finishing one", "`bind_merge` for that"));
        }
        for (name, len) in [("inputs", inputs.len()), ("outputs", outputs.len())] {
            if len != self.requests.len() {
                return Err(Error::argument(
                    name,
                    format!("{len} calls"),
                    format!("the {} planned", self.requests.len()),
                ));
            }
        }
        let mut buffers = Buffers::default();
        let calls: Vec<_> = self.requests.iter().zip(inputs).zip(outputs).collect();
        let tasks = each_request(&calls, |((request, inputs), outputs)| {
            self.gpu.shared.owner.check_all(inputs.iter().chain(outputs.iter()))?;
            request.check(inputs)?;
            outputs.check(&Outputs::of(&request.problem, &self.kind))?;

            let inputs = inputs.map(|tensor| buffers.place(tensor));
            let tiles = request.mask_tiles().map(|words| self.gpu.upload(words)).transpose()?;
            let mask_tiles = tiles.map(|tiles| buffers.place(&tiles));
            Ok(request.task(inputs, outputs.map(|_, tensor| buffers.place(tensor)), mask_tiles))
        })?;
        check_apart(inputs.iter().flat_map(Inputs::iter), outputs.iter().flat_map(Outputs::iter))?;
        let schedule = schedule::lower(&self.hardware, &tasks, &self.kind)?;
        self.gpu.bind(&schedule, &buffers, &self.workspace)
    }

    /// A view of one per-row or per-key statistic in `outputs`: `[B, H, Nq]` or `[B, H, Nk]`.
    pub fn statistic(&self, outputs: &Outputs, statistic: Stats) -> Result<DeviceTensor> {
        let planned = self.request_of(outputs)?.problem.stats();
        for (some, table) in
            [(planned.per_row(), &outputs.stats), (planned.per_key(), &outputs.key_stats)]
        {
            if let (Some(column), Some(table)) =
                (some.named().position(|(known, _)| known == statistic), table)
            {
                return table.column(column, statistic.dtype());
            }
        }
        let expected = format!("one of those planned: {}", planned.per_row() | planned.per_key());
        Err(Error::argument("statistic", statistic, expected))
    }

    /// Copies only [`Stats::HEAD_SUMMARY`] to the host: a few numbers a head.
    #[cfg(not(target_family = "wasm"))]
    pub fn read_head_summaries(&self, outputs: &Outputs) -> Result<Vec<HeadSummary>> {
        pollster::block_on(self.read_head_summaries_async(outputs))
    }

    /// [`read_head_summaries`](Self::read_head_summaries) without blocking. This call takes the copy.
    pub fn read_head_summaries_async(
        &self,
        outputs: &Outputs,
    ) -> impl Future<Output = Result<Vec<HeadSummary>>> + use<> {
        let missing = || {
            Error::argument(
                "head_summary",
                "none",
                "a plan that asks for it with `Attention::stats`",
            )
        };
        let table = self.request_of(outputs).and_then(|_| {
            Ok(self.gpu.download_async(outputs.head_summary.as_ref().ok_or_else(missing)?))
        });
        async move { Ok(HeadSummary::of_each_head(table?.await?.as_array()?)) }
    }

    /// Copies results to the host, after all the work that was submitted before.
    #[cfg(not(target_family = "wasm"))]
    pub fn read(&self, outputs: &Outputs) -> Result<Output> {
        pollster::block_on(self.read_async(outputs))
    }

    /// [`read`](Self::read) without blocking. This call submits the copy, so the future gives the
    /// results of the work submitted so far, however late it is awaited. It borrows nothing.
    pub fn read_async(&self, outputs: &Outputs) -> impl Future<Output = Result<Output>> + use<> {
        self.read_some(outputs, Outputs { saved: None, partial: None, ..outputs.clone() })
    }

    /// [`read_async`](Self::read_async) without `out`, `weights` and the gradients.
    pub fn read_statistics_async(
        &self,
        outputs: &Outputs,
    ) -> impl Future<Output = Result<Output>> + use<> {
        self.read_some(outputs, outputs.statistics())
    }

    fn read_some(
        &self,
        outputs: &Outputs,
        some: Outputs,
    ) -> impl Future<Output = Result<Output>> + use<> {
        let pending = self.request_of(outputs).and_then(|Planned { problem, choice, .. }| {
            let kernel = choice.kernel.to_string();
            self.gpu.start_reading_output(some, problem.stats(), kernel, &self.passed_over)
        });
        async move { pending?.await }
    }

    pub(crate) fn new(
        gpu: &Gpu,
        checked: Vec<(Problem, Inputs<Layout>)>,
        kind: OutputKind,
    ) -> Result<Self> {
        if checked.is_empty() {
            return Err(Error::argument("batch", "no calls", "at least one"));
        }
        let mut passed_over = Vec::new();
        let problems = checked.iter().map(|(problem, _)| problem);
        let hardware = gpu.proven_hardware(problems, &kind, &mut passed_over)?;
        let requests = each_request(&checked, |(problem, inputs)| {
            let choice = gpu.choose(&hardware, problem)?;
            Ok(Planned { problem: problem.clone(), choice, inputs: inputs.clone() })
        })?;
        for failure in requests.iter().flat_map(|request| &request.choice.passed_over) {
            if !passed_over.contains(failure) {
                passed_over.push(failure.clone());
            }
        }
        Ok(Self {
            gpu: gpu.clone(),
            requests,
            kind,
            only_merges: false,
            hardware,
            passed_over,
            shaders: Vec::new(),
            workspace: Arc::default(),
        })
    }

    /// Finds the shaders by scheduling the calls on imaginary buffers.
    fn compile(&mut self) -> Result<()> {
        let place = |buffer, layout: &Layout| Placed { buffer, offset: 0, layout: layout.clone() };
        let tasks = self.requests.iter().map(|request| {
            let outputs =
                Outputs::of(&request.problem, &self.kind).map(|_, layout| place(1, layout));
            let mask_tiles = request.mask_tiles().map(|words| place(2, &words.layout()));
            request.task(request.inputs.map(|layout| place(0, layout)), outputs, mask_tiles)
        });
        let schedule = schedule::lower(&self.hardware, &tasks.collect::<Vec<_>>(), &self.kind)?;
        for step in schedule.steps {
            if !self.shaders.contains(&step.shader) {
                self.shaders.push(step.shader);
            }
        }
        self.shaders
            .iter()
            .chain(&schedule.spares)
            .try_for_each(|shader| self.gpu.pipeline(shader).map(drop))
    }

    fn request_of(&self, outputs: &Outputs) -> Result<&Planned> {
        let check = |request: &Planned| outputs.check(&Outputs::of(&request.problem, &self.kind));
        let request = self
            .requests
            .iter()
            .find(|request| check(request).is_ok())
            .unwrap_or(&self.requests[0]);
        check(request).map(|()| request)
    }
}

impl Planned {
    fn task(
        &self,
        inputs: Inputs<Placed>,
        outputs: Outputs<Placed>,
        mask_tiles: Option<Placed>,
    ) -> Task<'_> {
        Task { mask_tiles, ..self.choice.task(&self.problem, inputs, outputs) }
    }

    /// The table of the mask function's tiles, if the host has one.
    fn mask_tiles(&self) -> Option<Tensor<'_>> {
        let tiles = self.problem.mask_tiles.as_ref()?;
        let words = ndarray::aview1(bytemuck::cast_slice::<_, i32>(tiles.words()));
        Some(words.into_shape_with_order(tiles.grid().shape()).expect("its own shape").into())
    }

    fn check(&self, inputs: &Inputs<DeviceTensor>) -> Result<()> {
        let given = inputs.map(|tensor| tensor.layout().clone());
        let mut names = given.iter().chain(self.inputs.iter()).map(|(name, _)| name);
        names.try_for_each(|name| {
            Layout::require_like(name, given.get(name), self.inputs.get(name))
        })?;
        check_records("saved", inputs.saved.as_ref())
    }
}
