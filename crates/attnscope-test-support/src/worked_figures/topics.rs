//! What each option does to attention, in figures. The tests hold every backend to them.

use super::experiment::{Experiment, Figure, Source, mean};
use crate::files::read_f32;
use crate::inputs::normal;
use attnscope::analysis::{TemperatureRule, entropy_floor};
use attnscope::ndarray::{ArrayD, s};
use attnscope::{Attention, Inputs, Mask, Measure, Stats, Tensor};

/// One set of statistics serves them all, since each set compiles a shader of its own.
fn softmax(
    title: String,
    attention: Attention,
    scores: impl Into<Tensor<'static>>,
    figures: Vec<Figure>,
) -> Experiment {
    let attention = attention.stats(Stats::all().per_row());
    Experiment { title, attention, inputs: Inputs::from_scores(scores), figures }
}

/// Temperature takes a row from one-hot to uniform.
pub fn temperature() -> Vec<Experiment> {
    let table = [
        (0.001, 1.0, 0.0),
        (0.2, 0.9860, 0.0824),
        (0.5, 0.7527, 0.8642),
        (1.0, 0.4565, 1.5729),
        (2.0, 0.2753, 1.9230),
        (5.0, 0.1783, 2.0523),
        (20.0, 0.1373, 2.0777),
        (1000.0, 0.1252, 2.0794),
    ];
    Vec::from(table.map(|(temperature, max_weight, entropy)| {
        softmax(
            format!("temperature {temperature}"),
            Attention::new().temperature(temperature),
            vec![3.0f32, 2.1, 1.5, 0.4, -0.2, 1.8, -0.8, 0.9],
            vec![Figure::mean("max_weight", max_weight), Figure::mean("entropy", entropy)],
        )
    }))
}

/// `exp(entropy)` is the number of keys that a row in effect spreads over.
pub fn width() -> Vec<Experiment> {
    let table = [
        ("one-hot", [0.0f32, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0], 0.0, 1.0),
        ("uniform over 8", [0.125; 8], 2.0794, 8.0),
        ("peaked at 0.7", [0.7, 0.15, 0.05, 0.03, 0.02, 0.02, 0.02, 0.01], 1.0700, 2.915),
    ];
    Vec::from(table.map(|(title, weights, entropy, width)| Experiment {
        title: title.into(),
        attention: Attention::new(),
        inputs: Inputs::from_weights(weights.to_vec()),
        figures: vec![
            Figure::mean("entropy", entropy),
            Figure::new("width", Source::Statistic("entropy"), width, |h| mean(h).exp())
                .within(1e-3),
        ],
    }))
}

/// The scale `1 / sqrt(D)` keeps entropy steady as heads grow. Without it, rows turn one-hot.
pub fn head_size() -> Vec<Experiment> {
    // The figures and these draws each have a standard error under 0.01.
    let (draws, bound) = (4000, 0.04);
    let table = [(4, 1.760, 2.378), (16, 0.903, 2.367), (64, 0.409, 2.356), (256, 0.188, 2.354)];
    let both_scales = |(size, unscaled, scaled)| {
        let inputs = Inputs::from_qk(normal(1, &[draws, 1, size]), normal(2, &[draws, 16, size]));
        let attn = Attention::new().stats(Stats::ENTROPY);
        let scales = [("1", attn.clone().scale(1.0), unscaled), ("1 / sqrt(D)", attn, scaled)];
        scales.map(|(scale, attention, entropy)| Experiment {
            title: format!("D = {size}, scale {scale}"),
            attention,
            inputs: inputs.clone(),
            figures: vec![Figure::mean("entropy", entropy).within(bound)],
        })
    };
    table.into_iter().flat_map(both_scales).collect()
}

