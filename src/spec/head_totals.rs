//! The sums behind a head's summary.

use super::HeadSummary;

/// One head's rows so far. Unlike summaries, totals can be joined, over batches or processes.
///
/// ```
/// use attnscope::{HeadTotals, RowFigures};
///
/// let row = |entropy| RowFigures { entropy, visible_keys: 4.0, ..RowFigures::default() };
/// let (mut first, mut second) = (HeadTotals::default(), HeadTotals::default());
/// first.add(row(1.0));
/// second.add(row(0.5));
/// assert_eq!(first.join(second).summary().mean_entropy, 0.75);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HeadTotals {
    /// Queries, those of them that see two keys, and sums of the five fields that are means.
    sums: [f64; 7],
    least_entropy: f32,
    max_logit: f32,
}

/// The [statistics](crate::Stats) of one row that a summary is made from.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs, reason = "each is the statistic of its name")]
pub struct RowFigures {
    pub entropy: f32,
    pub visible_keys: f32,
    pub max_logit: f32,
    pub sink_mass: f32,
    pub prefix_mass: f32,
    /// Whether its head has a sink logit, which is one more outcome.
    pub has_sink: bool,
}

impl Default for HeadTotals {
    fn default() -> Self {
        Self { sums: [0.0; 7], least_entropy: f32::INFINITY, max_logit: f32::NEG_INFINITY }
    }
}

impl HeadTotals {
    /// Adds a row, unless it sees no key.
    pub fn add(&mut self, row: RowFigures) {
        let RowFigures { entropy, visible_keys, max_logit, sink_mass, prefix_mass, has_sink } = row;
        if visible_keys == 0.0 {
            return;
        }
        let share = entropy / (visible_keys + f32::from(has_sink)).ln();
        let [with_a_choice, share] =
            if visible_keys >= 2.0 { [1.0, share.max(HeadSummary::LEAST_SHARE)] } else { [0.0; 2] };
        let sums = [1.0, with_a_choice, entropy, share, entropy.exp(), sink_mass, prefix_mass];
        *self = self.join(Self { sums: sums.map(f64::from), least_entropy: entropy, max_logit });
    }

    /// The totals of the rows of both.
    #[must_use]
    pub fn join(self, other: Self) -> Self {
        Self {
            sums: std::array::from_fn(|index| self.sums[index] + other.sums[index]),
            least_entropy: self.least_entropy.min(other.least_entropy),
            max_logit: self.max_logit.max(other.max_logit),
        }
    }

    /// What [`Stats::HEAD_SUMMARY`](crate::Stats::HEAD_SUMMARY) gives for all these rows in one call.
    pub fn summary(&self) -> HeadSummary {
        let [queries, with_a_choice, entropy, share, width, sink_mass, prefix_mass] = self.sums;
        if queries == 0.0 {
            return HeadSummary::default();
        }
        let unless_nan = |value: f32| if entropy.is_nan() { f32::NAN } else { value };
        let mean = |sum: f64, count: f64| unless_nan((sum / count.max(1.0)) as f32);
        HeadSummary {
            queries: queries as usize,
            mean_entropy: mean(entropy, queries),
            least_entropy: unless_nan(self.least_entropy),
            entropy_share: mean(share, with_a_choice),
            mean_width: mean(width, queries),
            max_logit: unless_nan(self.max_logit),
            sink_mass: mean(sink_mass, queries),
            prefix_mass: mean(prefix_mass, queries),
        }
    }

    /// For another process that runs the same version.
    pub fn to_array(self) -> [f64; 9] {
        let [a, b, c, d, e, f, g] = self.sums;
        [a, b, c, d, e, f, g, self.least_entropy.into(), self.max_logit.into()]
    }

    /// Undoes [`to_array`](Self::to_array).
    pub fn from_array([sums @ .., least_entropy, max_logit]: [f64; 9]) -> Self {
        Self { sums, least_entropy: least_entropy as f32, max_logit: max_logit as f32 }
    }
}
