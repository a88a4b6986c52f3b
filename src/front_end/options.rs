//! What to compute, as a user states it.

use super::{Result, ensure};
use crate::{Attention, Gradients, Inputs, Mask, Stats};

/// The settings of an [`Attention`] as plain data. Each may be left open, so that a capture's
/// metadata or a benchmark case can fill it in.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Options {
    /// Whether to hide the keys after each query. `lookahead` overrides it.
    pub causal: bool,
    /// See [`Mask::lookahead`].
    pub lookahead: Option<usize>,
    /// See [`Mask::window`].
    pub window: Option<usize>,
    /// See [`Mask::keep_first`].
    pub keep_first: Option<usize>,
    /// See [`Mask::query_offset`].
    pub query_offset: Option<i64>,
    /// See [`Attention::scale`].
    pub scale: Option<f32>,
    /// See [`Attention::softcap`].
    pub softcap: Option<f32>,
    /// See [`Attention::temperature`].
    pub temperature: Option<f32>,
    /// See [`Attention::softmax_1`].
    pub softmax1: bool,
    /// The statistics to compute. Left open, they are the entropy alone.
    pub stats: Option<Stats>,
    /// See [`Attention::prefix`].
    pub prefix: Option<usize>,
    /// See [`Attention::top`]. Giving it asks for the top keys.
    pub top: Option<usize>,
    /// See [`Attention::dropout`].
    pub dropout: Option<f32>,
    /// Dropout's seed. Left open, it is 0.
    pub seed: Option<u64>,
    /// See [`Attention::gradients`].
    pub gradients: Option<Gradients>,
}

impl Options {
    /// The statistics that a call computes.
    pub fn stats(&self) -> Stats {
        self.stats.unwrap_or(Stats::ENTROPY) | self.top.map_or(Stats::empty(), |_| Stats::TOP)
    }

    /// How far ahead a query sees, by `causal` or `lookahead`.
    pub fn lookahead(&self) -> Option<usize> {
        self.lookahead.or(self.causal.then_some(0))
    }

    /// The call that these settings describe.
    pub fn attention(&self) -> Attention {
        let mut mask = Mask::none();
        mask = set(mask, self.lookahead(), Mask::lookahead);
        mask = set(mask, self.window, Mask::window);
        mask = set(mask, self.keep_first, Mask::keep_first);
        mask = set(mask, self.query_offset, Mask::query_offset);
        let mut attention = Attention::new().mask(mask).stats(self.stats());
        attention = set(attention, self.scale, Attention::scale);
        attention = set(attention, self.softcap, Attention::softcap);
        attention = set(attention, self.temperature, Attention::temperature);
        attention = set(attention, self.prefix, Attention::prefix);
        attention = set(attention, self.top, Attention::top);
        attention = set(attention, self.gradients, Attention::gradients);
        attention = attention.dropout(self.dropout.unwrap_or(0.0), self.seed.unwrap_or(0));
        if self.softmax1 { attention.softmax_1() } else { attention }
    }

    /// Everything that hides keys in a call, in a few words.
    pub fn describe_mask<T>(&self, inputs: &Inputs<T>) -> String {
        let direction = match self.lookahead() {
            None => "not causal".into(),
            Some(0) => "causal".into(),
            Some(keys) => format!("lookahead {keys}"),
        };
        let rules = [
            Some(direction),
            self.window.map(|keys| format!("window {keys}")),
            self.window.and(self.keep_first).map(|keys| format!("keeping the first {keys}")),
            self.query_offset.map(|offset| format!("query offset {offset}")),
        ];
        let tensors =
            ["mask", "bias", "key_lengths", "query_lengths", "key_starts", "query_starts"]
                .into_iter();
        let tensors = tensors.filter(|name| inputs.get(name).is_some());
        let parts = rules.into_iter().flatten().chain(tensors.map(|name| format!("with `{name}`")));
        Vec::from_iter(parts).join(", ")
    }

    /// Refuses what a streaming cache cannot do, and any statistic that is not per row.
    pub fn check_for_stream(&self) -> Result<()> {
        self.check_for_stream_of(Stats::all().per_row())
    }

    /// The same for a stream that gives these statistics.
    pub fn check_for_stream_of(&self, given: Stats) -> Result<()> {
        ensure!(
            self.lookahead.unwrap_or(0) == 0,
            "--lookahead cannot go with a stream, whose later tokens have not arrived"
        );
        ensure!(
            self.query_offset.is_none(),
            "--query-offset cannot go with a stream, where each query is at its own key"
        );
        let others = self.stats() - given;
        ensure!(others.is_empty(), "--stats {others} cannot go with a stream, which gives {given}");
        Ok(())
    }

    /// Without the window and the kept tokens, which are the cache's own.
    pub(crate) fn stream_attention(&self) -> Attention {
        self.attention().mask(Mask::causal())
    }

    /// A sentence for each setting that was given and can change nothing.
    pub fn without_effect(&self, has_alibi: bool) -> impl Iterator<Item = &'static str> {
        let uses_positions = has_alibi || self.lookahead().is_some() || self.window.is_some();
        let sentences = [
            (
                self.keep_first.is_some() && self.window.is_none(),
                "--keep-first has no effect without --window",
            ),
            (
                self.query_offset.is_some() && !uses_positions,
                "--query-offset has no effect without --causal, --lookahead, --window or `alibi`",
            ),
            (
                self.prefix.is_some() && !self.stats().contains(Stats::PREFIX_MASS),
                "--prefix has no effect without --stats prefix_mass",
            ),
            (
                self.seed.is_some() && self.dropout.is_none(),
                "--seed has no effect without --dropout",
            ),
        ];
        sentences.into_iter().filter_map(|(applies, sentence)| applies.then_some(sentence))
    }
}

fn set<B, T>(builder: B, value: Option<T>, setter: fn(B, T) -> B) -> B {
    match value {
        Some(value) => setter(builder, value),
        None => builder,
    }
}
