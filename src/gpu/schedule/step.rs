//! Turns dispatches on operands into steps over buffer ranges, joining those that can share one.

use super::operand::{BufferId, Operand};
use super::work::Work;
use crate::DType;
use crate::gpu::kernels::Hardware;
use crate::gpu::segment::{Segment, View};
use crate::gpu::shader::Constant::{Count, Flag};
use crate::gpu::shader::{Binding, Constants, Role, Shader, Source, Words};
use std::ops::Range;

/// The last of the axes that a call is halved along, after batch, heads and queries.
pub const KEYS: usize = 3;

type BufferRange = (BufferId, Range<u64>);

/// One kernel on one box of rows and keys.
#[derive(Clone)]
pub struct Dispatch {
    pub source: Source,
    pub constants: Constants,
    pub operands: Vec<Slot>,
    /// Its tensors' views are filled in once the ranges are known.
    pub segment: Segment,
    pub groups: u64,
    /// Its multiply-adds, or none where moving memory takes longer.
    pub work: Work,
}

impl Dispatch {
    /// Sets whether a softmax moves its scores and weights four at a time.
    pub fn with_wide_rows(mut self, wide: bool) -> Self {
        let rows = self.operands.iter_mut().filter(|slot| matches!(slot.role, Role::Q | Role::Out));
        rows.for_each(|slot| slot.wide = wide);
        self
    }

    pub fn has_wide_rows(&self) -> bool {
        self.operands
            .iter()
            .all(|slot| !matches!(slot.role, Role::Q | Role::Out) || slot.operand.is_wide())
    }
}

#[derive(Clone, Copy)]
pub struct Slot {
    pub role: Role,
    pub operand: Operand,
    /// Which of the call's axes each of its own follows.
    pub axes: [Option<usize>; 4],
    /// Whether its columns are features, whose count is part of the shader.
    pub has_features: bool,
    /// Whether each four columns are read or written as one.
    pub wide: bool,
}

impl Slot {
    /// A row for each query, whole.
    pub fn of_rows(role: Role, operand: Operand) -> Self {
        Self {
            role,
            operand,
            axes: [Some(0), Some(1), Some(2), None],
            has_features: false,
            wide: false,
        }
    }

    /// A row for each key.
    pub fn of_keys(role: Role, operand: Operand) -> Self {
        Self { axes: [Some(0), Some(1), Some(KEYS), None], ..Self::of_rows(role, operand) }
    }

    /// An element for each query and key.
    pub fn of_pairs(role: Role, operand: Operand) -> Self {
        Self { axes: [0, 1, 2, KEYS].map(Some), ..Self::of_rows(role, operand) }
    }

    /// Its rows are features, which are read or written four at a time.
    pub fn in_fours(self) -> Self {
        Self { has_features: true, wide: self.operand.is_wide(), ..self }
    }

    /// It is the library's own f32 memory, laid out in fours.
    pub fn in_wide_words(self) -> Self {
        Self { wide: true, ..self }
    }

    fn words(&self, hardware: &Hardware, source: Source) -> Words {
        let dtype = self.operand.dtype;
        // 16-bit results are rounded by the shader, into plain words.
        let is_free = self.wide && (dtype.size() == 4 || !self.role.is_written());
        match (is_free, source.has_matrices()) {
            (true, false) => hardware.fastest_words(dtype),
            (true, true) if dtype == DType::F16 => Words::NativeF16,
            _ => Words::Plain,
        }
    }

    fn range(&self, alignment: u64) -> BufferRange {
        let Operand { buffer, start, .. } = self.operand;
        match self.operand.bytes() {
            // Each role has a range of its own in a stand-in, since writable ones may not overlap.
            0 => {
                let buffer =
                    if self.role.is_written() { BufferId::Discard } else { BufferId::Blank };
                (buffer, 256 * self.role as u64..256 * (self.role as u64 + 1))
            }
            bytes => (buffer, start / alignment * alignment..(start + bytes).next_multiple_of(4)),
        }
    }
}

/// One `dispatch_workgroups`, with all that it binds.
pub struct Step {
    pub shader: Shader,
    /// In the order of the shader's bindings.
    pub ranges: Vec<BufferRange>,
    pub groups: u32,
    pub work: Work,
    /// How many segments its uniform has room for.
    pub capacity: usize,
    parts: Vec<(Segment, Vec<Slot>)>,
}

impl Step {
    pub fn new(dispatch: Dispatch, hardware: &Hardware, batched: bool) -> Self {
        let work = dispatch.total_work();
        let Dispatch { source, mut constants, operands, segment, groups, .. } = dispatch;
        let ranges: Vec<_> = operands.iter().map(|slot| slot.range(hardware.alignment())).collect();
        let is_written = |buffer| {
            let mut slots = operands.iter().zip(&ranges);
            slots.any(|(slot, (other, _))| slot.role.is_written() && *other == buffer)
        };
        let binding = |(slot, (buffer, _)): (&Slot, &(BufferId, _))| Binding {
            role: slot.role,
            dtype: slot.operand.dtype,
            features: if slot.has_features { slot.operand.shape[3] as u32 } else { 0 },
            wide: slot.wide,
            words: slot.words(hardware, source),
            writable: is_written(*buffer),
        };
        let bindings = operands.iter().zip(&ranges).map(binding).collect();
        let capacity = if batched { hardware.most_segments() } else { 1 };
        constants.extend([("SEGMENTS", Count(capacity as u32)), ("BATCHED", Flag(batched))]);
        let shader = Shader { source, constants, bindings };
        Self {
            shader,
            ranges,
            groups: groups as u32,
            work,
            capacity,
            parts: vec![(segment, operands)],
        }
    }

    /// Takes over the work of `other` if one dispatch can do both, and says whether it did.
    pub fn absorb(&mut self, other: &mut Self, hardware: &Hardware) -> bool {
        let is_full =
            self.parts.len() == self.capacity || self.groups.checked_add(other.groups).is_none();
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
        other.parts[0].0.first_group = self.groups;
        self.parts.append(&mut other.parts);
        (self.ranges, self.groups) = (ranges, self.groups + other.groups);
        true
    }

    /// Browsers refuse that.
    pub fn has_aliased_writes(&self) -> bool {
        aliases_writes(&self.shader, &self.ranges)
    }

    pub fn segments(&self) -> Vec<Segment> {
        let place = |(segment, slots): &(Segment, Vec<Slot>)| {
            let mut segment = *segment;
            for (slot, (_, range)) in slots.iter().zip(&self.ranges) {
                if let Some(view) = segment.tensors.get_mut(slot.role as usize) {
                    *view = view_of(&slot.operand, range.start);
                }
            }
            segment
        };
        self.parts.iter().map(place).collect()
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

/// Where an operand lies in a binding that starts at byte `base`.
pub fn view_of(operand: &Operand, base: u64) -> View {
    if operand.bytes() == 0 {
        return View::default();
    }
    let stride =
        |axis: usize| if operand.shape[axis] > 1 { operand.strides[axis] as u32 } else { 0 };
    let offset = (operand.start - base) / operand.dtype.size() as u64;
    View { strides: std::array::from_fn(stride), offset: offset as u32, ..View::default() }
}
