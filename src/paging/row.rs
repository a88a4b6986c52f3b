//! How one token of one KV head is stored: a row of 32-bit words for its key, and one for its value.
//!
//! | row | holds, in this order |
//! | --- | --- |
//! | key | the key's numbers; the scales of the key's blocks, then of the value's; the history |
//! | value | the value's numbers |
//!
//! Numbers are packed from the low bits up, and padded to whole quads and whole words. A block is
//! 32 features. In q8 a number is a signed byte times the block's scale, a bf16. In q4 it is four
//! bits times the scale, plus the block's least value, another bf16. Only a cache with heavy keys has
//! the history: the token's place in its stream in two words, the weight that it has drawn, and a
//! spare word.
//!
//! `shaders/cache/append.wgsl` writes the same rows, and saved sequences hold them.

use crate::spec::{CacheConfig, CacheType, SCALED_FEATURES};
use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

const BLOCK: usize = SCALED_FEATURES;
/// Far enough above the subnormals that dividing by it is safe on any GPU.
const LEAST_SCALE: f32 = 1.0 / (1u128 << 120) as f32;
const NAN_SCALE: u16 = 0x7fc0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RowFormat {
    pub cache_type: CacheType,
    /// Of keys and of values, like the other pairs.
    pub features: [usize; 2],
    pub number_words: [usize; 2],
    /// 0 for floats.
    pub blocks: [usize; 2],
    /// Where the history starts in a key's row, if there is one.
    pub history: Option<usize>,
    pub words: [usize; 2],
}

impl CacheConfig {
    /// The memory that one token's keys and values take, over all its heads.
    pub fn bytes_per_token(&self) -> usize {
        self.kv_heads * RowFormat::new(self).bytes()
    }
}

impl RowFormat {
    pub fn new(config: &CacheConfig) -> Self {
        let (cache_type, features) = (config.cache_type, [config.head_dim, config.value_dim]);
        let bits = if cache_type == CacheType::Q4 { 4 } else { 8 * cache_type.dtype().size() };
        let number_words = features.map(|count| (count.next_multiple_of(4) * bits).div_ceil(32));
        let blocks =
            features.map(|count| if cache_type.is_quantised() { count.div_ceil(BLOCK) } else { 0 });
        let halves = (blocks[0] + blocks[1]) * if cache_type == CacheType::Q4 { 2 } else { 1 };
        let end = number_words[0] + halves.div_ceil(2);
        let history = config.keep_heavy.map(|_| end);
        let words = [end + history.map_or(0, |_| 4), number_words[1]];
        Self { cache_type, features, number_words, blocks, history, words }
    }

    /// Of both rows.
    pub fn bytes(&self) -> usize {
        4 * (self.words[0] + self.words[1])
    }

    /// A few features of a trained key are far larger than the rest, and would set its blocks'
    /// scales. So each whole block of a quantised key is multiplied by a Hadamard matrix, which
    /// spreads them. The key is first divided by 32, so that nothing overflows.
    pub fn mix_key(&self, key: &mut [f32]) {
        if self.cache_type.is_quantised() {
            key.iter_mut().for_each(|feature| *feature /= BLOCK as f32);
            key.as_chunks_mut().0.iter_mut().for_each(hadamard);
        }
    }

    /// Its product with a mixed key is then 1/32 of what it was.
    pub fn mix_query(&self, query: &mut [f32]) {
        let whole = query.len() / BLOCK * BLOCK;
        self.mix_key(&mut query[..whole]);
    }

    /// Writes all of both rows but the history. The key has been rotated and mixed.
    pub fn encode(&self, [key, value]: [&[f32]; 2], [key_row, value_row]: [&mut [u32]; 2]) {
        let (key_numbers, scales) = key_row.split_at_mut(self.number_words[0]);
        let mut scales = cast_slice_mut::<_, u16>(scales).iter_mut();
        let mut push_scale = |bits| *scales.next().expect("room for each") = bits;
        for (from, to) in [(key, key_numbers), (value, value_row)] {
            to.fill(0);
            match self.cache_type {
                CacheType::F32 => cast_slice_mut(to)[..from.len()].copy_from_slice(from),
                CacheType::F16 => {
                    cast_slice_mut::<_, f16>(to)[..from.len()].convert_from_f32_slice(from)
                }
                CacheType::BF16 => {
                    cast_slice_mut::<_, bf16>(to)[..from.len()].convert_from_f32_slice(from)
                }
                CacheType::Q8 => {
                    let blocks = from.chunks(BLOCK).zip(cast_slice_mut(to).chunks_mut(BLOCK));
                    blocks.for_each(|(from, to)| push_scale(to_bytes(from, to)));
                }
                CacheType::Q4 => {
                    let blocks = from.chunks(BLOCK).zip(cast_slice_mut(to).chunks_mut(BLOCK / 2));
                    blocks.flat_map(|(from, to)| to_nibbles(from, to)).for_each(&mut push_scale);
                }
            }
        }
    }

