//! From keys and values as they are stored to rows of f32.

use super::read_ahead::{ReadAhead, prefetch};
use super::{LANES, Matrix, padded, vectorized};
use crate::spec::SCALED_FEATURES;
use bytemuck::pod_read_unaligned;
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, u32x16};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use std::array::from_fn;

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
    /// In each run, with those of two rows this far apart. For nibbles, each scale is followed by its
    /// block's least value.
    InRuns {
        stride: usize,
    },
}

/// Rows that lie side by side.
#[derive(Clone, Copy)]
pub struct StoredRun<'a> {
    pub numbers: &'a [u8],
    pub scales: &'a [bf16],
}

#[derive(Clone, Copy)]
pub struct RowForm<'a> {
    pub encoding: Encoding,
    pub features: usize,
    /// With any padding.
    pub bytes: usize,
    pub scales: Scales<'a>,
}

/// Rows in runs that may lie anywhere. They are unpacked in order.
pub struct StoredRows<'a> {
    form: RowForm<'a>,
    /// What is left of the current run.
    run: StoredRun<'a>,
    later: std::slice::Iter<'a, StoredRun<'a>>,
    unpacked: usize,
    ahead: ReadAhead<'a>,
}

impl<'a> StoredRows<'a> {
    pub fn new(form: RowForm<'a>, runs: &'a [StoredRun<'a>]) -> Self {
        let run = StoredRun { numbers: &[], scales: &[] };
        Self { form, run, later: runs.iter(), unpacked: 0, ahead: ReadAhead::new(runs) }
    }

    /// The next rows where they lie, if they need no unpacking and are side by side.
    pub fn borrow(&mut self, rows: usize) -> Option<&'a [f32]> {
        let run = self.rest_of_run();
        let (own, rest) = run.split_at_checked(rows * self.form.bytes)?;
        let own = self.are_unpacked_already().then(|| bytemuck::try_cast_slice(own).ok())??;
        self.run.numbers = rest;
        Some(own)
    }

    /// Whether unpacking them is a plain copy.
    fn are_unpacked_already(&self) -> bool {
        let RowForm { encoding, features, bytes, .. } = self.form;
        matches!(encoding, Encoding::F32)
            && bytes == size_of::<f32>() * features
            && features.is_multiple_of(LANES)
    }

    fn copy(&mut self, mut to: &mut [u8]) {
        while !to.is_empty() {
            let run = self.rest_of_run();
            let (own, rest) = to.split_at_mut(run.len().min(to.len()));
            own.copy_from_slice(&run[..own.len()]);
            (self.run.numbers, to) = (&run[own.len()..], rest);
        }
    }

    /// What is left of the run that has the next row.
    #[inline(always)]
    fn rest_of_run(&mut self) -> &'a [u8] {
        if self.run.numbers.is_empty() {
            self.run = *self.later.next().expect("no more rows are unpacked than were found");
        }
        self.run.numbers
    }

    /// The next row's bytes, with those that follow it in its run.
    #[inline(always)]
    fn take_row(&mut self) -> &'a [u8] {
        let rows = self.rest_of_run();
        self.run.numbers = &rows[self.form.bytes..];
        self.ahead.advance(self.form.bytes);
        rows
    }

    /// Those of the row that was just taken.
    #[inline(always)]
    fn take_scales(&mut self) -> RowScales<'a> {
        self.unpacked += 1;
        match self.form.scales {
            Scales::None => RowScales::Wide(&[1.0]),
            Scales::Gathered(Matrix { values, stride }) => {
                RowScales::Wide(&values[(self.unpacked - 1) * stride..][..stride])
            }
            Scales::InRuns { stride } => {
                let own = self.run.scales;
                self.run.scales = own.get(stride..).unwrap_or_default();
                RowScales::Brief(own)
            }
        }
    }
}

#[derive(Clone, Copy)]
enum RowScales<'a> {
    Wide(&'a [f32]),
    Brief(&'a [bf16]),
}

impl RowScales<'_> {
    #[inline(always)]
    fn at(self, index: usize) -> f32 {
        match self {
            Self::Wide(scales) => *scales.get(index).unwrap_or(&scales[0]),
            Self::Brief(scales) => f32::from_bits(u32::from(scales[index].to_bits()) << 16),
        }
    }
}

pub fn unpack<S: Simd>(simd: S, from: &mut StoredRows<'_>, to: &mut [f32]) {
    // A function that is passed by its name is called through a wrapper, which may not be inlined.
    macro_rules! with {
        ($rows:ident, $widen:ident) => {
            vectorized!(
                simd,
                $rows(
                    simd,
                    from,
                    to,
                    #[inline(always)]
                    |bytes| $widen(simd, bytes),
                )
            )
        };
    }
    match from.form.encoding {
        _ if from.are_unpacked_already() => from.copy(bytemuck::cast_slice_mut(to)),
        Encoding::F32 => with!(floats, from_f32),
        Encoding::F16 => with!(floats, from_f16),
        Encoding::BF16 => with!(floats, from_bf16),
        Encoding::I8 => with!(scaled, from_i8),
        Encoding::FP8 => with!(scaled, from_fp8),
        Encoding::Nibble => with!(scaled, from_nibbles),
    }
}

