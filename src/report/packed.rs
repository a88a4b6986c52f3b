//! Pads packed sequences into a batch, so that a picture's position is the same token of every text.

use crate::error::try_filled;
use crate::front_end::{Error, Result};
use crate::ndarray::{Array4, Axis, s};
use crate::spec::Request;
use crate::{Attention, Inputs, Tensor};
use std::ops::Range;

/// The same call with no starts.
pub fn as_batch(
    attention: &Attention,
    packed: &Inputs<Tensor<'static>>,
) -> Result<Inputs<Tensor<'static>>> {
    let request = Request::new(attention, packed)?;
    let sequences = || 0..request.problem.sequences();
    let queries = Vec::from_iter(sequences().map(|index| request.query_rows(index)));
    let keys = Vec::from_iter(sequences().map(|index| request.key_rows(index)));
    let mut batch = packed.try_map(|name, tensor| match name {
        "q" => spread(name, tensor, 3, &queries, 0.0),
        "temperature" => spread(name, tensor, 2, &queries, 1.0),
        "k" | "k_scale" | "v" | "v_scale" if packed.page_table.is_none() => {
            spread(name, tensor, 3, &keys, 0.0)
        }
        _ => Ok(tensor.clone()),
    })?;
    let lengths = |of: &dyn Fn(usize) -> usize| {
        Some(Vec::from_iter(sequences().map(|index| of(index) as i32)).into())
    };
    batch.query_lengths = lengths(&|index| request.query_length(index));
    batch.key_lengths = lengths(&|index| request.key_length(index));
    (batch.query_starts, batch.key_starts) = (None, None);
    Ok(batch)
}

/// From a tensor that broadcasts to `rank` axes, of which the second is the tokens, to one with a
/// batch axis before those.
fn spread(
    name: &str,
    tensor: &Tensor<'_>,
    rank: usize,
    rows: &[Range<usize>],
    padding: f32,
) -> Result<Tensor<'static>> {
    let shape = [&[1; 3][..rank - tensor.shape().len()], tensor.shape(), &[1]].concat();
    let (heads, tokens, features) = (shape[0], shape[1], shape[2]);
    if tokens == 1 && !matches!(name, "q" | "k" | "v") {
        return Ok(tensor.view().into_owned());
    }
    let values = tensor.to_f32();
    let values = values.to_shape((heads, tokens, features)).map_err(Error::input)?;
    let longest = rows.iter().map(Range::len).max().unwrap_or(0);
    let len = rows.len().saturating_mul(heads * longest * features);
    let shape = (rows.len(), heads, longest, features);
    let mut batch =
        Array4::from_shape_vec(shape, try_filled(name, len, padding)?).map_err(Error::input)?;
    for (mut own, rows) in batch.outer_iter_mut().zip(rows) {
        own.slice_mut(s![.., ..rows.len(), ..]).assign(&values.slice(s![.., rows.clone(), ..]));
    }
    let batch = if rank == 2 { batch.remove_axis(Axis(3)).into_dyn() } else { batch.into_dyn() };
    Ok(Tensor::from(batch).cast(tensor.dtype()))
}
