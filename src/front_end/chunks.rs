//! Cuts a whole sequence into chunks for a stream, and joins their results.

use crate::half::{bf16, f16};
use crate::ndarray::{Axis, concatenate};
use crate::{DType, Element, Inputs, Output, Result, Tensor};
use std::ops::Range;

/// Results by name.
pub type Results = Vec<(&'static str, Tensor<'static>)>;

/// The inputs of these tokens alone. `q`, `k` and `v` have at least two axes. The last column of
/// a `mask` or `bias` is the last token, and every token has a column.
pub fn cut<'a>(whole: &'a Inputs<Tensor<'_>>, tokens: Range<usize>) -> Result<Inputs<Tensor<'a>>> {
    whole.try_map(|name, tensor| match (name, tensor.shape()) {
        ("q" | "k" | "v", shape) => tensor.view().slice(shape.len() - 2, tokens.clone()),
        ("temperature", [before @ .., last]) if *last != 1 => {
            tensor.view().slice(before.len(), tokens.clone())
        }
        ("mask" | "bias", [before @ .., columns]) => {
            let all = whole.q.as_ref().map_or(0, |q| q.shape()[q.shape().len() - 2]);
            let so_far = tensor.view().slice(before.len(), 0..columns - (all - tokens.end))?;
            match before {
                [outer @ .., rows] if *rows != 1 => so_far.slice(outer.len(), tokens.clone()),
                _ => Ok(so_far),
            }
        }
        ("query_lengths", _) => {
            let left = |len: i32| (len as usize).clamp(tokens.start, tokens.end) - tokens.start;
            Ok(tensor.as_array::<i32>()?.mapv(|len| left(len) as i32).into())
        }
        _ => Ok(tensor.view()),
    })
}

/// The results of one stream's chunks, of which there is at least one, as if from a single call.
pub fn join(chunks: &[Output]) -> Result<Results> {
    let joined = |(name, first): (&'static str, Tensor<'_>)| {
        let parts: Vec<_> = chunks.iter().filter_map(|chunk| chunk.get(name)).collect();
        let has_columns = matches!(name, "out" | "top_keys" | "top_weights");
        let axis = Axis(first.shape().len() - 1 - usize::from(has_columns));
        let tensor = match first.dtype() {
            DType::F16 => along::<f16>(axis, &parts),
            DType::BF16 => along::<bf16>(axis, &parts),
            DType::I32 => along::<i32>(axis, &parts),
            _ => along::<f32>(axis, &parts),
        };
        Ok((name, tensor?))
    };
    chunks[0].iter().map(joined).collect()
}

fn along<T: Element>(axis: Axis, parts: &[Tensor<'_>]) -> Result<Tensor<'static>> {
    let arrays = parts.iter().map(Tensor::as_array::<T>).collect::<Result<Vec<_>>>()?;
    Ok(concatenate(axis, &arrays).expect("chunks differ only in their tokens").into())
}
