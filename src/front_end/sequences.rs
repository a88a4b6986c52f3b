//! Feeds whole sequences through a streaming cache, a chunk of tokens at a time.

use super::totals::Totals;
use super::{CacheOptions, Context, HeadTable, Options, Result, Rows, bail, chunks, ensure};
use crate::spec::each_array;
use crate::{
    Backend, CacheConfig, CacheType, DType, Inputs, Output, SavedSequence, Stats, Stream, Tensor,
};
use std::num::NonZeroUsize;

/// The cache takes a longer chunk in parts, so that its spare slots stay few.
const MOST_TOKENS_AT_ONCE: usize = 512;

/// What a stream gave for whole sequences.
pub struct Streamed {
    /// `out` and the per-row statistics of each chunk.
    pub chunks: Vec<Output>,
    /// `out` and the statistics of all tokens by name, as if from a single call. A per-key
    /// statistic has a column for each token of the stream, any resumed ones included.
    pub results: Vec<(&'static str, Tensor<'static>)>,
    /// Those results, summed up.
    pub heads: HeadTable,
    /// How the cache stored keys and values.
    pub cache_type: CacheType,
    /// See [`CacheConfig::bytes_per_token`].
    pub bytes_per_token: usize,
    /// Each sequence at the end, if [`CacheOptions::saves`] asked for them.
    pub saved: Vec<SavedSequence>,
}

/// Whole sequences of `q`, `k` and `v`, ready to go through a [`Stream`] in chunks.
pub struct Sequences {
    /// Any lengths are in `query_lengths`.
    inputs: Inputs<Tensor<'static>>,
    tokens: usize,
    /// The shapes of `k` and `v`, at rank 4.
    shapes: [[usize; 4]; 2],
}

impl Sequences {
    /// The statistics that [`stream`](Self::stream) can give.
    pub const STATS: Stats = Stats::all()
        .per_row()
        .union(Stats::all().per_key())
        .union(Stats::HEAD_SUMMARY)
        .union(Stats::TOP);

    /// Checks what a stream cannot, since it sees a chunk at a time: that the whole tensors agree.
    pub fn new(mut inputs: Inputs<Tensor<'static>>) -> Result<Self> {
        check_is_plain(&inputs)?;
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
        // A cache takes keys and values of one type, and f32 holds the others exactly.
        if let (Some(k), Some(v)) = (&mut inputs.k, &mut inputs.v)
            && k.dtype() != v.dtype()
        {
            (*k, *v) = (k.cast(DType::F32), v.cast(DType::F32));
        }
        Ok(Self { inputs, tokens, shapes })
    }

