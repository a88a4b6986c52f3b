//! Reads a mask that was saved for another library, if it can mean only one thing.

use super::format::RawTensor;
use crate::front_end::Rows;
use crate::front_end::{Result, bail, ensure};
use crate::ndarray::{Axis, Dimension};
use crate::{Inputs, Tensor};

/// The input that it is, `mask` or `bias`, in a shape that broadcasts to `[B, H, Nq, Nk]`.
pub fn convert(
    written: &str,
    raw: &RawTensor,
    others: &Inputs<Tensor<'_>>,
) -> Result<(&'static str, Tensor<'static>)> {
    let source = written.to_ascii_lowercase();
    let (name, tensor) = match raw.is_float() {
        true => ("bias", additive(raw)?),
        false => ("mask", boolean(&source, raw)?),
    };
    // One row of typed scores has no axes to confuse.
    if others.q.is_none() && others.scores.is_none() {
        return Ok((name, tensor));
    }
    let rows = Rows::of(others)?;
    let tensor = match starts_with_batch(&source, tensor.shape(), &rows)? {
        true => with_head_axis(&tensor),
        false => tensor,
    };
    if let Ok(visible) = tensor.as_array::<bool>()
        && let [.., queries, keys] = *visible.shape()
        && queries == keys
        && keys > 1
    {
        let sees_itself = |at: &[usize]| at[at.len() - 2] == at[at.len() - 1];
        ensure!(
            visible.indexed_iter().any(|(at, &is_true)| is_true && sees_itself(at.slice())),
            "it is false for every query's own key, so true may mean hidden, as in PyTorch's \
             nn.MultiheadAttention. Name it `mask`, with true for visible"
        );
    }
    Ok((name, tensor))
}

fn additive(raw: &RawTensor) -> Result<Tensor<'static>> {
    let tensor = raw.to_floats()?;
    let values = tensor.to_f32();
    ensure!(
        values.iter().any(|&x| x < 0.0) || values.iter().all(|&x| x == 0.0),
        "its floats are never negative, so they may mark keys or be added to the scores. Save it \
         as a bool `mask`, with true for visible, or name it `bias`, or leave it out with --ignore"
    );
    Ok(tensor)
}

/// True is visible in PyTorch's `scaled_dot_product_attention` and in transformers.
fn boolean(source: &str, raw: &RawTensor) -> Result<Tensor<'static>> {
    ensure!(
        matches!(source, "attn_mask" | "attention_mask"),
        "under this name, true means visible in some libraries and hidden in others. Name it \
         `mask`, with true for visible and a shape that broadcasts to [B, H, Nq, Nk], or leave it \
         out with --ignore"
    );
    raw.to_mask()
}

/// Whether it is `[B, Nk]` or `[B, Nq, Nk]`, which broadcasting would read otherwise.
fn starts_with_batch(source: &str, shape: &[usize], rows: &Rows) -> Result<bool> {
    let (first, otherwise, axis) = match *shape {
        [first, _] => (first, rows.queries, "queries"),
        [first, _, _] => (first, rows.heads, "heads"),
        _ => return Ok(false),
    };
    if first == 1 || first != rows.sequences {
        return Ok(false);
    }
    match source {
        _ if first != otherwise => Ok(true),
        // PyTorch broadcasts it.
        "attn_mask" => Ok(false),
        _ => bail!(
            "the first axis of {shape:?} may be the sequences or the {axis}. Give it all four \
             axes, as in [B, 1, 1, Nk]"
        ),
    }
}

fn with_head_axis(tensor: &Tensor<'_>) -> Tensor<'static> {
    let mut values = tensor.to_f32();
    while values.ndim() < 4 {
        values.insert_axis_inplace(Axis(1));
    }
    Tensor::from(values).cast(tensor.dtype())
}
