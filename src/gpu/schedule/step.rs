//! Turns dispatches on operands into steps over buffer ranges, joining those that can share one.

use crate::gpu::dispatch::{Arguments, BufferId, Dispatch, Operand, TensorArgument, Work};
use crate::gpu::hardware::Hardware;
use crate::gpu::shader::{Access, Binding, Params, Shader, Words};
use crate::spec::DType;
use std::ops::Range;
use wgpu::Features;

type BufferRange = (BufferId, Range<u64>);

/// One `dispatch_workgroups`, with all that it binds.
pub struct Step {
    pub shader: Shader,
    /// In the order of the shader's bindings.
    pub ranges: Vec<BufferRange>,
    pub groups: u32,
    pub work: Work,
    segments: Vec<(Params, Vec<TensorArgument>)>,
}

impl Step {
    pub fn new(dispatch: Dispatch, hardware: &Hardware, batched: bool) -> Self {
        let work = dispatch.total_work();
        let Dispatch { source, arguments, groups, is_one_of_two, .. } = dispatch;
        let Arguments { tensors, layout, params, constants, generated, has_matrices, .. } =
            arguments;
        let ranges: Vec<_> = tensors
            .iter()
            .zip(1..)
            .map(|(tensor, index)| range_of(tensor, index, hardware))
            .collect();
        let is_written = |buffer| {
            let mut all = tensors.iter().zip(&ranges);
            all.any(|(tensor, (other, _))| tensor.access != Access::Read && *other == buffer)
        };
        let binding = |(tensor, (buffer, _)): (&TensorArgument, &BufferRange)| Binding {
            name: tensor.name,
            access: tensor.access,
            dtype: tensor.operand.dtype,
            features: if tensor.has_features { tensor.operand.shape[3] as u32 } else { 0 },
            wide: tensor.wide,
            words: fastest_words(tensor, hardware, has_matrices),
            writable: is_written(*buffer),
        };
        let bindings = tensors.iter().zip(&ranges).map(binding).collect();
        let segments = match (batched, layout.segments_that_fit(&hardware.limits)) {
            (false, _) => 1 + usize::from(is_one_of_two),
            // FXC's time grows with the length of their array.
            (true, fitting) if hardware.has_fxc => fitting.min(8),
            (true, fitting) => fitting,
        };
        let shader = Shader {
            source,
            constants,
            params: layout,
            segments,
            bindings,
            generated,
            has_matrices,
        };
        Self { shader, ranges, groups: groups as u32, work, segments: vec![(params, tensors)] }
    }

    /// Takes over the work of `other` if one dispatch can do both, and says whether it did.
    pub fn absorb(&mut self, other: &mut Self, hardware: &Hardware) -> bool {
        let is_full = self.segments.len() == self.shader.segments
            || self.groups.checked_add(other.groups).is_none();
        if is_full || self.shader != other.shader {
            return false;
        }
        let join = |((buffer, a), (other, b)): (&BufferRange, &BufferRange)| {
            let both = a.start.min(b.start)..a.end.max(b.end);
            (buffer == other && both.end - both.start <= hardware.binding_bytes())
                .then_some((*buffer, both))
        };
        let joined: Option<Vec<_>> = self.ranges.iter().zip(&other.ranges).map(join).collect();
        let Some(ranges) = joined.filter(|ranges| !aliases_writes(&self.shader, ranges)) else {
            return false;
        };
        self.work.total = self.work.total.saturating_add(other.work.total);
        self.work.heaviest = self.work.heaviest.max(other.work.heaviest);
        other.segments[0].0.first_group = self.groups;
        self.segments.append(&mut other.segments);
        (self.ranges, self.groups) = (ranges, self.groups + other.groups);
        true
    }

    /// Browsers refuse that.
    pub fn has_aliased_writes(&self) -> bool {
        aliases_writes(&self.shader, &self.ranges)
    }

    /// The size of its uniform binding.
    pub fn job_bytes(&self) -> u64 {
        self.shader.params.job_bytes(self.shader.segments)
    }

    /// Appends that binding's contents, for a dispatch of some of its workgroups.
    pub fn write_job(&self, groups: &Range<u32>, bytes: &mut Vec<u8>) {
        let with_views = |(params, tensors): &(Params, Vec<TensorArgument>)| {
            let mut params = params.clone();
            for (tensor, (_, range)) in tensors.iter().zip(&self.ranges) {
                params.views[tensor.view] = tensor.operand.view(range.start);
            }
            params
        };
        let segments: Vec<_> = self.segments.iter().map(with_views).collect();
        self.shader.params.write_job(&segments, groups, bytes);
    }
}

fn range_of(tensor: &TensorArgument, binding: u64, hardware: &Hardware) -> BufferRange {
    let (Operand { buffer, start, .. }, alignment) = (tensor.operand, hardware.alignment());
    match tensor.operand.bytes() {
        // Each binding has a range of its own in a stand-in, since writable ones may not overlap.
        0 => {
            let is_read = tensor.access == Access::Read;
            let buffer = if is_read { BufferId::Blank } else { BufferId::Discard };
            (buffer, 256 * binding..256 * (binding + 1))
        }
        bytes => (buffer, start / alignment * alignment..(start + bytes).next_multiple_of(4)),
    }
}

fn fastest_words(tensor: &TensorArgument, hardware: &Hardware, has_matrices: bool) -> Words {
    let has = |feature| hardware.features.contains(feature);
    if !tensor.wide || tensor.needs_plain_words || tensor.operand.dtype.size() == 1 {
        Words::Plain
    } else if hardware.is_software && has(Features::SHADER_INT64) && !has_matrices {
        // lavapipe checks the bounds of each word that it reads, so longer words are faster.
        Words::Paired
    } else if tensor.operand.dtype == DType::F16 && (has_matrices || has(Features::SHADER_F16)) {
        Words::NativeF16
    } else {
        Words::Plain
    }
}

/// Whether two writable bindings share any bytes.
fn aliases_writes(shader: &Shader, ranges: &[BufferRange]) -> bool {
    let writable = || shader.bindings.iter().zip(ranges).filter(|(binding, _)| binding.writable);
    writable().enumerate().any(|(index, (_, (buffer, a)))| {
        writable()
            .take(index)
            .any(|(_, (other, b))| buffer == other && a.start < b.end && b.start < a.end)
    })
}
