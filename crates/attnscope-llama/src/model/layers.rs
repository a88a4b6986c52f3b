//! The layers that are not attention. They run on the CPU, with a row for each token.

use super::checkpoint::Checkpoint;
use anyhow::Result;
use attnscope::ndarray::linalg::{general_mat_mul, general_mat_vec_mul};
use attnscope::ndarray::{Array1, Array2, ArrayView2, Axis};
use rayon::prelude::*;

pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Array2<f32>,
    bias: Option<Array1<f32>>,
}

impl Linear {
    pub fn take(
        weights: &mut Checkpoint,
        name: &str,
        outputs: usize,
        inputs: usize,
    ) -> Result<Self> {
        let weight = weights.take(&format!("{name}.weight"), [outputs, inputs])?;
        let bias = format!("{name}.bias");
        Ok(Self {
            weight,
            bias: weights.has(&bias).then(|| weights.take(&bias, outputs)).transpose()?,
        })
    }

    pub fn apply(&self, x: ArrayView2<'_, f32>) -> Array2<f32> {
        let mut y = Array2::zeros((x.nrows(), self.weight.nrows()));
        // Threads share out the weights, so each is read once even for a single token.
        let share = self.weight.nrows().div_ceil(rayon::current_num_threads());
        let weights = self.weight.axis_chunks_iter(Axis(0), share);
        let parts: Vec<_> = weights.zip(y.axis_chunks_iter_mut(Axis(1), share)).collect();
        parts.into_par_iter().for_each(|(weight, mut y)| match x.nrows() {
            1 => general_mat_vec_mul(1.0, &weight, &x.row(0), 0.0, &mut y.row_mut(0)),
            _ => general_mat_mul(1.0, &x, &weight.t(), 0.0, &mut y),
        });
        if let Some(bias) = &self.bias {
            y += bias;
        }
        y
    }
}

pub struct RmsNorm {
    weight: Array1<f32>,
    epsilon: f32,
}

impl RmsNorm {
    pub fn take(weights: &mut Checkpoint, name: &str, width: usize, epsilon: f32) -> Result<Self> {
        Ok(Self { weight: weights.take(&format!("{name}.weight"), width)?, epsilon })
    }

    pub fn apply(&self, x: ArrayView2<'_, f32>) -> Array2<f32> {
        let mut y = x.to_owned();
        for mut row in y.rows_mut() {
            let scale = (row.dot(&row) / row.len() as f32 + self.epsilon).sqrt().recip();
            row.zip_mut_with(&self.weight, |value, weight| *value *= scale * weight);
        }
        y
    }
}

/// SwiGLU.
pub struct FeedForward {
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl FeedForward {
    pub fn take(weights: &mut Checkpoint, name: &str, width: usize, inner: usize) -> Result<Self> {
        Ok(Self {
            gate: Linear::take(weights, &format!("{name}.gate_proj"), inner, width)?,
            up: Linear::take(weights, &format!("{name}.up_proj"), inner, width)?,
            down: Linear::take(weights, &format!("{name}.down_proj"), width, inner)?,
        })
    }

    pub fn apply(&self, x: ArrayView2<'_, f32>) -> Array2<f32> {
        let mut inner = self.up.apply(x);
        inner.zip_mut_with(&self.gate.apply(x), |up, gate| *up *= gate / (1.0 + (-gate).exp()));
        self.down.apply(inner.view())
    }
}