/// More keys dilute the largest weight.
pub fn dilution() -> Vec<Experiment> {
    let table = [(3, 4000, 8, 0.362, 0.01), (4, 500, 1024, 0.016, 0.002)];
    Vec::from(table.map(|(seed, draws, keys, max_weight, bound)| {
        let figures = vec![Figure::mean("max_weight", max_weight).within(bound)];
        softmax(format!("{keys} keys"), Attention::new(), normal(seed, &[draws, keys]), figures)
    }))
}

/// With weak scores, softmax_1's sink gets about as much as each key.
pub fn softmax_1() -> Vec<Experiment> {
    Vec::from([(1.0, 0.1653), (0.3, 0.1665), (0.05, 0.1667)].map(|(scale, sink_mass)| {
        softmax(
            format!("scores times {scale}"),
            Attention::new().softmax_1().scale(scale),
            vec![0.2f32, -0.1, 0.0, 0.1, -0.2],
            vec![Figure::mean("sink_mass", sink_mass)],
        )
    }))
}

/// Two favoured first keys draw half of all the weight.
pub fn sink() -> Vec<Experiment> {
    let shares = [(0, 0.4117), (1, 0.0705), (10, 0.0318)].map(|(key, share): (usize, _)| {
        let name = format!("key_mass[{key}] / 24");
        Figure::new(name, Source::Statistic("key_mass"), share, move |mass| mass[key] / 24.0)
    });
    let stats = Stats::all().per_row() | Stats::KEY_MASS | Stats::VISIBLE_QUERIES;
    vec![Experiment {
        title: "24 tokens, prefix 2".into(),
        attention: Attention::new().mask(Mask::causal()).prefix(2).stats(stats),
        inputs: Inputs::from_scores(read_f32("tests/data/sink_scores_24.safetensors", "scores")),
        figures: [Figure::mean("prefix_mass", 0.4821)].into_iter().chain(shares).collect(),
    }]
}

/// Keeping the first keys brings a window closer to full attention, in the rows that lose keys.
pub fn eviction() -> Vec<Experiment> {
    Vec::from([(0, 0.3804), (2, 0.2156)].map(|(kept, variation)| {
        let windowed = Attention::new().mask(Mask::causal().window(8).keep_first(kept));
        let source = Source::Measure(Measure::TotalVariation(windowed));
        let late_rows = |rows: ArrayD<f64>| rows.slice(s![8..]).sum() / 32.0;
        softmax(
            format!("window 8, keep_first {kept}"),
            Attention::new().mask(Mask::causal()),
            read_f32("tests/data/sink_scores_40.safetensors", "scores"),
            vec![Figure::new("total variation", source, variation, late_rows)],
        )
    }))
}

/// YaRN cools only contexts past the trained length. A score of 1 becomes `1 / temperature`.
pub fn yarn() -> Vec<Experiment> {
    let rule = TemperatureRule::yarn(4096).expect("a length above 0");
    Vec::from([(2048, 1.0), (4096, 1.0), (32 * 4096, 0.551493)].map(|(keys, temperature)| {
        let source = Source::Statistic("max_logit");
        let figure = Figure::new("temperature", source, temperature, |z| mean(z).recip());
        softmax(
            format!("{keys} keys, 4096 trained"),
            Attention::new().temperature(rule.temperature(keys)),
            vec![1.0f32, 0.0],
            vec![figure.within(1e-6)],
        )
    }))
}

/// Zhai et al. (2023): of 8 logits with a 2-norm of 3, one high and seven low have the least entropy.
pub fn floor() -> Vec<Experiment> {
    let mut scores = vec![-3.0 / 56f32.sqrt(); 8];
    scores[0] *= -7.0;
    let floor = f64::from(entropy_floor(8, 3.0).expect("keys, and a finite norm"));
    let excess = move |entropy| mean(entropy) - floor;
    let figures = [
        Figure::mean("entropy", 0.957457),
        Figure::new("above the floor", Source::Statistic("entropy"), 0.0, excess),
    ];
    let figures = figures.map(|figure| figure.within(3e-5)).into();
    vec![softmax("8 logits of norm 3".into(), Attention::new(), scores, figures)]
}
