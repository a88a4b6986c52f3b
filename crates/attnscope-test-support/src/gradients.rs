//! Seeded incoming gradients for any call.

use super::Owned;
use super::inputs::normal;
use attnscope::{Inputs, Tensor};

/// Adds a unit-normal gradient for each result that takes one.
pub fn with_gradients(inputs: Owned) -> Owned {
    with_gradients_times(inputs, 1.0)
}

/// The same, `size` times as large. Each of many keys gets so little that 0 would be within the
/// accuracy table's bound, unless the loss makes up for that.
pub fn with_gradients_times(mut inputs: Owned, size: f32) -> Owned {
    let main = inputs.q.as_ref().or(inputs.scores.as_ref()).expect("q or scores");
    let (dtype, shape) = (main.dtype(), main.shape().to_vec());
    let rows = &shape[..shape.len() - 1];
    let random = |seed, shape: &[usize]| Tensor::from(normal(seed, shape) * size);
    if let Some(v) = &inputs.v {
        inputs.d_out = Some(random(100, &[rows, &v.shape()[rows.len()..]].concat()).cast(dtype));
    } else if inputs.scores.is_some() {
        inputs.d_weights = Some(random(100, &shape));
    }
    inputs.d_entropy(random(101, rows)).d_lse(random(102, rows))
}

/// Without the incoming gradients whose names are not in `kept`.
pub fn keeping_gradients<T: Clone>(inputs: &Inputs<T>, kept: &[&str]) -> Inputs<T> {
    let mut inputs = inputs.clone();
    for name in ["d_out", "d_weights", "d_entropy", "d_lse"] {
        inputs.field_mut(name).unwrap().take_if(|_| !kept.contains(&name));
    }
    inputs
}
