//! Calls that between them need each kind of shader that `run` has. `scripts/web` runs them in
//! Chromium too.

use crate::Owned;
use crate::gradients::with_gradients;
use crate::inputs::{Shape, every_option, weights};
use crate::serving::{batch, packed, paged, quantised, ragged};
use crate::variants::{EVERY_GRADIENT, every_variant, with_tables};
use attnscope::{Attention, DType, Inputs, Mask, Stats};

/// Past one tile of rows and of keys, with a shorter second sequence.
pub fn tiled() -> Shape {
    Shape::new(35, 70).batch(2).heads(2, 1)
}

/// Options and tensors, by name.
pub fn calls() -> Vec<(&'static str, Attention, Owned)> {
    let every_statistic = every_option().stats(Stats::all());
    let long = Shape::new(2, 9001).heads(2, 1);
    let widest = Shape::new(9, 41).heads(2, 1).features(512, 512);
    // Rows of 8 move four features at a time, and odd ones one at a time.
    let f16 = tiled().features(8, 5).dtype(DType::F16);
    let bf16 = tiled().features(3, 8).dtype(DType::BF16);
    let unwindowed = every_option().mask(Mask::causal());
    let scores = |shape: Shape| shape.with_every_tensor(shape.scores());
    let per_row = every_option().stats(Stats::all().per_row());
    // These need the most bindings, and the most workgroup memory.
    let scales: [&[usize]; 2] = [&[6, 2, 80, 1], &[2, 1, 1]];
    let stored = |dtype| ragged(quantised(batch().every_tensor(), dtype, scales));
    let latent = Shape::new(2, 41).heads(4, 1).features(576, 512).dtype(DType::F16);
    let variants = every_variant(every_option(), Stats::ENTROPY).gradients(EVERY_GRADIENT);
    let tall = Shape { queries: 70, ..tiled() };
    let trained = |main| with_gradients(with_tables(tall, 40, tall.with_every_tensor(main)));
    vec![
        ("i8 in pages, every option", per_row.clone(), paged(stored(DType::I8), 5)),
        (
            "fp8, packed",
            every_option().stats(Stats::all() - Stats::WEIGHTS),
            packed(stored(DType::FP8)),
        ),
        ("f16, head sizes 576 and 512", Attention::new(), latent.qkv()),
        ("bf16, odd keys, no option", Attention::new(), bf16.qkv()),
        ("every option", every_option(), tiled().every_tensor()),
        ("f16, odd values", per_row.clone(), f16.every_tensor()),
        ("split keys", unwindowed.clone(), long.every_tensor()),
        (
            "every statistic, no values",
            every_statistic.clone(),
            tiled().with_every_tensor(tiled().qk()),
        ),
        ("every variant", variants.clone(), trained(tall.qkv())),
        ("softmax, every variant", variants, trained(tall.scores())),
        ("gradients", per_row, with_gradients(tiled().every_tensor())),
        ("gradients at head size 512", every_option(), with_gradients(widest.every_tensor())),
        ("softmax, every statistic", every_statistic, scores(tiled())),
        ("softmax of split rows", unwindowed, scores(long)),
        ("softmax gradients", every_option(), with_gradients(scores(tiled()))),
        ("given weights", Attention::new(), Inputs::from_weights(weights(1, &[3, 9001], 0.9))),
    ]
}
