//! The statistics that a call can ask for. Each is declared once, in the table below.

use super::{DType, Element, HeadSummary, KeyPlaces, Output, Problem};
use crate::error::{Error, Result};
use ndarray::ArrayViewD;
use std::{fmt, str::FromStr};

/// What a statistic has a value for, which gives its shape and the pass that computes it.
#[derive(Clone, Copy)]
enum Kind {
    PerRow,
    /// One value a row: the sum over its visible keys of the weight times a term of the pair.
    /// Every backend carries such a sum through its row state, so it only has to be told the term.
    WeightedSum,
    PerPair,
    PerKey,
    PerHead,
    /// One value for each head and query, over the whole batch.
    PerPosition,
    /// One value for each of a row's top keys.
    PerRank,
}

struct Declaration {
    statistic: Stats,
    name: &'static str,
    dtype: DType,
    kind: Kind,
}

/// Makes the flags, their declarations and the accessors on `Output`. An entry reads
/// `FLAG = bit, name: type, kind;`.
macro_rules! statistics {
    ($($(#[doc = $doc:literal])* $flag:ident = $bit:literal, $name:ident: $type:ty, $kind:ident;)*) => {
        bitflags::bitflags! {
            /// Statistics to compute. Join them with `|`, or parse `"entropy,lse"`.
            ///
            /// The per-row ones have shape `[B, H, Nq]` and come from the same pass as `out`.
            /// Logarithms are natural. Later versions may add statistics, to `Stats::all()` too, so
            /// store their [`names`](Self::names) and not their bits.
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
            pub struct Stats: u32 {
                $($(#[doc = $doc])* const $flag = 1 << $bit;)*
            }
        }

        const DECLARATIONS: &[Declaration] = &[$(Declaration {
            statistic: Stats::$flag,
            name: stringify!($name),
            dtype: <$type as Element>::DTYPE,
            kind: Kind::$kind,
        }),*];

        impl Output {
            $(accessor!($kind, $flag, $name, $type);)*
        }
    };
}

macro_rules! accessor {
    // `Output::head_summaries` gives it as structs.
    (PerHead, $($rest:tt)*) => {};
    ($kind:ident, $flag:ident, $name:ident, $type:ty) => {
        #[doc = concat!("[`Stats::", stringify!($flag), "`].")]
        pub fn $name(&self) -> Result<ArrayViewD<'_, $type>> {
            self.array(stringify!($name))
        }
    };
}

statistics! {
    /// `-sum p ln p`, the sink counting as one more outcome. Its `exp` is the effective width.
    ENTROPY = 0, entropy: f32, PerRow;
    /// The log of the softmax's denominator.
    LSE = 1, lse: f32, PerRow;
    /// The largest weight of a key.
    MAX_WEIGHT = 2, max_weight: f32, PerRow;
    /// The largest logit of a visible key.
    MAX_LOGIT = 3, max_logit: f32, PerRow;
    /// That key's index: the lowest on a tie, and -1 if there is none.
    ARGMAX = 4, argmax: i32, PerRow;
    /// The weight on the sink: the share that looks nowhere.
    SINK_MASS = 5, sink_mass: f32, PerRow;
    /// The weight on the first [`prefix`](crate::Attention::prefix) keys.
    PREFIX_MASS = 6, prefix_mass: f32, WeightedSum;
    /// How many keys the row sees.
    VISIBLE_KEYS = 7, visible_keys: f32, PerRow;
    /// How far from its own position the query reads: the sum of `p * |pos - j|`. In a cache it
    /// counts tokens of the stream, evicted ones included.
    MEAN_DISTANCE = 8, mean_distance: f32, WeightedSum;

    /// The weights themselves, `[B, H, Nq, Nk]`, from a second pass.
    WEIGHTS = 16, weights: f32, PerPair;
    /// Each key's weight summed over queries, `[B, H, Nk]`, from a second pass. A NaN row makes
    /// it NaN for the keys that the row sees.
    KEY_MASS = 17, key_mass: f32, PerKey;
    /// How many queries see each key, `[B, H, Nk]`, from the same second pass.
    VISIBLE_QUERIES = 18, visible_queries: f32, PerKey;
    /// A [`HeadSummary`] of each head, as `[H, 8]` in the order of its fields. It turns on the
    /// per-row statistics that it is made from.
    HEAD_SUMMARY = 19, head_summary: f32, PerHead;
    /// `exp(entropy)` averaged over the sequences that have each query, `[H, Nq]`, and 0 where
    /// none does. It turns on the entropy.
    WIDTH_BY_POSITION = 20, width_by_position: f32, PerPosition;
    /// The [`top`](crate::Attention::top) visible keys of largest weight, `[B, H, Nq, K]`, largest
    /// first, from the same pass as `out`. A tie goes to the lowest, and -1 fills a short row. It
    /// turns on their weights.
    TOP_KEYS = 21, top_keys: i32, PerRank;
    /// The weights of those keys, and 0 where there is none. It turns on the keys.
    TOP_WEIGHTS = 22, top_weights: f32, PerRank;
}

// Records and results have their columns in the order of the bits, and names in that of the table.
const _: () = {
    let mut index = 1;
    while index < DECLARATIONS.len() {
        let (earlier, later) = (DECLARATIONS[index - 1].statistic, DECLARATIONS[index].statistic);
        assert!(earlier.bits() < later.bits(), "declare statistics in the order of their bits");
        index += 1;
    }
};

impl Kind {
    const fn statistics(self) -> Stats {
        let (mut found, mut index) = (Stats::empty(), 0);
        while index < DECLARATIONS.len() {
            if DECLARATIONS[index].kind as u8 == self as u8 {
                found = found.union(DECLARATIONS[index].statistic);
            }
            index += 1;
        }
        found
    }
}

impl Stats {
    pub(crate) const SUMMARIES: Self =
        Kind::PerHead.statistics().union(Kind::PerPosition.statistics());

    pub(crate) const TOP: Self = Kind::PerRank.statistics();

    /// Those of these statistics that have one value a row. They cost the least.
    pub const fn per_row(self) -> Self {
        self.intersection(const { Kind::PerRow.statistics() }).union(self.weighted_sums())
    }

    /// Those of these statistics that sum each visible key's weight times a term of the pair.
    pub(crate) const fn weighted_sums(self) -> Self {
        self.intersection(const { Kind::WeightedSum.statistics() })
    }

    /// Those of these statistics that have one value a key.
    pub const fn per_key(self) -> Self {
        self.intersection(const { Kind::PerKey.statistics() })
    }

    /// With those that its summaries are made from, and with both results for the top keys.
    pub(crate) fn with_ingredients(mut self) -> Self {
        if self.intersects(Self::TOP) {
            self |= Self::TOP;
        }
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

    /// Each statistic with its name.
    pub(crate) fn named(self) -> impl Iterator<Item = (Self, &'static str)> {
        self.declarations().map(|declared| (declared.statistic, declared.name))
    }

    /// The name of one statistic.
    pub(crate) fn name(self) -> &'static str {
        self.declaration().name
    }

    /// The type of one statistic.
    pub(crate) fn dtype(self) -> DType {
        self.declaration().dtype
    }

    fn declaration(self) -> &'static Declaration {
        DECLARATIONS.iter().find(|declared| declared.statistic == self).expect("one statistic")
    }

    fn declarations(self) -> impl Iterator<Item = &'static Declaration> {
        DECLARATIONS.iter().filter(move |declared| self.contains(declared.statistic))
    }
}

impl Problem {
    /// The shape of one statistic's result.
    pub fn shape_of(&self, statistic: Stats) -> Vec<usize> {
        match statistic.declaration().kind {
            Kind::PerRow | Kind::WeightedSum => self.row_shape.clone(),
            Kind::PerPair => self.result_shape(self.keys),
            Kind::PerKey => match (&self.key_places, self.packing) {
                (KeyPlaces::Packed { total, .. }, _) => vec![self.heads, *total],
                (_, Some(packing)) => vec![packing.sequences, self.heads, self.keys],
                _ => [&self.row_shape[..self.row_shape.len().saturating_sub(1)], &[self.keys]]
                    .concat(),
            },
            Kind::PerRank => self.result_shape(self.options.top),
            Kind::PerHead => vec![self.heads, HeadSummary::FIELDS],
            Kind::PerPosition => vec![self.heads, self.queries],
        }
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
            let known = Self::all().named().find(|(_, name)| name.eq_ignore_ascii_case(&spelled));
            known.map(|(stat, _)| stat).ok_or_else(|| {
                let expected = format!("`none`, or names from {}", Self::all());
                Error::argument("stats", format!("{word:?}"), expected)
            })
        };
        list.split(',').map(parse).collect()
    }
}
