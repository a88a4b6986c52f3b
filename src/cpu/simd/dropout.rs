//! Dropout's random bits for a run of keys, as plain loops over lanes that the compiler vectorises.

use super::LANES;
use crate::spec::Dropout;

/// Each counter gives 16 bits to each of four keys.
const KEYS_AT_ONCE: usize = 4 * LANES;

/// Dropout for one query.
#[derive(Clone, Copy)]
pub struct Dropping {
    head_key: [u32; 2],
    query: u32,
    threshold: u32,
    gain: f32,
}

impl Dropping {
    pub fn new(dropout: &Dropout, indices: [i32; 3]) -> Self {
        let [b, h, query] = indices.map(i32::cast_unsigned);
        let [[x], [y]] = threefry(dropout.seed_words(), [b], [h]);
        let (threshold, gain) = (dropout.threshold(), dropout.gain() as f32);
        Self { head_key: [x, y], query, threshold, gain }
    }
}

/// Threefry-2x32 with 13 rounds (Salmon et al., 2011), of `N` counters.
#[inline(always)]
fn threefry<const N: usize>(key: [u32; 2], mut x: [u32; N], mut y: [u32; N]) -> [[u32; N]; 2] {
    let words = [key[0], key[1], key[0] ^ key[1] ^ 0x1bd1_1bda];
    macro_rules! rounds {
        ($turn:literal: $($rotation:literal),*) => {
            for lane in 0..N {
                x[lane] = x[lane].wrapping_add(words[$turn % 3]);
                y[lane] = y[lane].wrapping_add(words[($turn + 1) % 3].wrapping_add($turn));
                $(
                    x[lane] = x[lane].wrapping_add(y[lane]);
                    y[lane] = y[lane].rotate_left($rotation) ^ x[lane];
                )*
            }
        };
    }
    rounds!(0: 13, 15, 26, 6);
    rounds!(1: 17, 29, 16, 24);
    rounds!(2: 13, 15, 26, 6);
    rounds!(3: 17);
    [x, y]
}

#[inline(always)]
pub fn gains(dropping: &Dropping, first_key: u32, mut to: &mut [f32]) {
    let &Dropping { head_key, query, threshold, gain } = dropping;
    let (mut key, mut skipped) = (first_key & !3, first_key as usize % 4);
    while !to.is_empty() {
        let counters = std::array::from_fn(|lane| key.wrapping_add(4 * lane as u32) / 4);
        let [x, y] = threefry::<LANES>(head_key, [query; LANES], counters);
        let mut words = [[0; 2]; LANES];
        for lane in 0..LANES {
            words[lane] = [x[lane].to_le(), y[lane].to_le()];
        }
        let bits: &[u16] = &bytemuck::cast_slice(words.as_flattened())[skipped..];
        let own;
        (own, to) = to.split_at_mut(bits.len().min(to.len()));
        for (to, &bits) in own.iter_mut().zip(bits) {
            *to = if u32::from(u16::from_le(bits)) < threshold { 0.0 } else { gain };
        }
        (key, skipped) = (key.wrapping_add(KEYS_AT_ONCE as u32), 0);
    }
}
