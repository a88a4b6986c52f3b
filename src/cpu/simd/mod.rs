//! All the vector arithmetic: one generic source, compiled once for each SIMD level.
//!
//! Each operation covers a row or a block, so the call through the trait costs nothing that shows,
//! and the rest of the backend is ordinary code that is compiled once.

mod dropout;
mod functions;
mod level;
mod marks;
mod products;
mod read_ahead;
mod rows;
mod unpacking;
mod upcoming;

pub use dropout::Dropping;
pub use level::SimdLevel;
pub use marks::MARKS;
pub use read_ahead::prefetch_all;
pub use unpacking::{Encoding, RowForm, Scales, StoredRows, StoredRun};
pub use upcoming::{Footprint, Upcoming};

use crate::functions::lanes::{self, Evaluator, Run};
use fearless_simd::Simd;

/// Rows are padded to a multiple of this, which every level's width divides.
pub const LANES: usize = lanes::LANES;

pub fn padded(len: usize) -> usize {
    len.next_multiple_of(LANES)
}

/// Rows that start `stride` apart.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub values: &'a [f32],
    pub stride: usize,
}

impl Matrix<'_> {
    pub fn starting_at(self, row: usize, column: usize) -> Self {
        Self { values: &self.values[row * self.stride + column..], ..self }
    }

    #[inline(always)]
    fn has(self, rows: usize, columns: usize) -> bool {
        rows == 0 || (rows - 1) * self.stride + columns <= self.values.len()
    }
}

/// `a b`, with `a` of `rows` by `depth`, and `b` of `depth` by `columns`. The rows of `b` and of the
/// destination are padded, and any of that padding may take part.
pub struct Product<'a> {
    pub a: Matrix<'a>,
    pub b: Matrix<'a>,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    pub accumulation: Accumulation<'a>,
}

/// What becomes of a product's destination.
#[derive(Clone, Copy)]
pub enum Accumulation<'a> {
    /// It is replaced by the product times this.
    Scaled(f32),
    Added,
    /// Each row is multiplied by its factor, and the product is added.
    AddedAfter(&'a [f32]),
}

/// What turns a row's scores into logits, before the temperature.
pub struct LogitOptions<'a> {
    /// The scale of given scores. Dot products come scaled, and hide nothing however low.
    pub given_scale: Option<f32>,
    pub softcap: Option<f32>,
    /// With -inf for a hidden key.
    pub bias: Option<&'a [f32]>,
    /// A bias at or below this hides its key.
    pub bias_cutoff: f32,
    /// So does a given score at or below this.
    pub lowest_score: f32,
    /// The slope, and the query's position less the first key's.
    pub alibi: Option<(f32, i32)>,
}

/// With `d = (logit - m) * sharpness`, a key weighs `exp2(d) * factor`.
#[derive(Clone, Copy)]
pub struct Weighing {
    pub m: f32,
    pub sharpness: f32,
    pub factor: f32,
}

/// A logit's gradient is `weight * (the weight's gradient + level + slope * d)`.
#[derive(Clone, Copy)]
pub struct Differentiation {
    pub weighing: Weighing,
    pub level: f32,
    pub slope: f32,
    /// From a logit's gradient to its score's. Their product could overflow.
    pub scales: [f32; 2],
}

