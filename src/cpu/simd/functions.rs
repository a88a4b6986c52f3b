//! `exp2`, `ln` and `tanh` of a vector.

use crate::functions::graph::Unary;
use crate::functions::lanes::{Curves, LANES};
use fearless_simd::prelude::*;
use std::f32::consts::{LN_2, LOG2_E};

/// `exp2` gives exactly 0 here.
const LOWEST_POWER: f32 = -127.0;

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: S::f32s, highest_first: [f32; N]) -> S::f32s {
    let mut sum = S::f32s::splat(simd, highest_first[0]);
    for &coefficient in &highest_first[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

/// A power that [`exp2`] can take, and that 0 can multiply. A NaN stays one.
#[inline(always)]
pub fn bounded<S: Simd>(simd: S, power: S::f32s) -> S::f32s {
    power.simd_lt(-126.0).select(S::f32s::splat(simd, LOWEST_POWER), power)
}

/// Of a bounded power that is under 127.5, within 2e-7 of the result. 0 gives exactly 1.
#[inline(always)]
pub fn exp2<S: Simd>(simd: S, power: S::f32s) -> S::f32s {
    // Adding this rounds to a whole number, and leaves it, biased as an exponent, in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    let rounded = power + ROUNDER;
    let fraction = power - (rounded - ROUNDER);
    // A minimax fit from -0.5 to 0.5.
    #[allow(clippy::approx_constant, reason = "the fit is best a little below ln 2")]
    let fit = [0.001_326_472_7, 0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0];
    polynomial(simd, fraction, fit) * S::f32s::from_bits(rounded.to_bits() << 23)
}

/// Of a positive number. 0 gives something finite.
#[inline(always)]
pub fn ln<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // Splits off a power of 2, to leave a mantissa from the root of 1/2 to that of 2.
    let shifted = x.to_bits() + (1f32.to_bits() - std::f32::consts::FRAC_1_SQRT_2.to_bits());
    let exponent = (shifted >> 23).to_float::<S::f32s>() - 127.0;
    let mantissa = S::f32s::from_bits(x.to_bits() + 1f32.to_bits() - (shifted & 0x7f80_0000));
    let s = (mantissa - 1.0) / (mantissa + 1.0);
    let series = polynomial(simd, s * s, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0]);
    exponent.mul_add(LN_2, s * series)
}

#[inline(always)]
pub fn tanh<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let e = exp2(simd, bounded(simd, x.abs() * (-2.0 * LOG2_E)));
    let far = ((-e + 1.0) / (e + 1.0)).copysign(x);
    // Near 0 that difference would cancel.
    let near =
        x * polynomial(simd, x * x, [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0]);
    x.abs().simd_lt(0.3).select(near, far)
}

/// The same for a user's function, which may give them any number.
#[derive(Clone, Copy)]
pub struct VectorCurves<S>(pub S);

impl<S: Simd> Curves for VectorCurves<S> {
    #[inline(always)]
    fn of(self, curve: Unary, mut values: [f32; LANES]) -> [f32; LANES] {
        let simd = self.0;
        let [low, high, nan] =
            [f32::NEG_INFINITY, f32::INFINITY, f32::NAN].map(|x| S::f32s::splat(simd, x));
        for place in values.chunks_exact_mut(S::f32s::LEN) {
            let x = S::f32s::from_slice(simd, place);
            let result = match curve {
                Unary::Exp => {
                    // The last power of two is apart, since `exp2` cannot round up to 2^128.
                    let (power, is_large) = (x * LOG2_E, x.simd_gt(64.0));
                    let most = exp2(simd, bounded(simd, is_large.select(power - 1.0, power)));
                    power.simd_ge(128.0).select(high, is_large.select(most + most, most))
                }
                Unary::Log => {
                    let of_others = x.simd_eq(0.0).select(low, x.simd_eq(high).select(high, nan));
                    (x.simd_gt(0.0) & x.simd_lt(high)).select(ln(simd, x), of_others)
                }
                _ => tanh(simd, x),
            };
            result.store_slice(place);
        }
        values
    }
}
