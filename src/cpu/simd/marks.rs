//! Picks keys out of a row, as a bit for each.

use super::LANES;
use fearless_simd::prelude::*;

/// The keys that one word has bits for, from the lowest up.
pub const MARKS: usize = u64::BITS as usize;

#[inline(always)]
pub fn reaching<S: Simd>(simd: S, logits: &[f32], bar: f32, to: &mut [u64]) {
    for (logits, to) in logits.chunks(MARKS).zip(to) {
        *to = 0;
        for (vector, logits) in logits.chunks_exact(S::f32s::LEN).enumerate() {
            let reach = S::f32s::from_slice(simd, logits).simd_ge(bar);
            *to |= reach.to_bitmask() << (vector * S::f32s::LEN);
        }
    }
}

/// Takes each lane's largest logit, and returns the one of those that `count` of them reach.
#[inline(always)]
pub fn reached_by(logits: &[f32], count: usize) -> f32 {
    let mut most = [f32::NEG_INFINITY; LANES];
    for block in logits.as_chunks::<LANES>().0 {
        most.iter_mut().zip(block).for_each(|(most, &x)| *most = if x > *most { x } else { *most });
    }
    let mut reached_by = [0u32; LANES];
    for other in most {
        reached_by.iter_mut().zip(most).for_each(|(lanes, own)| *lanes += u32::from(other >= own));
    }
    let mut bar = f32::NEG_INFINITY;
    for (x, lanes) in most.into_iter().zip(reached_by) {
        let x = if lanes as usize >= count { x } else { f32::NEG_INFINITY };
        bar = if x > bar { x } else { bar };
    }
    bar
}
