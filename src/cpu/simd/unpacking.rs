//! From keys and values as they are stored to rows of f32.

use super::{LANES, Matrix, padded, vectorized};
use crate::spec::SCALED_FEATURES;
use bytemuck::pod_read_unaligned;
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, u32x16};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use std::array::from_fn;
use std::ops::Range;

const CACHE_LINE: usize = 64;
/// How far ahead rows are asked for. The processor cannot guess where the next page lies.
const BYTES_AHEAD: usize = 4096;

/// How each number of a row is stored.
#[derive(Clone, Copy)]
pub enum Encoding {
    F32,
    F16,
    BF16,
    I8,
    FP8,
    /// Four bits without a sign, from the low bits up.
    Nibble,
}

/// What turns the numbers of each block of 32 features into values.
#[derive(Clone, Copy)]
pub enum Scales<'a> {
    None,
    /// A row for each row of numbers. With a stride of 1, one scale serves every block.
    Gathered(Matrix<'a>),
    /// Each row's own. For nibbles, each is followed by the block's least value.
    InPlace(&'a [&'a [bf16]]),
}

/// Rows that may lie anywhere.
pub struct StoredRows<'a> {
    pub encoding: Encoding,
    pub features: usize,
    pub numbers: &'a [&'a [u8]],
    pub scales: Scales<'a>,
}

pub fn unpack<S: Simd>(simd: S, from: &StoredRows<'_>, rows: Range<usize>, to: &mut [f32]) {
    macro_rules! with {
        ($widen:ident, $scaling:ident) => {
            vectorized!(simd, each_row(simd, from, rows, to, $widen::<S>, $scaling::<S>))
        };
    }
    match from.encoding {
        Encoding::F32 => with!(from_f32, unscaled),
        Encoding::F16 => with!(from_f16, unscaled),
        Encoding::BF16 => with!(from_bf16, unscaled),
        Encoding::I8 => with!(from_i8, scaled),
        Encoding::FP8 => with!(from_fp8, scaled),
        Encoding::Nibble => with!(from_nibbles, scaled_from_least),
    }
}

/// `widen` takes the `BYTES` of one vector, and `scale` takes that vector with its row and block.
#[inline(always)]
fn each_row<S: Simd, const BYTES: usize>(
    simd: S,
    from: &StoredRows<'_>,
    rows: Range<usize>,
    to: &mut [f32],
    widen: impl Fn(S, &[u8; BYTES]) -> f32x16<S>,
    scale: impl Fn(f32x16<S>, Scales<'_>, usize, usize) -> f32x16<S>,
) {
    let StoredRows { features, numbers, scales, .. } = *from;
    let (row_bytes, whole) = ((features * BYTES).div_ceil(LANES), features / LANES);
    let ahead = BYTES_AHEAD.div_ceil(row_bytes);
    if rows.start == 0 {
        numbers.iter().take(ahead).for_each(|row| prefetch(row));
    }
    for (row, to) in rows.zip(to.chunks_exact_mut(padded(features))) {
        if let Some(later) = numbers.get(row + ahead) {
            prefetch(later);
        }
        let (vectors, rest) = numbers[row][..row_bytes].split_at(whole * BYTES);
        let block_of = |vector: usize| vector * LANES / SCALED_FEATURES;
        let places = to.as_chunks_mut::<LANES>().0;
        for (vector, (bytes, to)) in vectors.as_chunks().0.iter().zip(&mut *places).enumerate() {
            scale(widen(simd, bytes), scales, row, block_of(vector)).store_slice(to);
        }
        if let Some(last) = places.get_mut(whole) {
            let mut bytes = [0; BYTES];
            bytes[..rest.len()].copy_from_slice(rest);
            scale(widen(simd, &bytes), scales, row, block_of(whole)).store_slice(last);
            last[features % LANES..].fill(0.0);
        }
    }
}

#[inline(always)]
fn prefetch(bytes: &[u8]) {
    for _line in bytes.chunks(CACHE_LINE) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has SSE, and a prefetch changes nothing that a program can see.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(_line.as_ptr().cast());
        }
    }
}

#[inline(always)]
fn unscaled<S: Simd>(numbers: f32x16<S>, _: Scales<'_>, _: usize, _: usize) -> f32x16<S> {
    numbers
}

#[inline(always)]
fn scaled<S: Simd>(numbers: f32x16<S>, scales: Scales<'_>, row: usize, block: usize) -> f32x16<S> {
    numbers * scales.at(row, block)
}

#[inline(always)]
fn scaled_from_least<S: Simd>(
    numbers: f32x16<S>,
    scales: Scales<'_>,
    row: usize,
    block: usize,
) -> f32x16<S> {
    numbers.mul_add(scales.at(row, 2 * block), scales.at(row, 2 * block + 1))
}

impl Scales<'_> {
    #[inline(always)]
    fn at(self, row: usize, index: usize) -> f32 {
        match self {
            Self::None => 1.0,
            Self::Gathered(Matrix { values, stride }) => {
                values[row * stride + index.min(stride - 1)]
            }
            Self::InPlace(rows) => f32::from_bits(u32::from(rows[row][index].to_bits()) << 16),
        }
    }
}

