//! The statistics that a call can ask for, and their names.

use crate::{Error, Result};
use std::{fmt, str::FromStr};

bitflags::bitflags! {
    /// Statistics to compute. Join them with `|`, or parse `"entropy,lse"`.
    ///
    /// The per-row ones have shape `[B, H, Nq]` and come from the same pass as `out`. Logarithms
    /// are natural.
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
        /// The weights themselves, `[B, H, Nq, Nk]`, from a second pass.
        const WEIGHTS = 1 << 16;
    }
}

const NAMES: [(Stats, &str); 8] = [
    (Stats::ENTROPY, "entropy"),
    (Stats::LSE, "lse"),
    (Stats::MAX_WEIGHT, "max_weight"),
    (Stats::MAX_LOGIT, "max_logit"),
    (Stats::ARGMAX, "argmax"),
    (Stats::SINK_MASS, "sink_mass"),
    (Stats::PREFIX_MASS, "prefix_mass"),
    (Stats::WEIGHTS, "weights"),
];

impl Stats {
    /// Those of these statistics that have one value a row. `Stats::all().per_row()` is all that
    /// the fused pass gives.
    pub const fn per_row(self) -> Self {
        Self::from_bits_truncate(self.bits() & 0xffff)
    }

    /// Each statistic's name in files and results, in the order of the constants above.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        self.named().map(|(_, name)| name)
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
