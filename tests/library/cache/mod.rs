//! The streaming cache.

mod engine;
mod growth;
mod late_drops;
mod model;
mod quantised;
mod results;
mod rope;

use crate::support::Owned;
use crate::support::backends::default_backends;
use crate::support::inputs::{FEATURES, Shape};
use attnscope::ndarray::{Axis, concatenate};
use attnscope::{Attention, Backend, CacheConfig, DType, Inputs, Stream, Tensor};
use std::ops::Range;

pub const SHAPE: fn(usize) -> Shape = |tokens| Shape::new(tokens, tokens).batch(2).heads(4, 2);

pub fn config() -> CacheConfig {
    CacheConfig::new(DType::F32, 2, FEATURES).batch(2).tokens_at_once(24)
}

fn chunk<'a>(inputs: &'a Owned, tokens: Range<usize>) -> Inputs<Tensor<'a>> {
    let cut = |name, tensor: &'a Tensor<'_>| match name {
        "q" | "k" | "v" | "temperature" => tensor.view().slice(2, tokens.clone()),
        _ => Ok(tensor.view()),
    };
    inputs.try_map(cut).unwrap()
}

/// Every result of feeding all the tokens, `size` at a time.
pub fn feed(
    backend: &dyn Backend,
    config: &CacheConfig,
    attn: &Attention,
    inputs: &Owned,
    size: usize,
) -> Vec<(&'static str, Tensor<'static>)> {
    let (mut stream, total) =
        (Stream::new(backend, config).unwrap(), inputs.q.as_ref().unwrap().shape()[2]);
    let push = |first| stream.push(attn, &chunk(inputs, first..total.min(first + size))).unwrap();
    let outputs: Vec<_> = (0..total).step_by(size).map(push).collect();
    let joined = |(name, like): (&'static str, Tensor<'_>)| {
        let parts: Vec<_> =
            outputs.iter().map(|output| output.get(name).unwrap().to_f32()).collect();
        let whole = concatenate(Axis(2), &parts.iter().map(|part| part.view()).collect::<Vec<_>>());
        (name, Tensor::from(whole.unwrap()).cast(like.dtype()))
    };
    outputs[0].iter().map(joined).collect()
}

/// The reference, and the GPU with its own choice of kernel.
fn streams(config: &CacheConfig) -> impl Iterator<Item = (String, Stream)> {
    default_backends()
        .into_iter()
        .map(|(name, backend)| (name, Stream::new(&*backend, config).unwrap()))
}
