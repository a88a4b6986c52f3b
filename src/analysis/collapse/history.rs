//! One head's past in bounded memory.

use crate::spec::HeadSummary;

/// The extremes of a run of one head's summaries.
///
/// They leave out summaries that are not finite, and are NaN if there was no other.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Span {
    /// The step of the first summary.
    pub first_step: u64,
    /// The step of the last.
    pub last_step: u64,
    /// How many summaries there were.
    pub observations: u64,
    /// How many of them were not finite.
    pub non_finite: u64,
    /// How many alerts they raised.
    pub alerts: u64,
    /// The lowest `entropy_share`.
    pub lowest_share: f32,
    /// The highest `entropy_share`.
    pub highest_share: f32,
    /// The lowest `mean_entropy`.
    pub lowest_entropy: f32,
    /// The highest `mean_entropy`.
    pub highest_entropy: f32,
    /// The highest `max_logit`.
    pub max_logit: f32,
}

impl Span {
    /// `finite` is `None` for a summary that is not finite.
    pub(super) fn new(step: u64, finite: Option<&HeadSummary>, alerts: usize) -> Self {
        let [share, entropy, max_logit] = finite.map_or([f32::NAN; 3], |summary| {
            [summary.entropy_share, summary.mean_entropy, summary.max_logit]
        });
        Self {
            first_step: step,
            last_step: step,
            observations: 1,
            non_finite: finite.is_none().into(),
            alerts: alerts as u64,
            lowest_share: share,
            highest_share: share,
            lowest_entropy: entropy,
            highest_entropy: entropy,
            max_logit,
        }
    }

    fn join(self, later: Self) -> Self {
        Self {
            first_step: self.first_step,
            last_step: later.last_step,
            observations: self.observations + later.observations,
            non_finite: self.non_finite + later.non_finite,
            alerts: self.alerts + later.alerts,
            lowest_share: self.lowest_share.min(later.lowest_share),
            highest_share: self.highest_share.max(later.highest_share),
            lowest_entropy: self.lowest_entropy.min(later.lowest_entropy),
            highest_entropy: self.highest_entropy.max(later.highest_entropy),
            max_logit: self.max_logit.max(later.max_logit),
        }
    }
}

/// Spans that each hold `2^halvings` observations, but for the last, which is still filling.
#[derive(Clone, Debug, Default)]
pub(super) struct History {
    pub spans: Vec<Span>,
    halvings: u32,
}

impl History {
    pub fn push(&mut self, span: Span, most_spans: usize) {
        if self.spans.len() == most_spans && self.unfilled().is_none() {
            let pairs = self.spans.chunks(2);
            self.spans = pairs.filter_map(|pair| pair.iter().copied().reduce(Span::join)).collect();
            self.halvings += 1;
        }
        match self.unfilled() {
            Some(last) => *last = last.join(span),
            None => self.spans.push(span),
        }
    }

    fn unfilled(&mut self) -> Option<&mut Span> {
        self.spans.last_mut().filter(|last| last.observations < 1 << self.halvings)
    }
}
