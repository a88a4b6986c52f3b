//! What later passes need of a row as a whole.

use super::simd::{Differentiation, Weighing};
use super::state::Ending;
use super::tile::Row;
use bytemuck::{Pod, Zeroable};
use std::f64::consts::LN_2;

/// Of the table that holds them.
pub const NAME: &str = "terms";
pub const WORDS: usize = size_of::<Terms>() / 4;

/// The first four are those of a [`Differentiation`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Terms {
    m: f32,
    factor: f32,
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

impl Terms {
    /// Enough to make the weights again.
    pub fn of_weights(ending: &Ending) -> Self {
        let Weighing { m, factor, .. } = ending.state.weighing(0.0, ending.factor as f32);
        Self { m, factor, ..Self::zeroed() }
    }

    /// Its `of_temperature` lacks what the keys add.
    pub fn new(row: &Row, ending: &Ending, incoming: Incoming) -> Self {
        let [mean, of_entropy, of_lse] =
            [incoming.mean, incoming.entropy, incoming.lse].map(f64::from);
        if ending.state.is_empty() {
            let of_sink = if of_lse.is_finite() { ending.sink_mass * of_lse } else { 0.0 };
            return Self { of_sink: of_sink as f32, ..Self::zeroed() };
        }
        if !(mean + of_entropy + of_lse + ending.factor).is_finite() {
            let nan = f32::NAN;
            return Self {
                level: nan,
                of_sink: nan,
                of_temperature: nan,
                ..Self::of_weights(ending)
            };
        }
        // The logarithm is only ever multiplied by its weight, so 0 may give anything finite.
        let level =
            |weight: f64| of_lse - mean - of_entropy * (weight.max(1e-37).ln() + ending.entropy);
        let of_sink = ending.sink_mass * level(ending.sink_mass);
        Self {
            level: level(ending.factor) as f32,
            slope: (-of_entropy * LN_2) as f32,
            of_sink: of_sink as f32,
            // The logits' gradients sum to `of_lse` with the sink's, so `m` needs no sum that would cancel.
            of_temperature: ((of_sink - of_lse) * ending.max_logit / f64::from(row.temperature))
                as f32,
            ..Self::of_weights(ending)
        }
    }

    pub fn weighing(&self, row: &Row) -> Weighing {
        Weighing { m: self.m, sharpness: row.sharpness(), factor: self.factor }
    }

    pub fn differentiation(&self, row: &Row, scale: f32) -> Differentiation {
        // A row that spoils the gradients spoils `d_v` too, though its weights may be sound.
        let factor = if self.level.is_nan() { f32::NAN } else { self.factor };
        let (weighing, Self { level, slope, .. }) =
            (Weighing { factor, ..self.weighing(row) }, *self);
        Differentiation { weighing, level, slope, scales: [row.temperature.recip(), scale] }
    }
}
