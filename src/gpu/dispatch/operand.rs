//! A tensor as a kernel sees it: four axes over a range of a buffer.

use super::Block;
use crate::gpu::shader::View;
use crate::spec::{DType, Layout};
use std::ops::Range;

/// The most that each `BufferId::Strip` holds.
pub const STRIP_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BufferId {
    /// An index into the buffers that the caller bound.
    Caller(usize),
    /// Records between steps. Rounds of keys alternate between the two.
    Scratch(usize),
    /// Some rows' weights for a measure, or a cache's rotated queries.
    Strip(usize),
    /// Words for each row, from one pass for a later one. Each kind has a buffer of its own, so that
    /// one dispatch can write one kind and read another for many calls.
    Intermediate(Intermediate),
    /// The small tensors, side by side.
    PackedInputs,
    /// Stands in for an input with no elements.
    Blank,
    /// Stands in for an output that is not wanted.
    Discard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Intermediate {
    /// Each row's largest logit, and that key's weight.
    Normalisers,
    Records,
    RowGradients,
    /// Each row's, to the gradients of the sink and the temperature.
    Contributions,
    /// Of `mask_scan` and `find_mask_tiles`, on their way to the packed inputs.
    Findings,
    /// A cache's per-key statistics, by slot.
    KeySums,
    /// Those of heavy keys that are evicted.
    LostSlots,
}

/// One of the caller's tensors.
#[derive(Clone, Debug)]
pub struct Placed {
    pub buffer: usize,
    pub offset: u64,
    pub layout: Layout,
}

/// Batch, heads, rows and columns.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub buffer: BufferId,
    /// In bytes.
    pub start: u64,
    pub dtype: DType,
    pub shape: [usize; 4],
    pub strides: [u64; 4],
}

impl Placed {
    /// Broadcasts to `shape`, at one index of any batch axes before its last.
    pub fn operand(&self, outer: &[usize], shape: [usize; 4]) -> Operand {
        let all_strides = self.layout.broadcast_strides(outer.len() + 4);
        let (outer_strides, &strides) = all_strides.split_last_chunk().expect("at least four axes");
        let skipped: u64 =
            outer.iter().zip(outer_strides).map(|(&index, stride)| index as u64 * stride).sum();
        let dtype = self.layout.dtype();
        let start = self.offset + skipped * dtype.size() as u64;
        Operand { buffer: BufferId::Caller(self.buffer), start, dtype, shape, strides }
    }

    /// The gradient of a tensor that broadcasts, in its own shape, at one index of any batch axes before
    /// the last. With it comes whether an earlier index has the same elements.
    pub fn unbroadcast(&self, outer: &[usize]) -> (Operand, bool) {
        let mut own_shape = vec![1; outer.len() + 4 - self.layout.shape().len()];
        own_shape.extend(self.layout.shape());
        let (own_outer, &shape) = own_shape.split_last_chunk::<4>().expect("padded");
        let is_repeated = outer.iter().zip(own_outer).any(|(&index, &len)| len == 1 && index > 0);
        (self.operand(outer, shape), is_repeated)
    }

    /// Adds axes of length 1 at the end.
    pub fn with_trailing_axes(&self, count: usize) -> Self {
        let extend = |values: &[usize]| [values, &vec![1; count]].concat();
        let Self { layout, .. } = self;
        let layout =
            Layout::strided(layout.dtype(), &extend(layout.shape()), &extend(layout.strides()));
        Self { layout: layout.expect("as many strides as axes"), ..*self }
    }
}

impl Operand {
    /// Row-major f32 words.
    pub fn dense(buffer: BufferId, start: u64, shape: [usize; 4]) -> Self {
        let strides = Layout::new(DType::F32, &shape).broadcast_strides(4);
        Self {
            buffer,
            start,
            dtype: DType::F32,
            shape,
            strides: strides.try_into().expect("four axes"),
        }
    }