/// Every row is padded. A hidden key's logit is -inf.
pub trait Arithmetic: Send + Sync {
    /// Fills `to` with the values of the next rows, each padded with zeros.
    fn unpack(&self, from: &mut StoredRows<'_>, to: &mut [f32]);

    fn multiply(&self, product: &Product<'_>, to: &mut [f32], stride: usize);

    /// Rounded exactly as an element of a product is.
    fn dot(&self, a: &[f32], b: &[f32]) -> f32;

    /// Fills `to` with a query's scaled dot product with each row of `keys`. It rounds otherwise than
    /// a product does. The first query to read these keys asks for the memory that follows them.
    fn dots(&self, query: &[f32], is_first: bool, keys: Matrix<'_>, scale: f32, to: &mut [f32]);

    /// Turns `rows` rows, as wide as their stride, into columns, and pads those with zeros.
    fn transpose(&self, from: Matrix<'_>, rows: usize, to: &mut [f32], stride: usize);

    /// With a softcap, `slopes` gets its derivative.
    fn to_logits(&self, options: &LogitOptions<'_>, scores: &mut [f32], slopes: &mut [f32]);

    /// A score or mask function.
    fn evaluate(&self, evaluator: &mut Evaluator<'_>, run: &Run<'_>);

    /// Makes -inf of each logit whose word is 0. These need no padding.
    fn hide_unless(&self, allowed: &[u32], logits: &mut [f32]);

    /// What dropout multiplies each weight by, from this key on. These need no padding.
    fn gains(&self, dropping: &Dropping, first_key: u32, to: &mut [f32]);

    /// Fills `to` with the largest of each row's first `columns`. It may pass over a NaN.
    fn largest(&self, logits: Matrix<'_>, columns: usize, to: &mut [f32]);

    /// A logit that at least `count` of these reach, for a count of up to [`LANES`].
    fn reached_by(&self, logits: &[f32], count: usize) -> f32;

    /// Sets a bit for each logit that is `bar` or more, [`MARKS`] to a word.
    fn mark_reaching(&self, logits: &[f32], bar: f32, to: &mut [u64]);

    /// Turns logits into weights. Returns the sums of `exp2(d)` and of `exp2(d) * d`, which a NaN or
    /// +inf logit makes NaN.
    fn weigh(&self, weighing: Weighing, logits: &mut [f32]) -> [f32; 2];

    /// The same for the first `columns` of a row for each of `how`, whose factors must be 1.
    fn weigh_each(
        &self,
        how: &[Weighing],
        logits: (&mut [f32], usize),
        columns: usize,
        sums: &mut [[f32; 2]],
    );

    /// Whether none is NaN or infinite.
    fn are_finite(&self, values: &[f32]) -> bool;

    /// Turns logits into weights, and the weights' gradients into the scores'. Returns the sum of
    /// each logit's gradient times its `d`.
    fn differentiate(
        &self,
        how: Differentiation,
        logits: &mut [f32],
        gradients: &mut [f32],
        slopes: Option<&[f32]>,
    ) -> f32;

    /// The sums of `p` and of `p * ln p`. The second is NaN if any is negative.
    fn entropy_sums(&self, weights: &[f32]) -> [f64; 2];

    /// Does nothing but multiply-adds in registers, and returns how many.
    #[cfg(feature = "bench")]
    fn idle_multiply_adds(&self, turns: usize) -> usize;
}

/// A level, and whether it has 32 vector registers rather than 16.
pub struct Vectors<S, const MANY_REGISTERS: bool>(pub S);

/// Whatever runs inside must be inlined, or it is compiled without the level's instructions.
macro_rules! vectorized {
    ($simd:expr, $call:expr) => {
        $simd.vectorize(
            #[inline(always)]
            || $call,
        )
    };
}
use vectorized;

impl<S: Simd, const MANY_REGISTERS: bool> Arithmetic for Vectors<S, MANY_REGISTERS> {
    fn unpack(&self, from: &mut StoredRows<'_>, to: &mut [f32]) {
        unpacking::unpack(self.0, from, to);
    }

    fn multiply(&self, product: &Product<'_>, to: &mut [f32], stride: usize) {
        Upcoming::with(|next| {
            products::multiply::<S, MANY_REGISTERS>(self.0, product, (to, stride), next)
        });
    }

    fn dot(&self, a: &[f32], b: &[f32]) -> f32 {
        vectorized!(self.0, products::dot(self.0, a, b))
    }

    fn dots(&self, query: &[f32], is_first: bool, keys: Matrix<'_>, scale: f32, to: &mut [f32]) {
        match is_first {
            true => vectorized!(self.0, products::dots::<S, true>(self.0, query, keys, scale, to)),
            false => {
                vectorized!(self.0, products::dots::<S, false>(self.0, query, keys, scale, to))
            }
        }
    }

    fn transpose(&self, from: Matrix<'_>, rows: usize, to: &mut [f32], stride: usize) {
        vectorized!(self.0, products::transpose(self.0, from, rows, to, stride));
    }

    fn to_logits(&self, options: &LogitOptions<'_>, scores: &mut [f32], slopes: &mut [f32]) {
        vectorized!(self.0, rows::to_logits(self.0, options, scores, slopes));
    }

    fn evaluate(&self, evaluator: &mut Evaluator<'_>, run: &Run<'_>) {
        vectorized!(self.0, evaluator.evaluate(functions::VectorCurves(self.0), run));
    }

    fn hide_unless(&self, allowed: &[u32], logits: &mut [f32]) {
        vectorized!(self.0, rows::hide_unless(self.0, allowed, logits));
    }

    fn gains(&self, dropping: &Dropping, first_key: u32, to: &mut [f32]) {
        vectorized!(self.0, dropout::gains(dropping, first_key, to));
    }

    fn largest(&self, logits: Matrix<'_>, columns: usize, to: &mut [f32]) {
        vectorized!(self.0, rows::largest_of_each(self.0, logits, columns, to));
    }

    fn reached_by(&self, logits: &[f32], count: usize) -> f32 {
        vectorized!(self.0, marks::reached_by(logits, count))
    }

    fn mark_reaching(&self, logits: &[f32], bar: f32, to: &mut [u64]) {
        vectorized!(self.0, marks::reaching(self.0, logits, bar, to));
    }

    fn weigh(&self, weighing: Weighing, logits: &mut [f32]) -> [f32; 2] {
        vectorized!(self.0, rows::weigh(self.0, weighing, logits))
    }

    fn weigh_each(
        &self,
        how: &[Weighing],
        logits: (&mut [f32], usize),
        columns: usize,
        sums: &mut [[f32; 2]],
    ) {
        vectorized!(self.0, rows::weigh_each(self.0, how, logits, columns, sums));
    }

    fn are_finite(&self, values: &[f32]) -> bool {
        vectorized!(self.0, rows::are_finite(values))
    }

    fn differentiate(
        &self,
        how: Differentiation,
        logits: &mut [f32],
        gradients: &mut [f32],
        slopes: Option<&[f32]>,
    ) -> f32 {
        vectorized!(self.0, rows::differentiate(self.0, how, logits, gradients, slopes))
    }

    fn entropy_sums(&self, weights: &[f32]) -> [f64; 2] {
        vectorized!(self.0, rows::entropy_sums(self.0, weights))
    }

    #[cfg(feature = "bench")]
    fn idle_multiply_adds(&self, turns: usize) -> usize {
        vectorized!(self.0, products::idle_multiply_adds(self.0, turns))
    }
}
