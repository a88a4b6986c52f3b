//! Common variants. Each is an ordinary function of symbols, to use or to copy and change.

use super::{Bool, Int, Table, Value};

/// A query sees only the keys of its own document. `ids` has the document of each token, `[B, N]`.
///
/// ```
/// use attnscope::functions::{Table, documents};
/// use attnscope::{Attention, Mask};
///
/// let ids = Table::integers(0); // [B, N]
/// let attn = Attention::new().mask(Mask::causal()).mask_mod(|b, _, i, j| documents(ids, b, i, j));
/// ```
pub fn documents<'a>(ids: Table<i32>, b: Int<'a>, i: Int<'a>, j: Int<'a>) -> Bool<'a> {
    ids.at([b, i]).eq(ids.at([b, j]))
}

/// Causal, except that every query sees the first `prefix` keys. `prefix` is a number, or a read of
/// a table such as `lengths.at([b])`.
pub fn prefix_lm<'a>(prefix: impl Value<'a, i32>, i: Int<'a>, j: Int<'a>) -> Bool<'a> {
    j.lt(prefix) | j.le(i)
}

/// Causal within each run of `size` tokens, as in Llama 4's local layers.
pub fn chunks<'a>(size: i32, i: Int<'a>, j: Int<'a>) -> Bool<'a> {
    j.ge(i / size * size) & j.le(i)
}

/// For an image of `[height, width]` tokens in row-major order, each query sees the `kernel` of
/// `[rows, columns]` tokens around it. At an edge the kernel moves inwards, as in NATTEN.
pub fn neighbourhood_2d<'a>(
    [height, width]: [i32; 2],
    kernel: [i32; 2],
    i: Int<'a>,
    j: Int<'a>,
) -> Bool<'a> {
    let is_near = |query: Int<'a>, key: Int<'a>, length: i32, size: i32| {
        let first = (query - size / 2).min(length.saturating_sub(size)).max(0);
        key.ge(first) & key.lt(first + size)
    };
    is_near(i / width, j / width, height, kernel[0])
        & is_near(i % width, j % width, width, kernel[1])
}

/// T5's bucket for a pair, from 0 to `buckets - 1`. Half are for exact distances, and the rest grow
/// logarithmically up to `max_distance`. An encoder is `bidirectional`, and gives half its buckets to
/// later keys. T5 has 32 buckets, a `max_distance` of 128, and a scale of 1.
///
/// ```
/// use attnscope::Attention;
/// use attnscope::functions::{Table, t5_bucket};
///
/// let bias = Table::floats(0); // [32, H], as T5's checkpoints store it
/// let attn = Attention::new()
///     .score_mod(|score, _, h, i, j| score + bias.at([t5_bucket(32, 128, true, i, j), h]));
/// ```
pub fn t5_bucket<'a>(
    buckets: i32,
    max_distance: i32,
    bidirectional: bool,
    i: Int<'a>,
    j: Int<'a>,
) -> Int<'a> {
    // Some distances lie exactly at the start of a bucket, and rounding must not decide their side.
    const NUDGE: f32 = 3e-5;
    let each_way = if bidirectional { buckets / 2 } else { buckets };
    let distance = if bidirectional { (i - j).abs() } else { (i - j).max(0) };
    let exact = each_way / 2;
    let growth = (each_way - exact) as f32 / (max_distance as f32 / exact as f32).ln();
    let steps = (distance.to_real() * (exact as f32).recip()).log() * growth + NUDGE;
    let bucket = distance.lt(exact).select(distance, (steps.to_int() + exact).min(each_way - 1));
    if bidirectional { bucket + j.gt(i).select(each_way, 0) } else { bucket }
}

/// Swin's index into its table of relative positions, for a window of `[height, width]` tokens in
/// row-major order. The table has `(2 * height - 1) * (2 * width - 1)` rows, and a column a head.
pub fn swin_relative_position<'a>([height, width]: [i32; 2], i: Int<'a>, j: Int<'a>) -> Int<'a> {
    let [height, width] = [height, width].map(|length| length.beside(i));
    let place = |token: Int<'a>| token / width * (2 * width - 1) + token % width;
    place(i) + place(height * width - 1) - place(j)
}
