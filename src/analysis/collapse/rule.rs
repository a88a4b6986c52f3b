//! The monitor's thresholds.

use crate::analysis::check_fraction;
use crate::error::{Error, Result};

/// The thresholds of a [`CollapseMonitor`](super::CollapseMonitor), which checks them.
///
/// They apply to a head's [`entropy_share`](crate::HeadSummary::entropy_share), and to its *level*:
/// a moving average of the share. Durations are in the caller's steps, not in observations.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct CollapseRule {
    pub(super) fall: Option<f32>,
    pub(super) least_fall: f32,
    pub(super) level_steps: u64,
    pub(super) saturated_share: f32,
    pub(super) saturated_logit: Option<f32>,
    pub(super) growth_steps: u64,
    pub(super) uniform_share: f32,
    pub(super) uniform_steps: u64,
    pub(super) quiet_steps: u64,
    pub(super) spans: usize,
}

impl Default for CollapseRule {
    fn default() -> Self {
        Self::new()
    }
}

impl CollapseRule {
    /// The default thresholds.
    pub fn new() -> Self {
        Self {
            fall: None,
            least_fall: 0.25,
            level_steps: 3,
            saturated_share: 0.017,
            saturated_logit: None,
            growth_steps: 100,
            uniform_share: 0.98,
            uniform_steps: 500,
            quiet_steps: 20,
            spans: 256,
        }
    }

    /// A sudden fall loses more than this fraction of the level, however many steps have passed
    /// since the last observation. The default grows with those steps, as `1 - 0.15^steps`.
    pub fn fall(self, fraction: f32) -> Self {
        Self { fall: Some(fraction), ..self }
    }

    /// A sudden fall also loses more than this much share, so that noise in a head that is sharp
    /// already does not count. The default is 0.25.
    pub fn least_fall(self, share: f32) -> Self {
        Self { least_fall: share, ..self }
    }

    /// The level's time constant. The more steps, the slower a fall can be and still count as
    /// sudden. The default is 3.
    pub fn level_steps(self, steps: u64) -> Self {
        Self { level_steps: steps, ..self }
    }

    /// A saturated head has a level of this or less. The default is 0.017.
    pub fn saturated_share(self, share: f32) -> Self {
        Self { saturated_share: share, ..self }
    }

    /// A saturated head has also lost nine tenths of its level's peak, which fades with this time
    /// constant. The more steps, the slower a collapse can be and still be caught early. The
    /// default is 100.
    pub fn growth_steps(self, steps: u64) -> Self {
        Self { growth_steps: steps, ..self }
    }

    /// Calls a head saturated if it has a low level and a logit of this or more, whatever its past.
    /// Infinity turns the alert off. By default the size of logits is not read, since a shift that
    /// softmax ignores can make it anything.
    pub fn saturated_logit(self, logit: f32) -> Self {
        Self { saturated_logit: Some(logit), ..self }
    }

    /// A level of this or more is near uniform. The default is 0.98.
    pub fn uniform_share(self, share: f32) -> Self {
        Self { uniform_share: share, ..self }
    }

    /// How long a head may be near uniform, as most are when training starts. The default is 500.
    pub fn uniform_steps(self, steps: u64) -> Self {
        Self { uniform_steps: steps, ..self }
    }

    /// An episode is over, and can be reported anew, once its symptom has been gone for this long.
    /// The default is 20.
    pub fn quiet_steps(self, steps: u64) -> Self {
        Self { quiet_steps: steps, ..self }
    }

    /// The most [`Span`](super::Span)s in a head's history: at least 2, and by default 256.
    pub fn spans(self, spans: usize) -> Self {
        Self { spans, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        self.fall.map_or(Ok(()), |fall| check_fraction("fall", fall))?;
        check_fraction("least_fall", self.least_fall)?;
        check_fraction("saturated_share", self.saturated_share)?;
        check_fraction("uniform_share", self.uniform_share)?;
        if self.saturated_logit.is_some_and(f32::is_nan) {
            return Err(Error::argument("saturated_logit", f32::NAN, "a number"));
        }
        if self.level_steps == 0 {
            return Err(Error::argument("level_steps", 0, "at least 1"));
        }
        if self.growth_steps == 0 {
            return Err(Error::argument("growth_steps", 0, "at least 1"));
        }
        if self.spans < 2 {
            return Err(Error::argument("spans", self.spans, "at least 2"));
        }
        Ok(())
    }
}
