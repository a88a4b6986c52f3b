//! What [`Arithmetic`](super::Arithmetic) does to each row by itself.

use super::functions::{bounded, exp2, ln, tanh};
use super::{Differentiation, LogitOptions, Matrix, Weighing, padded};
use fearless_simd::prelude::*;

const HIDDEN: f32 = f32::NEG_INFINITY;

#[inline(always)]
fn load<S: Simd>(simd: S, values: &[f32], vector: usize) -> S::f32s {
    S::f32s::from_slice(simd, &values[vector * S::f32s::LEN..][..S::f32s::LEN])
}

#[inline(always)]
pub fn to_logits<S: Simd>(
    simd: S,
    options: &LogitOptions<'_>,
    scores: &mut [f32],
    slopes: &mut [f32],
) {
    let (lanes, hidden) = (S::f32s::LEN, S::f32s::splat(simd, HIDDEN));
    let in_vector = S::i32s::from_fn(simd, |lane| lane as i32);
    for (vector, place) in scores.chunks_exact_mut(lanes).enumerate() {
        let score = S::f32s::from_slice(simd, place);
        let mut z = score * options.given_scale.unwrap_or(1.0);
        if let Some(cap) = options.softcap {
            let squeezed = tanh(simd, z / cap);
            z = squeezed * cap;
            (-squeezed).mul_add(squeezed, 1.0).store_slice(&mut slopes[vector * lanes..][..lanes]);
        }
        let bias = match options.bias {
            Some(bias) => load(simd, bias, vector),
            None => S::f32s::splat(simd, 0.0),
        };
        z += bias;
        if let Some((slope, position)) = options.alibi {
            // Rounded once, so that a logit does not depend on where its strip starts.
            let distance = in_vector + (vector * lanes) as i32 - position;
            z -= distance.to_float::<S::f32s>().abs() * slope;
        }
        z = bias.simd_le(options.bias_cutoff).select(hidden, z);
        if options.given_scale.is_some() {
            z = score.simd_le(options.lowest_score).select(hidden, z);
        }
        z.store_slice(place);
    }
}

#[inline(always)]
pub fn hide_unless<S: Simd>(simd: S, allowed: &[u32], logits: &mut [f32]) {
    let (lanes, hidden) = (S::f32s::LEN, S::f32s::splat(simd, HIDDEN));
    let whole = allowed.len() / lanes * lanes;
    for (place, allowed) in logits.chunks_exact_mut(lanes).zip(allowed.chunks_exact(lanes)) {
        let is_hidden = S::u32s::from_slice(simd, allowed).simd_eq(0);
        is_hidden.select(hidden, S::f32s::from_slice(simd, place)).store_slice(place);
    }
    for (logit, &allowed) in logits[whole..].iter_mut().zip(&allowed[whole..]) {
        *logit = if allowed == 0 { HIDDEN } else { *logit };
    }
}

#[inline(always)]
pub fn largest_of_each<S: Simd>(simd: S, logits: Matrix<'_>, columns: usize, to: &mut [f32]) {
    let width = columns.next_multiple_of(S::f32s::LEN);
    for (row, to) in to.iter_mut().enumerate() {
        *to = largest(simd, &logits.values[row * logits.stride..][..width]);
    }
}

#[inline(always)]
fn largest<S: Simd>(simd: S, logits: &[f32]) -> f32 {
    // Four chains, so that none waits for the last maximum.
    let mut most = [S::f32s::splat(simd, HIDDEN); 4];
    let fours = logits.chunks_exact(4 * S::f32s::LEN);
    for rest in fours.remainder().chunks_exact(S::f32s::LEN) {
        most[0] = most[0].max(S::f32s::from_slice(simd, rest));
    }
    for four in fours {
        for (vector, most) in most.iter_mut().enumerate() {
            *most = most.max(load(simd, four, vector));
        }
    }
    most[0].max(most[1]).max(most[2].max(most[3])).reduce_max()
}

