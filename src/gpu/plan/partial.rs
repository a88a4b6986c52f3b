//! Results over part of the keys, and their merging, on the device.

use super::{Bound, Buffers, Plan};
use crate::error::{Error, Result};
use crate::gpu::device::Gpu;
use crate::gpu::schedule;
use crate::gpu::tensor::{DeviceTensor, OutputKind, Outputs, check_apart, check_records};
use crate::spec::{Attention, Inputs, Layout, Problem};

impl Gpu {
    /// Plans attention over a shard, as [`Attention::partial`] describes it. The plan writes only
    /// [`Outputs::partial`], for [`Plan::bind_merge`] to join with others.
    ///
    /// ```
    /// use attnscope::{Attention, Gpu, Inputs, ndarray::{Array2, array}};
    ///
    /// let (gpu, attention) = (Gpu::new()?, Attention::new());
    /// let (q, k) = (gpu.upload(Array2::<f32>::zeros((1, 4)))?, gpu.upload(Array2::<f32>::zeros((3, 4)))?);
    /// let v = gpu.upload(array![[1.0f32], [2.0], [6.0]])?;
    /// let mut encoder = gpu.device().create_command_encoder(&Default::default());
    /// let (mut plans, mut partials) = (Vec::new(), Vec::new());
    /// for keys in [0..2, 2..3] {
    ///     let inputs = Inputs::new(&q, k.slice(0, keys.clone())?, v.slice(0, keys.clone())?);
    ///     let plan = gpu.plan_partial(&attention, &inputs, keys.start, 3)?;
    ///     let outputs = plan.allocate_outputs()?;
    ///     plan.bind(&inputs, &outputs)?.record(&mut encoder);
    ///     partials.extend(outputs.partial);
    ///     plans.push(plan);
    /// }
    /// let finishing = plans[0].finishing()?;
    /// let outputs = finishing.allocate_outputs()?;
    /// finishing.bind_merge(&partials, None, &outputs)?.record(&mut encoder);
    /// gpu.queue().submit([encoder.finish()]);
    /// assert!((finishing.read(&outputs)?.out::<f32>()?[[0, 0]] - 3.0).abs() < 1e-5);
    /// # Ok::<(), attnscope::Error>(())
    /// ```
    pub fn plan_partial(
        &self,
        attention: &Attention,
        inputs: &Inputs<impl AsRef<Layout>>,
        first_key: usize,
        total_keys: usize,
    ) -> Result<Plan> {
        let layouts = inputs.map(|tensor| tensor.as_ref().clone());
        let problem = Problem::shard(attention, &layouts, first_key, total_keys)?;
        let mut plan = Plan::new(self, vec![(problem, layouts)], OutputKind::Records)?;
        plan.compile()?;
        Ok(plan)
    }
}

impl Plan {
    /// For a plan from [`Gpu::plan_partial`], the plan whose outputs are the final results. Only
    /// [`bind_merge`](Self::bind_merge) binds it.
    pub fn finishing(&self) -> Result<Self> {
        self.require_partial()?;
        Ok(Self { kind: OutputKind::Results, only_merges: true, ..self.clone() })
    }

    /// Binds the merging of partial results into this plan's outputs. For a plan from
    /// [`Gpu::plan_partial`] that is another partial result, and for its
    /// [`finishing`](Self::finishing) plan the final ones, with the `sink` if the call has one.
    ///
    /// Each of `partials` has the shape of [`Outputs::partial`], and may be a view. They must come
    /// from calls with the same statistics and temperature, over keys that don't overlap. Unlike
    /// [`merge`](crate::merge), this cannot check that, and so the calls may differ in their masks
    /// and in how they group the rows.
    pub fn bind_merge(
        &self,
        partials: &[DeviceTensor],
        sink: Option<&DeviceTensor>,
        outputs: &Outputs,
    ) -> Result<Bound> {
        self.require_partial()?;
        let request = &self.requests[0];
        if partials.is_empty() {
            return Err(Error::argument("partials", "none", "at least one"));
        }
        for partial in partials {
            let wanted = request.problem.record_layout();
            Layout::require_like("partials", Some(partial.layout()), Some(&wanted))?;
            check_records("partials", Some(partial))?;
        }
        let wanted = request.inputs.sink.as_ref().filter(|_| self.only_merges);
        Layout::require_like("sink", sink.map(DeviceTensor::layout), wanted)?;
        outputs.check(&self.output_layouts())?;
        let read = || {
            let partials = partials.iter().map(|partial| ("partials", partial));
            partials.chain(sink.map(|sink| ("sink", sink)))
        };
        self.gpu.shared.owner.check_all(read().chain(outputs.iter()))?;
        check_apart(read(), outputs.iter())?;

        let mut buffers = Buffers::default();
        let partials = Vec::from_iter(partials.iter().map(|partial| buffers.place(partial)));
        let inputs = Inputs { sink: sink.map(|sink| buffers.place(sink)), ..Inputs::default() };
        let outputs = outputs.map(|_, tensor| buffers.place(tensor));
        let problem = &request.problem;
        let schedule =
            schedule::lower_merge(&self.hardware, problem, &partials, &inputs, &outputs)?;
        self.gpu.bind(&schedule, &buffers, &self.workspace)
    }

    fn require_partial(&self) -> Result<()> {
        if self.kind == OutputKind::Records || self.only_merges {
            return Ok(());
        }
        Err(Error::argument("plan", "that of a whole call", "one from `Gpu::plan_partial`"))
    }
}
