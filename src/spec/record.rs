//! A row's running state as f32 words: what splits, partial results and the backward pass exchange.
//!
//! Sums are relative to the largest logit, and not yet normalised. After the fixed words comes one
//! for each declared weighted sum, whether or not a call asks for it, and then the row's `Dv`
//! weighted values.

use super::Stats;

/// The largest logit, before the temperature.
pub const M: usize = 0;
/// The sum of the weights.
pub const L: usize = 1;
/// The sum of each weight times its logarithm to base 2, which gives the entropy.
pub const T: usize = 2;
/// Holds the bits of a `u32`.
pub const ARGMAX: usize = 3;
pub const TEMPERATURE: usize = 4;
/// How many keys are visible.
pub const COUNT: usize = 5;
pub const FIRST_WEIGHTED_SUM: usize = 6;

/// How many weighted sums are declared.
pub const WEIGHTED_SUMS: usize = Stats::all().weighted_sums().bits().count_ones() as usize;
/// The words before the weighted values.
pub const WORDS: usize = FIRST_WEIGHTED_SUM + WEIGHTED_SUMS;

/// `m` of a row with no visible key.
pub const EMPTY: f32 = -3.4e38;
/// `m` of a row with a NaN or +inf logit.
pub const POISONED: f32 = 3.4e38;

/// The place of one weighted sum among all that are declared.
pub const fn index_of(statistic: Stats) -> usize {
    debug_assert!(statistic.weighted_sums().bits().is_power_of_two());
    (Stats::all().weighted_sums().bits() & (statistic.bits() - 1)).count_ones() as usize
}

/// The word that holds one weighted sum.
pub const fn word_of(statistic: Stats) -> usize {
    FIRST_WEIGHTED_SUM + index_of(statistic)
}