#[inline(always)]
pub fn weigh<S: Simd>(
    simd: S,
    Weighing { m, sharpness, factor }: Weighing,
    logits: &mut [f32],
) -> [f32; 2] {
    let [mut l, mut t] = [S::f32s::splat(simd, 0.0); 2];
    for place in logits.chunks_exact_mut(S::f32s::LEN) {
        let d = bounded(simd, (S::f32s::from_slice(simd, place) - m) * sharpness);
        let p = exp2(simd, d);
        l += p;
        t = p.mul_add(d, t);
        (p * factor).store_slice(place);
    }
    [l.reduce_sum(), t.reduce_sum()]
}

#[inline(always)]
pub fn weigh_each<S: Simd>(
    simd: S,
    how: &[Weighing],
    (logits, stride): (&mut [f32], usize),
    columns: usize,
    sums: &mut [[f32; 2]],
) {
    let (lanes, zero) = (S::f32s::LEN, S::f32s::splat(simd, 0.0));
    for (row, (how, sums)) in how.iter().zip(sums).enumerate() {
        let row = &mut logits[row * stride..][..padded(columns)];
        let (logits, padding) = row.split_at_mut(columns.next_multiple_of(lanes));
        *sums = weigh(simd, Weighing { factor: 1.0, ..*how }, logits);
        if let Some(place) = padding.get_mut(..lanes) {
            zero.store_slice(place);
            padding[lanes..].iter_mut().for_each(|weight| *weight = 0.0);
        }
    }
}

/// With no early exit, so that it is vectorised.
#[inline(always)]
pub fn are_finite(values: &[f32]) -> bool {
    let mut any = 0;
    for x in values {
        // Adding to the largest exponent carries into the sign.
        any |= (x.to_bits() & 0x7f80_0000) + 0x0080_0000;
    }
    any >> 31 == 0
}

#[inline(always)]
pub fn differentiate<S: Simd>(
    simd: S,
    Differentiation { weighing, level, slope, scales }: Differentiation,
    logits: &mut [f32],
    gradients: &mut [f32],
    slopes: Option<&[f32]>,
) -> f32 {
    let zero = S::f32s::splat(simd, 0.0);
    let mut moment = zero;
    let places =
        logits.chunks_exact_mut(S::f32s::LEN).zip(gradients.chunks_exact_mut(S::f32s::LEN));
    for (vector, (logits, gradients)) in places.enumerate() {
        let z = S::f32s::from_slice(simd, logits);
        let is_hidden = z.simd_eq(HIDDEN);
        let d = bounded(simd, (z - weighing.m) * weighing.sharpness);
        let p = exp2(simd, d) * weighing.factor;
        let of_logits = p * (d.mul_add(slope, level) + S::f32s::from_slice(simd, gradients));
        let mut of_scores = of_logits * scales[0] * scales[1];
        if let Some(slopes) = slopes {
            of_scores *= load(simd, slopes, vector);
        }
        moment += is_hidden.select(zero, of_logits * d);
        is_hidden.select(zero, p).store_slice(logits);
        is_hidden.select(zero, of_scores).store_slice(gradients);
    }
    moment.reduce_sum()
}

#[inline(always)]
pub fn entropy_sums<S: Simd>(simd: S, weights: &[f32]) -> [f64; 2] {
    let mut totals = [0.0; 2];
    // A row's sum is judged to within a few roundings, so f32 takes only short runs of it.
    for run in weights.chunks(4 * S::f32s::LEN) {
        let [mut sum, mut terms] = [S::f32s::splat(simd, 0.0); 2];
        for place in run.chunks_exact(S::f32s::LEN) {
            let p = S::f32s::from_slice(simd, place);
            sum += p;
            terms += p.simd_lt(0.0).select(S::f32s::splat(simd, f32::NAN), p * ln(simd, p.abs()));
        }
        totals =
            [totals[0] + f64::from(sum.reduce_sum()), totals[1] + f64::from(terms.reduce_sum())];
    }
    totals
}