    /// The tensors, with any lengths as `query_lengths`.
    pub fn inputs(&self) -> &Inputs<Tensor<'static>> {
        &self.inputs
    }

    /// The type of `q`, which `out` gets too.
    pub fn dtype(&self) -> DType {
        self.inputs.q.as_ref().expect("it has a shape").dtype()
    }

    /// The length of each sequence, with padding.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// A sentence if `mask` or `bias` hides first tokens that these options would count. A plain
    /// call counts from the end of such left padding, and a cache does not.
    pub fn note_on_left_padding(&self, options: &Options) -> Option<&'static str> {
        let counts_first = options.window.and(options.keep_first).is_some_and(|kept| kept > 0)
            || options.stats().with_ingredients().contains(Stats::PREFIX_MASS);
        let is_padded = || {
            let padding = options.stream_attention().padding(&self.inputs);
            padding.is_ok_and(|padding| padding.left.iter().any(|&keys| keys > 0))
        };
        let may_hide = self.inputs.mask.is_some() || self.inputs.bias.is_some();
        (counts_first && may_hide && is_padded()).then_some(
            "a stream counts --keep-first and --prefix from its first token, even if that is left \
             padding. Pad on the right, and give `query_lengths`",
        )
    }

    /// Feeds `chunk` tokens at a time to a cache, which keeps what `cache` and the `window` and
    /// `keep_first` of `options` say. After each chunk, `on_progress` gets the number of tokens fed.
    pub fn stream(
        &self,
        backend: &dyn Backend,
        options: &Options,
        cache: &CacheOptions,
        chunk: NonZeroUsize,
        mut on_progress: impl FnMut(usize),
    ) -> Result<Streamed> {
        options.check_for_stream_of(Self::STATS)?;
        let (stats, chunk) = (options.stats(), chunk.get());
        let config = self.config(options, cache, chunk)?;
        let mut rows = Rows::of(&self.inputs)?;
        rows.keys =
            usize::try_from(cache.tokens_before() + self.tokens as u64).unwrap_or(usize::MAX);
        let whole = self.inputs_over(rows.keys)?;
        let mut totals = Totals::new(stats, &rows)?;
        // The table leaves out rows that see no key.
        let may_hide = whole.mask.is_some() || whole.bias.is_some();
        let for_table = if may_hide { Stats::VISIBLE_KEYS } else { Stats::empty() };
        let attention = options.stream_attention().stats(stats | for_table);

        let mut stream = Stream::new(backend, &config)?;
        for (sequence, saved) in cache.resumed.iter().enumerate() {
            stream
                .resume(sequence, saved)
                .with_context(|| format!("resuming sequence {sequence}"))?;
        }
        let push = |first: usize| {
            let tokens = first..first.saturating_add(chunk).min(self.tokens);
            let mut output = stream
                .push(&attention, &chunks::cut(&whole, tokens.clone())?)
                .with_context(|| format!("in the chunk of tokens {tokens:?}"))?;
            totals.take_from(&mut output)?;
            on_progress(tokens.end);
            Ok(output)
        };
        // No tokens still make one chunk, which gives the results their shapes.
        let outputs =
            (0..self.tokens.max(1)).step_by(chunk).map(push).collect::<Result<Vec<_>>>()?;
        let to_save = 0..if cache.saves { config.batch } else { 0 };
        let saved = to_save.map(|sequence| stream.save(sequence)).collect::<Result<_, _>>()?;

        let mut results = chunks::join(&outputs)?;
        if let Some(at) = results.iter().position(|(name, _)| *name == Stats::VISIBLE_KEYS.name()) {
            rows = rows.seeing(results[at].1.as_array::<f32>()?.iter().map(|&keys| keys != 0.0));
            if !stats.with_ingredients().contains(Stats::VISIBLE_KEYS) {
                results.remove(at);
            }
        }
        let row_rank = self.inputs.q.as_ref().expect("it has a shape").shape().len() - 1;
        results.extend(totals.into_results(row_rank));
        Ok(Streamed {
            chunks: outputs,
            heads: HeadTable::of_rows(rows, &results)?,
            results,
            cache_type: config.cache_type,
            bytes_per_token: config.bytes_per_token(),
            saved,
        })
    }

    fn config(&self, options: &Options, cache: &CacheOptions, chunk: usize) -> Result<CacheConfig> {
        let [[batch, kv_heads, _, head_dim], [.., value_dim]] = self.shapes;
        let dtype = self.inputs.k.as_ref().expect("it has a shape").dtype();
        let config = CacheConfig::new(dtype, kv_heads, head_dim).value_dim(value_dim).batch(batch);
        let config = cache.apply(config, options, self.tokens)?;
        let goes_whole = config.keep_heavy.is_some() || !options.stats().per_key().is_empty();
        let most = if goes_whole { usize::MAX } else { MOST_TOKENS_AT_ONCE };
        Ok(config.tokens_at_once(chunk.min(self.tokens.max(1)).min(most)))
    }

    /// The inputs of a stream that will have had so many `keys`, ready for [`chunks::cut`].
    fn inputs_over(&self, keys: usize) -> Result<Inputs<Tensor<'_>>> {
        let mut whole = self.inputs.try_map(|name, tensor| match name {
            "mask" | "bias" => self.with_columns(name, tensor, keys),
            _ => Ok(tensor.view()),
        })?;
        if self.tokens == 0 {
            (whole.mask, whole.bias) = (None, None);
        }
        Ok(whole)
    }

    /// A cache never broadcasts the columns of a mask, so a single one is repeated here.
    fn with_columns<'a>(
        &self,
        name: &str,
        pairs: &'a Tensor<'_>,
        keys: usize,
    ) -> Result<Tensor<'a>> {
        let (&columns, outer) = pairs.shape().split_last().unwrap_or((&1, &[]));
        let tokens = self.tokens;
        let or_more = if keys > tokens { format!(" to {keys}") } else { String::new() };
        ensure!(
            outer.last().is_none_or(|&rows| rows == 1 || rows == tokens)
                && (columns == 1 || (tokens..=keys).contains(&columns)),
            "`{name}`: found {}, expected 1 or {tokens} rows, and 1 or {tokens}{or_more} columns",
            pairs.layout()
        );
        let shape = [outer, &[if columns == 1 { keys } else { columns }]].concat();
        each_array!(&pairs.0, array => array.broadcast(shape).map(Tensor::from))
            .with_context(|| format!("`{name}` cannot cover {keys} tokens"))
    }
}

/// Refuses the ways to store keys that belong to a plain call.
fn check_is_plain(inputs: &Inputs<Tensor<'_>>) -> Result<()> {
    for (name, tensor) in inputs.iter() {
        let advice = match name {
            "query_starts" | "key_starts" => "pad the sequences into a batch with `query_lengths`",
            "page_table" => "give each sequence's keys and values in order",
            "k_scale" | "v_scale" => "give floats and --cache-type q8",
            "k" | "v" if tensor.dtype().is_quantised() => "give floats and --cache-type q8",
            _ => continue,
        };
        bail!("a stream takes no `{name}` {}. Use `attnscope run`, or {advice}", tensor.layout());
    }
    Ok(())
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
