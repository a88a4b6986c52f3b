//! The statistics that a call can ask for, and their names.

use crate::{DType, Error, Result};
use std::{fmt, str::FromStr};

bitflags::bitflags! {
    /// Statistics to compute. Join them with `|`, or parse `"entropy,lse"`.
    ///
    /// The per-row ones have shape `[B, H, Nq]` and come from the same pass as `out`. Logarithms
    /// are natural. Later versions may add statistics, to `Stats::all()` too, so store their
    /// [`names`](Self::names) and not their bits.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Stats: u32 {
        /// `-sum p ln p`, the sink counting as one more outcome. Its `exp` is the effective width.
        const ENTROPY = 1;
        /// The log of the softmax's denominator.
        const LSE = 1 << 1;
        /// The largest weight of a key.
        const MAX_WEIGHT = 1 << 2;
        /// The largest logit of a visible key.
        const MAX_LOGIT = 1 << 3;
        /// That key's index: the lowest on a tie, and -1 if there is none.
        const ARGMAX = 1 << 4;
        /// The weight on the sink: the share that looks nowhere.
        const SINK_MASS = 1 << 5;
        /// The weight on the first [`prefix`](crate::Attention::prefix) keys.
        const PREFIX_MASS = 1 << 6;
        /// How many keys the row sees.
        const VISIBLE_KEYS = 1 << 7;
        /// The weights themselves, `[B, H, Nq, Nk]`, from a second pass.
        const WEIGHTS = 1 << 16;
        /// Each key's weight summed over queries, `[B, H, Nk]`, from a second pass. A NaN row makes
        /// it NaN for the keys that the row sees.
        const KEY_MASS = 1 << 17;
        /// How many queries see each key, `[B, H, Nk]`, from the same second pass.
        const VISIBLE_QUERIES = 1 << 18;
        /// A [`HeadSummary`](crate::HeadSummary) of each head, as `[H, 8]` in the order of its
        /// fields. It turns on the per-row statistics that it is made from.
        const HEAD_SUMMARY = 1 << 19;
        /// `exp(entropy)` averaged over the sequences that have each query, `[H, Nq]`, and 0 where
        /// none does. It turns on the entropy.
        const WIDTH_BY_POSITION = 1 << 20;
    }
}

const NAMES: [(Stats, &str); 13] = [
    (Stats::ENTROPY, "entropy"),
    (Stats::LSE, "lse"),
    (Stats::MAX_WEIGHT, "max_weight"),
    (Stats::MAX_LOGIT, "max_logit"),
    (Stats::ARGMAX, "argmax"),
    (Stats::SINK_MASS, "sink_mass"),
    (Stats::PREFIX_MASS, "prefix_mass"),
    (Stats::VISIBLE_KEYS, "visible_keys"),
    (Stats::WEIGHTS, "weights"),
    (Stats::KEY_MASS, "key_mass"),
    (Stats::VISIBLE_QUERIES, "visible_queries"),
    (Stats::HEAD_SUMMARY, "head_summary"),
    (Stats::WIDTH_BY_POSITION, "width_by_position"),
];

impl Stats {
    pub(crate) const SUMMARIES: Self = Self::HEAD_SUMMARY.union(Self::WIDTH_BY_POSITION);

    /// Those of these statistics that have one value a row. `Stats::all().per_row()` is all that
    /// the fused pass gives.
    pub const fn per_row(self) -> Self {
        Self::from_bits_truncate(self.bits() & 0xffff)
    }

    /// Those of these statistics that have one value a key.
    pub const fn per_key(self) -> Self {
        self.intersection(Self::KEY_MASS.union(Self::VISIBLE_QUERIES))
    }

    /// The bits of [`per_key`](Self::per_key), from bit 0.
    pub(crate) const fn per_key_bits(self) -> u32 {
        self.per_key().bits() / Self::KEY_MASS.bits()
    }

    /// With those that its summaries are made from.
    pub(crate) fn with_ingredients(mut self) -> Self {
        if self.intersects(Self::SUMMARIES) {
            self |= Self::ENTROPY | Self::VISIBLE_KEYS;
        }
        if self.contains(Self::HEAD_SUMMARY) {
            self |= Self::MAX_LOGIT | Self::SINK_MASS | Self::PREFIX_MASS;
        }
        self
    }

    /// Each statistic's name in files and results, in the order of the constants above.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        self.named().map(|(_, name)| name)
    }

    /// The type of one statistic.
    pub(crate) fn dtype(self) -> DType {
        if self == Self::ARGMAX { DType::I32 } else { DType::F32 }
    }

    pub(crate) fn named(self) -> impl Iterator<Item = (Self, &'static str)> {
        NAMES.into_iter().filter(move |&(stat, _)| self.contains(stat))
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.names().collect::<Vec<_>>().join(",");
        f.pad(if names.is_empty() { "none" } else { &names })
    }
}

impl FromStr for Stats {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self> {
        if list.trim().eq_ignore_ascii_case("none") {
            return Ok(Self::empty());
        }
        let parse = |word: &str| {
            let spelled = word.trim().replace('-', "_");
            let known = NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(&spelled));
            known.map(|&(stat, _)| stat).ok_or_else(|| {
                let expected = format!("`none`, or names from {}", Self::all());
                Error::argument("stats", format!("{word:?}"), expected)
            })
        };
        list.split(',').map(parse).collect()
    }
}
