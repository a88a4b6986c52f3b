//! Feeds whole sequences through a streaming cache, a chunk of tokens at a time.

use super::{Context, HeadTable, Options, Result, bail, chunks, ensure};
use crate::{Backend, CacheConfig, DType, Inputs, Output, Rope, Stream, Tensor};
use std::num::NonZeroUsize;

/// The cache takes a longer chunk in parts, so that its spare slots stay few.
const MOST_TOKENS_AT_ONCE: usize = 512;

/// What a stream gave for whole sequences.
pub struct Streamed {
    /// The output of each chunk.
    pub chunks: Vec<Output>,
    /// `out` and the statistics of all tokens by name, as if from a single call.
    pub results: Vec<(&'static str, Tensor<'static>)>,
    /// Those results, summed up.
    pub heads: HeadTable,
}

/// Whole sequences of `q`, `k` and `v`, ready to go through a [`Stream`] in chunks.
pub struct Sequences {
    /// Any lengths are in `query_lengths`.
    inputs: Inputs<Tensor<'static>>,
    dtype: DType,
    tokens: usize,
    /// The shapes of `k` and `v`, at rank 4.
    shapes: [[usize; 4]; 2],
}

impl Sequences {
    /// Checks what a stream cannot, since it sees a chunk at a time: that the whole tensors agree.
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

    /// The tensors, with any lengths as `query_lengths`.
    pub fn inputs(&self) -> &Inputs<Tensor<'static>> {
        &self.inputs
    }

    /// The type of `q`, which the cache and `out` get too.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each sequence, with padding.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Feeds `chunk` tokens at a time to a new cache, which keeps what the `window` and `keep_first`
    /// of `options` say. After each chunk, `on_progress` gets the number of tokens fed so far.
    pub fn stream(
        &self,
        backend: &dyn Backend,
        options: &Options,
        rope: Option<Rope>,
        chunk: NonZeroUsize,
        mut on_progress: impl FnMut(usize),
    ) -> Result<Streamed> {
        options.check_for_stream()?;
        let (attention, chunk) = (options.stream_attention(), chunk.get());
        let mut stream = Stream::new(backend, &self.cache(options, rope, chunk))?;
        let push = |first: usize| {
            let tokens = first..first.saturating_add(chunk).min(self.tokens);
            let output = stream
                .push(&attention, &chunks::cut(&self.inputs, tokens.clone())?)
                .with_context(|| format!("in the chunk of tokens {tokens:?}"))?;
            on_progress(tokens.end);
            Ok(output)
        };
        // No tokens still make one chunk, which gives the results their shapes.
        let outputs =
            (0..self.tokens.max(1)).step_by(chunk).map(push).collect::<Result<Vec<_>>>()?;
        let results = chunks::join(&outputs)?;
        let heads = HeadTable::of_rows(&self.inputs, &results)?;
        Ok(Streamed { chunks: outputs, results, heads })
    }

    fn cache(&self, options: &Options, rope: Option<Rope>, chunk: usize) -> CacheConfig {
        let [[batch, kv_heads, _, head_dim], [.., value_dim]] = self.shapes;
        // Slots that no token will reach would only take memory.
        let tokens = self.tokens.max(1);
        let mut config = CacheConfig::new(self.dtype, kv_heads, head_dim)
            .value_dim(value_dim)
            .batch(batch)
            .tokens_at_once(chunk.min(tokens).min(MOST_TOKENS_AT_ONCE));
        if let Some(window) = options.window {
            let kept = options.keep_first.unwrap_or(0);
            config = config.window(window.min(tokens)).keep_first(kept.min(tokens));
        }
        match rope {
            Some(rope) => config.rope(rope),
            None => config,
        }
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