    /// In place of a tensor that is not wanted.
    pub fn absent(dtype: DType, columns: usize) -> Self {
        Self { dtype, ..Self::dense(BufferId::Discard, 0, [0, 0, 0, columns]) }
    }

    pub fn part(mut self, ranges: [Range<usize>; 4]) -> Self {
        for (axis, range) in ranges.into_iter().enumerate() {
            self.start = self.start.wrapping_add(self.bytes_before(axis, range.start));
            self.shape[axis] = range.len();
        }
        self
    }

    /// For a kernel that binds an output and will not write it. It has one element, everywhere.
    pub fn unwritten() -> Self {
        Self { strides: [0; 4], ..Self::dense(BufferId::Discard, 0, [1; 4]) }
    }

    /// Lets a tensor that holds only this block be indexed as the whole problem is. Only parts
    /// within the block may be taken of it.
    pub fn starting_at(mut self, block: &Block) -> Self {
        for (axis, range) in block.query_rows(0..0).into_iter().enumerate() {
            self.start = self.start.wrapping_sub(self.bytes_before(axis, range.start));
        }
        self
    }

    fn bytes_before(&self, axis: usize, index: usize) -> u64 {
        index as u64 * self.strides[axis] * self.dtype.size() as u64
    }

    /// The same f32 memory, as twice as many f16 columns.
    pub fn as_halves(mut self) -> Self {
        self.dtype = DType::F16;
        self.shape[3] *= 2;
        self.strides[..3].iter_mut().for_each(|stride| *stride *= 2);
        self
    }

    pub fn swapped(mut self, axis: usize, other: usize) -> Self {
        self.shape.swap(axis, other);
        self.strides.swap(axis, other);
        self
    }

    /// With a length of 1 along each axis that only repeats one element.
    pub fn without_repeats(self) -> Self {
        let len = |axis: usize| {
            self.shape[axis].min(if self.strides[axis] == 0 { 1 } else { usize::MAX })
        };
        Self { shape: std::array::from_fn(len), ..self }
    }

    pub fn batch(self, batch: Range<usize>) -> Self {
        self.part([batch, 0..self.shape[1], 0..self.shape[2], 0..self.shape[3]])
    }

    pub fn heads(self, heads: Range<usize>) -> Self {
        self.part([0..self.shape[0], heads, 0..self.shape[2], 0..self.shape[3]])
    }

    pub fn rows(self, rows: Range<usize>) -> Self {
        self.part([0..self.shape[0], 0..self.shape[1], rows, 0..self.shape[3]])
    }

    pub fn columns(self, columns: Range<usize>) -> Self {
        self.part([0..self.shape[0], 0..self.shape[1], 0..self.shape[2], columns])
    }

    /// How many elements each axis reaches past the first.
    pub fn reach(&self) -> [u64; 4] {
        std::array::from_fn(|axis| self.shape[axis].saturating_sub(1) as u64 * self.strides[axis])
    }

    pub fn bytes(&self) -> u64 {
        if self.shape.contains(&0) {
            0
        } else {
            (self.reach().iter().sum::<u64>() + 1) * self.dtype.size() as u64
        }
    }

    /// Where it lies in a binding that starts at byte `base`.
    pub fn view(&self, base: u64) -> View {
        if self.bytes() == 0 {
            return View::default();
        }
        let stride = |axis: usize| if self.shape[axis] > 1 { self.strides[axis] as u32 } else { 0 };
        let offset = (self.start - base) / self.dtype.size() as u64;
        View { strides: std::array::from_fn(stride), offset: offset as u32 }
    }

    /// Whether each four columns are adjacent and aligned.
    pub fn is_wide(&self) -> bool {
        let aligned = self.strides[3] == 1
            && self.start.is_multiple_of(4 * self.dtype.size() as u64)
            && (0..3).all(|axis| self.shape[axis] == 1 || self.strides[axis].is_multiple_of(4));
        self.shape[3].is_multiple_of(4) && (aligned || self.bytes() == 0)
    }
}
