//! A head's rows in a few numbers.

use ndarray::ArrayViewD;

/// One head's rows over the whole batch, from [`Stats::HEAD_SUMMARY`](crate::Stats::HEAD_SUMMARY).
/// Rows that see no key, such as padded queries, are left out.
///
/// One NaN row makes every field but `queries` NaN. With no queries, every field is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct HeadSummary {
    /// How many rows it covers.
    pub queries: usize,
    /// Their mean entropy.
    pub mean_entropy: f32,
    /// Their least entropy. Under a causal mask it is that of row 0, which has one key.
    pub least_entropy: f32,
    /// The mean of `entropy / ln(outcomes)` over rows that see two keys or more, a sink being one
    /// more outcome: 1 is uniform. It is 0 if there is no such row, and else at least 1e-30.
    pub entropy_share: f32,
    /// The mean effective width, `exp(entropy)`.
    pub mean_width: f32,
    /// The largest logit of a visible key.
    pub max_logit: f32,
    /// The mean weight on the sink.
    pub sink_mass: f32,
    /// The mean weight on the first [`prefix`](crate::Attention::prefix) keys after any left
    /// padding.
    pub prefix_mass: f32,
}

impl HeadSummary {
    pub(crate) const FIELDS: usize = 8;
    /// Tells rows that are one-hot from rows that have one key. `summarise.wgsl` has it too.
    pub(crate) const LEAST_SHARE: f32 = 1e-30;

    /// From `[H, FIELDS]`.
    pub(crate) fn of_each_head(table: ArrayViewD<'_, f32>) -> Vec<Self> {
        let summary = |row: ndarray::ArrayView1<'_, f32>| Self {
            queries: row[0] as usize,
            mean_entropy: row[1],
            least_entropy: row[2],
            entropy_share: row[3],
            mean_width: row[4],
            max_logit: row[5],
            sink_mass: row[6],
            prefix_mass: row[7],
        };
        table.rows().into_iter().map(summary).collect()
    }
}
