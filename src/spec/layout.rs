//! A tensor's type, shape and strides, apart from its data.

use super::DType;
use crate::error::{Error, Result};
use std::fmt;
use std::ops::Range;

/// A tensor's type, shape and strides. Strides count elements, and 0 repeats one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl Layout {
    /// Row-major storage with no gaps.
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        let mut strides = vec![1usize; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
        }
        Self { dtype, shape: shape.to_vec(), strides }
    }

    /// Storage with one stride for each axis.
    pub fn strided(dtype: DType, shape: &[usize], strides: &[usize]) -> Result<Self> {
        if strides.len() != shape.len() {
            let expected = format!("one for each axis of {shape:?}");
            return Err(Error::argument("strides", format!("{strides:?}"), expected));
        }
        Ok(Self { dtype, shape: shape.to_vec(), strides: strides.to_vec() })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The step along each axis, in elements.
    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    /// Bytes from the start of the first element to the end of the last.
    pub fn bytes(&self) -> u64 {
        if self.shape.contains(&0) {
            return 0;
        }
        let reach =
            |(&len, &stride): (&usize, &usize)| (len as u64 - 1).saturating_mul(stride as u64);
        let elements = self.shape.iter().zip(&self.strides).map(reach).fold(1, u64::saturating_add);
        elements.saturating_mul(self.dtype.size() as u64)
    }

    /// Reorders the axes: `[0, 2, 1, 3]` turns `[B, N, H, D]` into `[B, H, N, D]`.
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        let rank = self.shape.len();
        if axes.len() != rank || !(0..rank).all(|axis| axes.contains(&axis)) {
            let expected = format!("each of the {rank} axes once");
            return Err(Error::argument("axes", format!("{axes:?}"), expected));
        }
        let pick = |values: &[usize]| axes.iter().map(|&axis| values[axis]).collect();
        Ok(Self { dtype: self.dtype, shape: pick(&self.shape), strides: pick(&self.strides) })
    }

    /// The layout of `range` of one axis, and the bytes that it skips.
    pub(crate) fn slice(&self, axis: usize, range: Range<usize>) -> Result<(Self, u64)> {
        let Some(&len) = self.shape.get(axis) else {
            return Err(Error::argument("axis", axis, format!("an axis of {:?}", self.shape)));
        };
        Error::check_range("range", &range, len)?;
        let mut part = self.clone();
        part.shape[axis] = range.len();
        let skipped = if part.bytes() == 0 { 0 } else { range.start as u64 };
        Ok((part, skipped * self.strides[axis] as u64 * self.dtype.size() as u64))
    }

    /// Fails unless both are absent, or have the same type and shape.
    pub(crate) fn require_like(
        name: &'static str,
        found: Option<&Self>,
        wanted: Option<&Self>,
    ) -> Result<()> {
        if found.map(|l| (l.dtype, &l.shape)) == wanted.map(|l| (l.dtype, &l.shape)) {
            return Ok(());
        }
        let describe = |layout: Option<&Self>| layout.map_or("none".into(), Self::to_string);
        Err(Error::argument(name, describe(found), describe(wanted)))
    }

    /// The strides after NumPy broadcasting to `rank` axes.
    pub(crate) fn broadcast_strides(&self, rank: usize) -> Vec<u64> {
        let own = self.shape.iter().zip(&self.strides);
        let own = own.map(|(&len, &stride)| if len == 1 { 0 } else { stride as u64 });
        std::iter::repeat_n(0, rank - self.shape.len()).chain(own).collect()
    }

    /// Whether every element is sure to have a place of its own, as an output needs.
    pub(crate) fn is_one_to_one(&self) -> bool {
        let mut axes: Vec<_> =
            self.strides.iter().zip(&self.shape).filter(|(_, len)| **len > 1).collect();
        axes.sort_unstable();
        let covered = axes.into_iter().try_fold(1usize, |covered, (&stride, &len)| {
            (stride >= covered).then(|| covered.saturating_add(stride.saturating_mul(len - 1)))
        });
        covered.is_some() || self.bytes() == 0
    }
}

impl AsRef<Layout> for Layout {
    fn as_ref(&self) -> &Layout {
        self
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}
