//! The flags that say what to compute.

use crate::front_end::Options;
use crate::{Gradients, Stats};

#[derive(clap::Args)]
#[command(next_help_heading = "Attention")]
pub struct AttentionFlags {
    /// Hide the keys after each query's own position [default: off, unless a capture's metadata say so]
    #[arg(long, conflicts_with = "lookahead")]
    causal: bool,
    /// Hide the keys more than R positions after each query; 0 means --causal, and cannot go with
    /// it. It overrides a capture's causal mask [default: no limit]
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    lookahead: Option<usize>,
    /// Hide the keys W or more positions before each query, so W counts the query's own key
    /// [default: a capture's own window, or else no limit]
    #[arg(long, value_name = "W", allow_negative_numbers = true)]
    window: Option<usize>,
    /// Keep the first N keys visible even outside --window, counting from the end of any left
    /// padding [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    keep_first: Option<usize>,
    /// The position of query 0 among the keys, which may be negative [default: keys - queries, so
    /// the last query is at the last key]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    query_offset: Option<i64>,
    /// Multiply each dot product or given score by S [default: a capture's own scale, or else
    /// 1/sqrt(D) for D features, and 1 for scores]
    #[arg(long, value_name = "S", allow_hyphen_values = true)]
    scale: Option<f32>,
    /// Squeeze each score into -C..C, as C tanh(score / C) [default: a capture's own cap, or else none]
    #[arg(long, value_name = "C", allow_hyphen_values = true)]
    softcap: Option<f32>,
    /// Divide every logit but the sink by T, which is above 0. It cannot go with a `temperature`
    /// tensor [default: 1]
    #[arg(long, value_name = "T", allow_hyphen_values = true)]
    temperature: Option<f32>,
    /// Add 1 to the softmax's denominator, so that a row can look nowhere. That is a sink logit of
    /// 0, so it cannot go with a `sink` tensor
    #[arg(long)]
    softmax1: bool,
    #[arg(long, value_name = "A,B,...", help = stats_help(Stats::all()))]
    stats: Option<Stats>,
    /// How many first keys the statistic prefix_mass sums over, counting from the end of any left
    /// padding [default: 1]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    prefix: Option<usize>,
    /// List each query's K keys of largest weight, as top_keys and top_weights. K is from 1 to 16
    /// [default: 4, if --stats asks for them]
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    top: Option<usize>,
    /// Drop each weight with probability P on its way to out, and divide the rest by 1 - P.
    /// Statistics describe the weights before that [default: 0]
    #[arg(long, value_name = "P", allow_hyphen_values = true)]
    dropout: Option<f32>,
    /// Choose the pairs that --dropout drops. They are the same on every backend [default: 0]
    #[arg(long, value_name = "S", allow_negative_numbers = true)]
    seed: Option<u64>,
    /// Give d_bias or d_alibi too, beside the other gradients: bias, alibi or both, separated by a
    /// comma [default: none]
    #[arg(long, value_name = "A,B")]
    gradients: Option<Gradients>,
}

/// The help of `--stats`, for a command that can compute these.
pub fn stats_help(stats: Stats) -> String {
    let names = stats.names().collect::<Vec<_>>().join(", ");
    format!(
        "Statistics to compute, separated by commas: none, or any of {names} [default: entropy]"
    )
}

impl AttentionFlags {
    pub fn options(&self) -> Options {
        Options {
            causal: self.causal,
            lookahead: self.lookahead,
            window: self.window,
            keep_first: self.keep_first,
            query_offset: self.query_offset,
            scale: self.scale,
            softcap: self.softcap,
            temperature: self.temperature,
            softmax1: self.softmax1,
            stats: self.stats,
            prefix: self.prefix,
            top: self.top,
            dropout: self.dropout,
            seed: self.seed,
            gradients: self.gradients,
        }
    }
}