    /// The key and the value that two rows hold.
    pub fn decode(&self, [key_row, value_row]: [&[u32]; 2], [key, value]: [&mut [f32]; 2]) {
        let scales: &[bf16] = cast_slice(&key_row[self.number_words[0]..]);
        for (row, to, first_block) in [(key_row, key, 0), (value_row, value, self.blocks[0])] {
            for (feature, to) in to.iter_mut().enumerate() {
                let block = first_block + feature / BLOCK;
                *to = match self.cache_type {
                    CacheType::F32 => f32::from_bits(row[feature]),
                    CacheType::F16 => cast_slice::<_, f16>(row)[feature].to_f32(),
                    CacheType::BF16 => cast_slice::<_, bf16>(row)[feature].to_f32(),
                    CacheType::Q8 => {
                        f32::from(cast_slice::<_, i8>(row)[feature]) * scales[block].to_f32()
                    }
                    CacheType::Q4 => {
                        let number = (row[feature / 8] >> (4 * (feature % 8)) & 15) as f32;
                        number * scales[2 * block].to_f32() + scales[2 * block + 1].to_f32()
                    }
                };
            }
        }
    }

    /// A token's place in its stream, and the weight that it has drawn.
    pub fn history(&self, key_row: &[u32]) -> Option<(u64, f32)> {
        let words = &key_row[self.history?..];
        Some((u64::from(words[0]) | u64::from(words[1]) << 32, f32::from_bits(words[2])))
    }

    /// Does nothing to a row that has no history.
    pub fn set_history(&self, key_row: &mut [u32], token: u64, weight: f32) {
        if let Some(at) = self.history {
            key_row[at..].copy_from_slice(&[
                token as u32,
                (token >> 32) as u32,
                weight.to_bits(),
                0,
            ]);
        }
    }
}

fn hadamard(block: &mut [f32; BLOCK]) {
    for step in [1, 2, 4, 8, 16] {
        for low in (0..BLOCK).filter(|low| low & step == 0) {
            let (a, b) = (block[low], block[low + step]);
            (block[low], block[low + step]) = (a + b, a - b);
        }
    }
}

/// The least bf16 that is no lower, so that every number stays in range.
fn scale_for(step: f32) -> bf16 {
    bf16::from_bits(((step.max(LEAST_SCALE).to_bits() + 0xffff) >> 16) as u16)
}

fn to_bytes(block: &[f32], to: &mut [i8]) -> u16 {
    if !block.iter().all(|x| x.is_finite()) {
        return NAN_SCALE;
    }
    let scale = scale_for(block.iter().fold(0.0, |most: f32, x| most.max(x.abs())) / 127.0);
    let step = scale.to_f32();
    to.iter_mut().zip(block).for_each(|(to, x)| *to = (x / step).round_ties_even() as i8);
    scale.to_bits()
}

fn to_nibbles(block: &[f32], to: &mut [u8]) -> [u16; 2] {
    if !block.iter().all(|x| x.is_finite()) {
        return [NAN_SCALE, 0];
    }
    let (low, high) = block.iter().fold((f32::MAX, f32::MIN), |(a, b), &x| (a.min(x), b.max(x)));
    // Rounded down, but not to an infinity.
    let bits = (low.to_bits() + if low < 0.0 { 0xffff } else { 0 }) >> 16;
    let least = bf16::from_bits(bits.min(0xff7f) as u16);
    // Halves, so that no difference overflows.
    let above = |x: f32| 0.5 * x - 0.5 * least.to_f32();
    let scale = scale_for(above(high) / 7.5);
    for (feature, &x) in block.iter().enumerate() {
        let number = (2.0 * (above(x) / scale.to_f32())).round_ties_even().min(15.0) as u8;
        to[feature / 2] |= number << (4 * (feature % 2));
    }
    [scale.to_bits(), least.to_bits()]
}
