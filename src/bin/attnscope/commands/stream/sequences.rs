//! Checks what a stream cannot, since it sees a chunk at a time: that the whole tensors agree.

use anyhow::{Context, Result, bail, ensure};
use attnscope::{CacheConfig, DType, Inputs, Tensor};

/// Inputs that can be cut into chunks.
pub struct Sequences {
    /// Any lengths are in `query_lengths`.
    pub inputs: Inputs<Tensor<'static>>,
    pub dtype: DType,
    /// Of each sequence, with padding.
    pub tokens: usize,
    /// The shapes of `k` and `v`, at rank 4.
    shapes: [[usize; 4]; 2],
}

impl Sequences {
    pub fn new(mut inputs: Inputs<Tensor<'static>>) -> Result<Self> {
        let [_, _, tokens, _] = shape_of(&inputs, "q")?;
        let shapes = [shape_of(&inputs, "k")?, shape_of(&inputs, "v")?];
        for (name, [_, _, found, _]) in ["k", "v"].into_iter().zip(shapes) {
            ensure!(
                found == tokens,
                "`{name}` has {found} tokens and `q` has {tokens}, but a stream takes a query, a \
                 key and a value for each token. For unequal numbers use `attnscope run`"
            );
        }
        if let Some(temperature) = &inputs.temperature {
            ensure!(
                temperature.shape().last().is_none_or(|&len| len == 1 || len == tokens),
                "`temperature`: found {}, expected a last axis of 1, or of {tokens} for one a token",
                temperature.layout()
            );
        }
        let (of_queries, of_keys) =
            (lengths(&inputs, "query_lengths", tokens)?, lengths(&inputs, "key_lengths", tokens)?);
        ensure!(
            of_queries.zip(of_keys).is_none_or(|(queries, keys)| queries == keys),
            "`query_lengths` and `key_lengths` differ, but a stream has a query for each key: give \
             one of them, or make them equal"
        );
        inputs.query_lengths = inputs.query_lengths.take().or(inputs.key_lengths.take());
        let dtype = inputs.q.as_ref().expect("it has a shape").dtype();
        Ok(Self { inputs, dtype, tokens, shapes })
    }

    /// A cache for these tokens that keeps them all.
    pub fn config(&self) -> CacheConfig {
        let [[batch, kv_heads, _, head_dim], [.., value_dim]] = self.shapes;
        CacheConfig::new(self.dtype, kv_heads, head_dim).value_dim(value_dim).batch(batch)
    }
}

fn shape_of(inputs: &Inputs<Tensor<'_>>, name: &str) -> Result<[usize; 4]> {
    let tensor = inputs
        .get(name)
        .with_context(|| format!("there is no `{name}`, and a stream needs `q`, `k` and `v`"))?;
    Ok(match *tensor.shape() {
        [tokens, features] => [1, 1, tokens, features],
        [heads, tokens, features] => [1, heads, tokens, features],
        [batch, heads, tokens, features] => [batch, heads, tokens, features],
        _ => {
            bail!("`{name}`: found {}, expected [B, H, N, D], [H, N, D] or [N, D]", tensor.layout())
        }
    })
}

fn lengths(inputs: &Inputs<Tensor<'_>>, name: &str, tokens: usize) -> Result<Option<Vec<i32>>> {
    let Some(tensor) = inputs.get(name) else { return Ok(None) };
    let [batch, ..] = shape_of(inputs, "q")?;
    let lengths: Vec<_> = tensor.as_array::<i32>()?.iter().copied().collect();
    ensure!(
        tensor.shape().len() <= 1 && lengths.len() == batch,
        "`{name}`: found {}, expected shape [{batch}], one value per sequence",
        tensor.layout()
    );
    for (index, &len) in lengths.iter().enumerate() {
        ensure!(
            usize::try_from(len).is_ok_and(|len| len <= tokens),
            "`{name}`: found {len} at [{index}], expected a length from 0 to {tokens}"
        );
    }
    Ok(Some(lengths))
}