/// `widen` takes the `BYTES` of one vector.
#[inline(always)]
fn floats<S: Simd, const BYTES: usize>(
    simd: S,
    from: &mut StoredRows<'_>,
    to: &mut [f32],
    widen: impl Fn(&[u8; BYTES]) -> f32x16<S>,
) {
    let features = from.form.features;
    let (mut to, per_row) = (to.as_chunks_mut::<LANES>().0, features.div_ceil(LANES));
    // Rows of whole vectors and nothing else are one long list of them.
    while features.is_multiple_of(LANES) && from.form.bytes == per_row * BYTES && !to.is_empty() {
        let rest = from.rest_of_run();
        let most = rest.len().min(to.len() * BYTES);
        let ahead = from.ahead.take(most);
        // Near the end, nothing is left to ask for but these.
        let ahead = if ahead.is_empty() { &rest[..most] } else { ahead };
        let vectors = rest.as_chunks().0.iter().zip(ahead.as_chunks::<BYTES>().0);
        for ((bytes, later), to) in vectors.zip(&mut *to) {
            prefetch(&later[0]);
            widen(bytes).store_slice(to);
        }
        (from.run.numbers, to) = (&rest[ahead.len()..], &mut to[ahead.len() / BYTES..]);
    }
    let lanes = i32x16::simd_from(simd, from_fn(|lane| lane as i32));
    let zeros = f32x16::splat(simd, 0.0);
    while !to.is_empty() {
        let row = from.take_row();
        for (vector, to) in to[..per_row].iter_mut().enumerate() {
            let is_real = lanes.simd_lt((features - vector * LANES) as i32);
            is_real.select(widen_first(&row[vector * BYTES..], &widen), zeros).store_slice(to);
        }
        to = &mut to[per_row..];
    }
}

#[inline(always)]
fn scaled<S: Simd, const BYTES: usize>(
    _: S,
    from: &mut StoredRows<'_>,
    to: &mut [f32],
    widen: impl Fn(&[u8; BYTES]) -> f32x16<S>,
) {
    const BLOCK: usize = SCALED_FEATURES / LANES;
    let features = from.form.features;
    for to in to.chunks_exact_mut(padded(features)) {
        let (row, scales) = (from.take_row(), from.take_scales());
        let (blocks, rest) = to.split_at_mut(features - features % SCALED_FEATURES);
        let blocks = blocks.as_chunks_mut::<LANES>().0.as_chunks_mut::<BLOCK>().0;
        let numbers = row.as_chunks::<BYTES>().0.as_chunks::<BLOCK>().0;
        for (block, ([low, high], [to_low, to_high])) in
            numbers.iter().zip(&mut *blocks).enumerate()
        {
            let [low, high] = scale::<S, BYTES>([widen(low), widen(high)], scales, block);
            low.store_slice(to_low);
            high.store_slice(to_high);
        }
        for (vector, to) in (BLOCK * blocks.len()..).zip(rest.as_chunks_mut::<LANES>().0) {
            let numbers = widen_first(&row[vector * BYTES..], &widen);
            scale::<S, BYTES>([numbers; 2], scales, vector / BLOCK)[0].store_slice(to);
        }
        if !features.is_multiple_of(LANES) {
            to[features..].fill(0.0);
        }
    }
}

#[inline(always)]
fn scale<S: Simd, const BYTES: usize>(
    [low, high]: [f32x16<S>; 2],
    scales: RowScales<'_>,
    block: usize,
) -> [f32x16<S>; 2] {
    let are_nibbles = BYTES < LANES;
    if are_nibbles {
        let (scale, least) = (scales.at(2 * block), scales.at(2 * block + 1));
        return [low.mul_add(scale, least), high.mul_add(scale, least)];
    }
    [low * scales.at(block), high * scales.at(block)]
}

/// The first vector of `bytes`, which may end within it.
#[inline(always)]
fn widen_first<S: Simd, const BYTES: usize>(
    bytes: &[u8],
    widen: &impl Fn(&[u8; BYTES]) -> f32x16<S>,
) -> f32x16<S> {
    if let Some(first) = bytes.first_chunk() {
        return (*widen)(first);
    }
    let mut padded = [0; BYTES];
    padded[..bytes.len()].copy_from_slice(bytes);
    (*widen)(&padded)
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
            let form = RowForm { encoding, features, bytes: bytes.len(), scales: Scales::None };
            let runs = [StoredRun { numbers: bytes, scales: &[] }];
            level.arithmetic().unpack(&mut StoredRows::new(form, &runs), &mut found);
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
