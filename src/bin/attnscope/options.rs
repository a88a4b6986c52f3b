//! The flags that say what to compute.

use anyhow::{Result, ensure};
use attnscope::{Attention, Inputs, Mask, Stats};
use clap::Args;

#[derive(Args, Clone, Copy, Debug, Default, PartialEq)]
#[command(next_help_heading = "Attention")]
pub struct Options {
    /// Hide the keys after each query's own position
    #[arg(long, conflicts_with = "lookahead")]
    pub causal: bool,
    /// Hide the keys more than R positions after each query
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    pub lookahead: Option<usize>,
    /// Hide the keys W or more positions before each query, so W counts the query's own key
    #[arg(long, value_name = "W", allow_negative_numbers = true)]
    pub window: Option<usize>,
    /// Exempt the first N keys from the window
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub keep_first: Option<usize>,
    /// The position of query 0 [default: keys - queries, so the last query is at the last key]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub query_offset: Option<i64>,
    /// Multiply each dot product or given score by S [default: 1/sqrt(D), and 1 for scores]
    #[arg(long, value_name = "S", allow_hyphen_values = true)]
    pub scale: Option<f32>,
    /// Squeeze scores into -C..C with tanh
    #[arg(long, value_name = "C", allow_hyphen_values = true)]
    pub softcap: Option<f32>,
    /// Divide every logit but the sink by T
    #[arg(long, value_name = "T", allow_hyphen_values = true)]
    pub temperature: Option<f32>,
    /// Add 1 to the softmax's denominator, so that a row can look nowhere
    #[arg(long)]
    pub softmax1: bool,
    #[arg(long, value_name = "A,B,...", help = stats_help(Stats::all()))]
    pub stats: Option<Stats>,
    /// How many first keys prefix_mass sums over [default: 1]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub prefix: Option<usize>,
}

fn stats_help(stats: Stats) -> String {
    let names = stats.names().collect::<Vec<_>>().join(", ");
    format!("Statistics to compute: none, or any of {names} [default: entropy]")
}

impl Options {
    pub fn stats(&self) -> Stats {
        self.stats.unwrap_or(Stats::ENTROPY)
    }

    /// How far ahead a query sees, by either flag.
    pub fn lookahead(&self) -> Option<usize> {
        self.lookahead.or(self.causal.then_some(0))
    }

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
        let tensors = ["mask", "bias", "key_lengths", "query_lengths"].into_iter();
        let tensors = tensors.filter(|name| inputs.get(name).is_some());
        let parts = rules.into_iter().flatten().chain(tensors.map(|name| format!("with `{name}`")));
        Vec::from_iter(parts).join(", ")
    }

    /// The help of `--stats` for a stream.
    pub fn per_row_stats_help() -> String {
        stats_help(Stats::all().per_row())
    }

    /// Refuses what a streaming cache cannot do.
    pub fn check_for_stream(&self) -> Result<()> {
        ensure!(
            self.lookahead.unwrap_or(0) == 0,
            "--lookahead cannot go with a stream, whose later tokens have not arrived"
        );
        ensure!(
            self.query_offset.is_none(),
            "--query-offset cannot go with a stream, where each query is at its own key"
        );
        let others = self.stats() - self.stats().per_row();
        ensure!(
            others.is_empty(),
            "--stats {others} cannot go with a stream, which gives only per-row statistics: {}",
            Stats::all().per_row()
        );
        Ok(())
    }

    /// Without the window and the kept tokens, which are the cache's own.
    pub fn stream_attention(&self) -> Attention {
        self.attention().mask(Mask::causal())
    }

    /// A sentence for each flag that was given and can change nothing.
    pub fn idle_flags(&self, has_alibi: bool) -> impl Iterator<Item = &'static str> {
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
        ];
        sentences.into_iter().filter_map(|(idle, sentence)| idle.then_some(sentence))
    }
}

fn set<B, T>(builder: B, value: Option<T>, setter: fn(B, T) -> B) -> B {
    match value {
        Some(value) => setter(builder, value),
        None => builder,
    }
}
