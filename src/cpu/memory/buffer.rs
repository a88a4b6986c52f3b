//! Scratch memory, aligned to cache lines and reused by each thread.

use crate::cpu::simd::{Arithmetic, LANES, Matrix};
use bytemuck::{Pod, Zeroable};
use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

/// Of each size. It is more than any one pass holds at once.
const MOST_IDLE: usize = 12;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LANES]);

thread_local! {
    /// List `n` has those of `2^n` lines.
    static IDLE: RefCell<[Vec<Vec<Line>>; usize::BITS as usize]> =
        const { RefCell::new([const { Vec::new() }; _]) };
}

/// Rows of f32. Sizes depend on tiles and head sizes, never on lengths.
pub struct Buffer {
    lines: Vec<Line>,
    len: usize,
    pub stride: usize,
}

impl Buffer {
    /// It holds whatever its last user left.
    #[inline]
    pub fn new(rows: usize, stride: usize) -> Self {
        let len = rows * stride;
        Self { lines: if len == 0 { Vec::new() } else { lines_for(len) }, len, stride }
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
    pub fn zero_non_finite(&mut self, arithmetic: &dyn Arithmetic) {
        if arithmetic.are_finite(self) {
            return;
        }
        self.iter_mut().for_each(|x| *x = if x.is_finite() { *x } else { 0.0 });
    }
}

fn lines_for(floats: usize) -> Vec<Line> {
    let lines = floats.div_ceil(LANES).next_power_of_two();
    let idle = IDLE.with_borrow_mut(|idle| idle[lines.ilog2() as usize].pop());
    idle.unwrap_or_else(|| vec![Line::zeroed(); lines])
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
    #[inline]
    fn drop(&mut self) {
        let Some(size) = self.lines.len().checked_ilog2() else { return };
        IDLE.with_borrow_mut(|idle| {
            if idle[size as usize].len() < MOST_IDLE {
                idle[size as usize].push(std::mem::take(&mut self.lines));
            }
        });
    }
}
