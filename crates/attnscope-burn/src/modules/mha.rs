//! The multi-head attention layer.

use super::variants::RelativeBias;
use super::{LearnedTokens, MhaInput, Projection};
use crate::device::runner;
use crate::{AttentionInput, AttentionOutput, Error, Result, Summaries, TopKeys, attention};
use attnscope::{Attention, Mask};
use burn::module::{Flag, Module, Param};
use burn::tensor::{Distribution, Int, Tensor};

/// For each of a seed's two words. Burn draws them as f32, which holds this many whole numbers.
const SEEDS: f64 = 16_777_216.0;

/// Multi-head attention on the fused kernels. Make it with a
/// [`MultiHeadAttentionConfig`](crate::MultiHeadAttentionConfig).
///
/// Unlike Burn's layer it never holds the weights, so it returns at most each query's top keys. A
/// query that sees no key attends to nothing instead of everything.
#[derive(Module, Debug)]
pub struct MultiHeadAttention {
    /// Makes the queries.
    pub query: Projection,
    /// Makes the keys.
    pub key: Projection,
    /// Makes the values.
    pub value: Projection,
    /// Mixes the heads' results.
    pub output: Projection,
    /// Each head's learned extra logit, `[n_heads]`.
    pub sink: Option<Param<Tensor<1>>>,
    /// The logarithm of each head's learned temperature, `[n_heads]`.
    pub log_temperature: Option<Param<Tensor<1>>>,
    /// Tokens that go before the inputs of `key` and `value`.
    pub sink_tokens: Option<LearnedTokens>,
    /// The learned bias of each bucket of distance, `[relative_buckets, n_heads]`.
    pub relative_bias: Option<Param<Tensor<2>>>,
    /// Only a layer with dropout has it.
    pub(super) is_training: Option<Param<Flag>>,
    pub(super) dropout: Option<f32>,
    pub(super) relative_max_distance: usize,
    pub(super) d_model: usize,
    pub(super) n_heads: usize,
    pub(super) causal: bool,
    pub(super) window: Option<usize>,
    pub(super) softcap: Option<f32>,
    pub(super) softmax_1: bool,
}

/// The results of [`MultiHeadAttention::forward`], with a row for each query, registers included.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MhaOutput {
    /// `[B, Nq, d_model]`.
    pub context: Tensor<3>,
    /// Each row's entropy in nats, f32 `[B, n_heads, Nq]`. It is differentiable.
    pub entropy: Tensor<3>,
    /// The log of each row's softmax denominator, f32 `[B, n_heads, Nq]`. It is differentiable.
    pub lse: Tensor<3>,
    /// What [`MhaInput::summarize`] asks for. Its `prefix_mass` is the weight on the sink tokens
    /// and registers, or without any, on the first key after any padding.
    pub summaries: Summaries,
    /// What [`MhaInput::top_keys`] asks for. The keys count from the first sink token.
    pub top: Option<TopKeys>,
}

impl MultiHeadAttention {
    /// Projects, attends and projects again.
    pub fn forward(&self, input: MhaInput) -> Result<MhaOutput> {
        let sink_tokens = self.sink_tokens.as_ref().map_or(0, LearnedTokens::count);
        let first_keys = sink_tokens + input.registers;
        self.check(&input, first_keys)?;

        let hidden = input.hidden(sink_tokens);
        let padded_queries =
            input.summarize.then(|| input.bias_of_padded_queries(self.causal)).flatten();
        let MhaInput {
            query, mut key, mut value, summarize, top_keys, variants, registers, ..
        } = input;
        let [batch, queries, _] = query.dims();
        let relative = self.relative_bias.as_ref().map(|table| RelativeBias {
            table: table.val(),
            max_distance: self.relative_max_distance,
            bidirectional: !self.causal,
            offset: key.dims()[1] as i32 - queries as i32,
        });
        let device = query.device();
        if let Some(tokens) = &self.sink_tokens {
            (key, value) = (tokens.prepend(key)?, tokens.prepend(value)?);
        }
        let [q, k, v] = [(&self.query, query), (&self.key, key), (&self.value, value)]
            .map(|(projection, x)| self.split_heads(projection.forward(x)));

        let mut input = AttentionInput::new(q, k, v);
        if let Some(hidden) = hidden {
            input = input.mask(hidden);
        }
        if let Some(sink) = &self.sink {
            input = input.sink(sink.val());
        }
        if let Some(logarithm) = &self.log_temperature {
            input = input.temperature(logarithm.val().exp().unsqueeze_dims(&[0, 2]));
        }
        let first = [registers, first_keys].map(|count| count as i32);
        let (options, input) = variants.add_to((self.options(first_keys), input), relative, first);

        let (mut main_options, mut main) = (options.clone(), input.clone());
        let is_training = self.is_training.as_ref().is_some_and(|flag| flag.is_enabled());
        if let Some(probability) = self.dropout.filter(|_| is_training && device.is_autodiff()) {
            // From Burn's own generator, so that its seed repeats a run.
            let seed = Tensor::<1, Int>::random([2], Distribution::Uniform(0.0, SEEDS), &device);
            (main_options, main) = (main_options.dropout(probability, 0), main.seed(seed));
        }
        main.top_keys = top_keys;
        let AttentionOutput { out, entropy, lse, mut summaries, top } =
            attention(&main_options, main.summarize(summarize && padded_queries.is_none()))?;
        // Padded queries attend, as in Burn's layer, so leaving them out takes a pass of its own.
        if let Some(bias) = padded_queries {
            summaries = attention(&options, input.bias(bias).summarize(true))?.summaries;
        }

        let joined = out.swap_dims(1, 2).reshape([batch, queries, self.d_model]);
        Ok(MhaOutput { context: self.output.forward(joined), entropy, lse, summaries, top })
    }

    /// The same layer with plain projections, for inference. Its records load into a layer that
    /// was made without `sigma_reparam`.
    #[must_use]
    pub fn fold(self) -> Self {
        let [query, key, value, output] =
            [self.query, self.key, self.value, self.output].map(|layer| layer.fold().into());
        Self { query, key, value, output, ..self }
    }

    fn check(&self, input: &MhaInput, first_keys: usize) -> Result<()> {
        runner(&input.query.device())?;
        input.check(&self.query.stored_weight())?;
        let (queries, keys) = (input.query.dims()[1], input.key.dims()[1]);
        if self.causal && first_keys > 0 && queries > keys {
            let expected = format!(
                "at most the {keys} of `key`, or `causal` would hide sink tokens and registers"
            );
            return Err(Error::argument("query", format!("{queries} tokens"), expected));
        }
        Ok(())
    }

    fn split_heads(&self, x: Tensor<3>) -> Tensor<4> {
        let [batch, tokens, features] = x.dims();
        let head_size = self.d_model / self.n_heads;
        x.reshape([batch, tokens, features / head_size, head_size]).swap_dims(1, 2)
    }

    fn options(&self, first_keys: usize) -> Attention {
        let mut mask = if self.causal { Mask::causal() } else { Mask::none() };
        if let Some(window) = self.window {
            mask = mask.window(window).keep_first(first_keys);
        }
        let mut options = Attention::new().mask(mask).prefix(first_keys.max(1));
        if let Some(cap) = self.softcap {
            options = options.softcap(cap);
        }
        if self.softmax_1 { options.softmax_1() } else { options }
    }
}
