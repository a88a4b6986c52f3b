//! The gradients among a call's tensors and results.

use crate::table::{number, table};
use attnscope::Tensor;

/// Whether an input or a result of this name is the gradient of another.
pub fn is_gradient(name: &str) -> bool {
    name.starts_with("d_")
}

/// A line for each gradient among `results`, after an empty one. None if there are no gradients.
pub fn gradient_table(results: &[(&str, Tensor<'_>)]) -> Option<String> {
    let line = |(name, tensor): &(&str, Tensor<'_>)| {
        // In this order a NaN without its sign is the largest.
        let largest = tensor.to_f32().into_iter().map(f32::abs).max_by(f32::total_cmp);
        [name.to_string(), tensor.layout().to_string(), number(largest.unwrap_or(0.0).into())]
    };
    let lines: Vec<_> = results.iter().filter(|(name, _)| is_gradient(name)).map(line).collect();
    (!lines.is_empty())
        .then(|| format!("\n{}", table(["gradient", "tensor", "largest magnitude"], 2, lines)))
}