#[inline(always)]
fn from_f32<S: Simd>(simd: S, bytes: &[u8; 64]) -> f32x16<S> {
    pod_read_unaligned::<[f32; LANES]>(bytes).simd_into(simd)
}

#[inline(always)]
fn from_f16<S: Simd>(simd: S, bytes: &[u8; 32]) -> f32x16<S> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512() {
        return x86::from_f16_on_avx512(avx512, bytes).simd_into(simd);
    } else if let Some(avx2) = simd.level().as_avx2() {
        return x86::from_f16_on_avx2(avx2, bytes).simd_into(simd);
    }
    let mut floats = [0.0; LANES];
    pod_read_unaligned::<[f16; LANES]>(bytes).convert_to_f32_slice(&mut floats);
    floats.simd_into(simd)
}

/// `half` has these instructions too, but behind a call for every 8 numbers.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use bytemuck::{cast, pod_read_unaligned};
    use fearless_simd::{f32x16, kernel, prelude::*};
    use std::arch::x86_64::{__m128i, _mm256_cvtph_ps, _mm512_cvtph_ps};

    kernel!(
        #[inline]
        pub fn from_f16_on_avx512(avx512: Avx512, bytes: &[u8; 32]) -> [f32; 16] {
            f32x16::simd_from(avx512, _mm512_cvtph_ps(pod_read_unaligned(bytes))).into()
        }
    );

    kernel!(
        #[inline]
        pub fn from_f16_on_avx2(_avx2: Avx2, bytes: &[u8; 32]) -> [f32; 16] {
            let [low, high] = pod_read_unaligned::<[__m128i; 2]>(bytes);
            cast([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)])
        }
    );
}

#[inline(always)]
fn from_bf16<S: Simd>(simd: S, bytes: &[u8; 32]) -> f32x16<S> {
    let halves = pod_read_unaligned::<[u16; LANES]>(bytes);
    f32x16::from_bits(u32x16::simd_from(simd, from_fn(|lane| u32::from(halves[lane]))) << 16)
}

#[inline(always)]
fn from_i8<S: Simd>(simd: S, bytes: &[u8; 16]) -> f32x16<S> {
    i32x16::simd_from(simd, from_fn(|lane| i32::from(bytes[lane].cast_signed()))).to_float()
}

#[inline(always)]
fn from_fp8<S: Simd>(simd: S, bytes: &[u8; 16]) -> f32x16<S> {
    let bits = i32x16::simd_from(simd, from_fn(|lane| i32::from(bytes[lane].cast_signed())));
    let size = bits & 0x7f;
    // The exponent's bias is 7, and that of f32 is 127. Subnormals count in steps of 2^-9.
    let normal: f32x16<S> = ((size << 20) + ((127 - 7) << 23)).bitcast();
    let finite = size.simd_lt(8).select(size.to_float::<f32x16<S>>() * (1.0 / 512.0), normal);
    size.simd_eq(0x7f)
        .select(f32x16::splat(simd, f32::NAN), finite)
        .copysign(bits.bitcast::<f32x16<S>>())
}

#[inline(always)]
fn from_nibbles<S: Simd>(simd: S, bytes: &[u8; 8]) -> f32x16<S> {
    let words = pod_read_unaligned::<[i32; 2]>(bytes);
    let shifts = i32x16::simd_from(simd, from_fn(|lane| 4 * (lane as i32 % 8)));
    ((i32x16::simd_from(simd, from_fn(|lane| words[lane / 8])) >> shifts) & 15).to_float()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::simd::SimdLevel;
    use float8::F8E4M3;

    fn assert_unpacks(encoding: Encoding, bytes: &[u8], expected: impl Iterator<Item = f32>) {
        let expected = Vec::from_iter(expected);
        for level in SimdLevel::all() {
            let (features, mut found) = (expected.len(), vec![0.0; expected.len()]);
            let rows = StoredRows { encoding, features, numbers: &[bytes], scales: Scales::None };
            level.arithmetic().unpack(&rows, 0..1, &mut found);
            for (index, (a, b)) in found.iter().zip(&expected).enumerate() {
                let is_same = a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
                assert!(is_same, "{level}: pattern {index:#x} gave {a}, not {b}");
            }
        }
    }

    #[test]
    fn every_pattern_of_bits_has_its_value_on_every_level() {
        let (bytes, halves) = (Vec::from_iter(0..=u8::MAX), Vec::from_iter(0..=u16::MAX));
        assert_unpacks(Encoding::I8, &bytes, bytes.iter().map(|&x| x.cast_signed().into()));
        assert_unpacks(Encoding::FP8, &bytes, bytes.iter().map(|&x| F8E4M3::from_bits(x).to_f32()));
        let bytes = bytemuck::cast_slice(&halves);
        assert_unpacks(Encoding::F16, bytes, halves.iter().map(|&x| f16::from_bits(x).to_f32()));
        assert_unpacks(Encoding::BF16, bytes, halves.iter().map(|&x| bf16::from_bits(x).to_f32()));
    }
}
