//! Scratch memory, aligned to cache lines and reused by each thread.

use crate::cpu::simd::{LANES, Matrix};
use bytemuck::{Pod, Zeroable};
use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

/// More than any one pass holds at once.
const MOST_IDLE: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LANES]);

thread_local!(static IDLE: RefCell<Vec<Vec<Line>>> = const { RefCell::new(Vec::new()) });

/// Rows of f32. Sizes depend on tiles and head sizes, never on lengths.
pub struct Buffer {
    lines: Vec<Line>,
    len: usize,
    pub stride: usize,
}

impl Buffer {
    /// It holds whatever its last user left.
    pub fn new(rows: usize, stride: usize) -> Self {
        let (len, needed) = (rows * stride, (rows * stride).div_ceil(LANES));
        let reuse = |idle: &mut Vec<Vec<Line>>| {
            let fitting = (0..idle.len()).filter(|&index| idle[index].len() >= needed);
            fitting.min_by_key(|&index| idle[index].len()).map(|index| idle.remove(index))
        };
        let reused = if needed == 0 { None } else { IDLE.with_borrow_mut(reuse) };
        Self { lines: reused.unwrap_or_else(|| vec![Line::zeroed(); needed]), len, stride }
    }

    /// With at least so many columns, padded. A power of two as the stride would crowd the rows into
    /// a few cache sets.
    pub fn staggered(rows: usize, columns: usize) -> Self {
        Self::new(rows, columns.next_multiple_of(2 * LANES) + LANES)
    }

    pub fn zeros(rows: usize, stride: usize) -> Self {
        let mut buffer = Self::new(rows, stride);
        buffer.fill(0.0);
        buffer
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self[row * self.stride..][..self.stride]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let stride = self.stride;
        &mut self[row * stride..][..stride]
    }

    pub fn matrix(&self) -> Matrix<'_> {
        Matrix { values: self, stride: self.stride }
    }

    /// Makes 0 of any NaN or infinity, so that a hidden item's multiplier of 0 gives 0. Where it is
    /// not hidden, it has already made its multiplier NaN.
    pub fn zero_non_finite(&mut self) {
        self.iter_mut().for_each(|x| *x = if x.is_finite() { *x } else { 0.0 });
    }
}

impl Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let lines = std::mem::take(&mut self.lines);
        if !lines.is_empty() {
            IDLE.with_borrow_mut(|idle| {
                idle.insert(0, lines);
                idle.truncate(MOST_IDLE);
            });
        }
    }
}
