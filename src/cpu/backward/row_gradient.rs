//! What the backward pass needs of a row as a whole.

use crate::cpu::attention::{FinishedRow, Normaliser};
use crate::cpu::simd::Differentiation;
use crate::cpu::tiling::Row;
use bytemuck::{Pod, Zeroable};
use std::f64::consts::LN_2;

/// The first three make a [`Differentiation`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RowGradient {
    normaliser: Normaliser,
    level: f32,
    slope: f32,
    // The row's shares of these gradients.
    pub of_sink: f32,
    pub of_temperature: f32,
}

/// The gradients of a row's results.
pub struct Incoming {
    /// The sum of each weight times its gradient.
    pub mean: f32,
    pub entropy: f32,
    pub lse: f32,
}

impl RowGradient {
    /// Its `of_temperature` lacks what the keys add.
    pub fn new(row: &Row, finished_row: &FinishedRow, incoming: Incoming) -> Self {
        let [mean, of_entropy, of_lse] =
            [incoming.mean, incoming.entropy, incoming.lse].map(f64::from);
        if finished_row.state.is_empty() {
            let of_sink = if of_lse.is_finite() { finished_row.sink_mass * of_lse } else { 0.0 };
            return Self { of_sink: of_sink as f32, ..Self::zeroed() };
        }
        let normaliser = finished_row.normaliser();
        if !(mean + of_entropy + of_lse + finished_row.factor).is_finite() {
            let nan = f32::NAN;
            return Self { normaliser, level: nan, slope: 0.0, of_sink: nan, of_temperature: nan };
        }
        // The logarithm is only ever multiplied by its weight, so 0 may give anything finite.
        let level = |weight: f64| {
            of_lse - mean - of_entropy * (weight.max(1e-37).ln() + finished_row.entropy)
        };
        let of_sink = finished_row.sink_mass * level(finished_row.sink_mass);
        Self {
            normaliser,
            level: level(finished_row.factor) as f32,
            slope: (-of_entropy * LN_2) as f32,
            of_sink: of_sink as f32,
            // The logits' gradients sum to `of_lse` with the sink's, so `m` needs no sum that would cancel.
            of_temperature: ((of_sink - of_lse) * finished_row.max_logit
                / f64::from(row.temperature)) as f32,
        }
    }

    pub fn differentiation(&self, row: &Row, scale: f32) -> Differentiation {
        let Self { normaliser, level, slope, .. } = *self;
        let mut weighing = normaliser.weighing(row.sharpness());
        // A row with NaN gradients makes `d_v` NaN too, though its weights may be sound.
        if level.is_nan() {
            weighing.factor = f32::NAN;
        }
        Differentiation { weighing, level, slope, scales: [row.temperature.recip(), scale] }
    }
}
