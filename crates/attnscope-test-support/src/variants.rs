//! One score function and one mask function that tables steer, so that tests share their shaders.

use super::Owned;
use super::inputs::{Shape, normal};
use attnscope::functions::{Table, documents, t5_bucket};
use attnscope::ndarray::Array2;
use attnscope::{Attention, Gradients, Stats};

const DOCUMENTS: Table<i32> = Table::integers(0);
const BIAS: Table<f32> = Table::floats(1);
/// For each head, the remainders that the mask and the score function hide. -1 hides nothing.
const HOLES: Table<i32> = Table::integers(2);
const GATES: Table<f32> = Table::floats(3);

/// Adds both functions, dropout, the top keys, and the gradients of the tables.
pub fn every_variant(attn: Attention, stats: Stats) -> Attention {
    attn.mask_mod(|b, h, i, j| documents(DOCUMENTS, b, i, j) & ((i + j) % 7).ne(HOLES.at([h])))
        .score_mod(|score, b, h, i, j| {
            let gate = 1.0 + GATES.at([b, j]).tanh() / 2.0;
            let bias = BIAS.at([t5_bucket(8, 20, true, i, j), h]);
            ((2 * i - j) % 11).eq(HOLES.at([h])).select(f32::NEG_INFINITY, score * gate + bias)
        })
        .dropout(0.25, 0x1234_5678_9abc_def0)
        .gradients(Gradients::TABLE_1 | Gradients::TABLE_3)
        .top(3)
        .stats(stats | Stats::TOP_KEYS)
}

/// The gradients of [`every_variant`], with those of `bias` and `alibi`.
pub const EVERY_GRADIENT: Gradients =
    Gradients::BIAS.union(Gradients::ALIBI).union(Gradients::TABLE_1).union(Gradients::TABLE_3);

/// Adds the tables of [`every_variant`]. Documents have about `document` tokens, and the last keys lie
/// past the end of the gates. Odd heads have holes, so only even ones can have full tiles.
pub fn with_tables(shape: Shape, document: usize, inputs: Owned) -> Owned {
    let Shape { batch, heads, queries, keys, seed, .. } = shape;
    let of_token = |(sequence, token)| (token / (document + 5 * sequence)) as i32;
    inputs
        .table_0(Array2::from_shape_fn((batch.max(1), queries.max(keys).max(1)), of_token))
        .table_1(normal(seed ^ 30, &[8, heads.max(1)]))
        .table_2(Vec::from_iter((0..heads.max(1) as i32).map(|head| head % 2 * 4 - 1)))
        .table_3(normal(seed ^ 31, &[batch.max(1), (keys - keys / 8).clamp(1, 300)]))
}
