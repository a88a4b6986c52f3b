//! Decides, in constant memory, when an episode starts in one head.

use super::{AlertKind, CollapseRule};
use crate::HeadSummary;

#[derive(Clone, Debug, Default)]
pub(super) struct Detector {
    /// The step of the last finite share, and the moving average up to it.
    level: Option<(u64, f32)>,
    uniform_since: Option<u64>,
    fall: Episode,
    saturated: Episode,
    uniform: Episode,
    non_finite: Episode,
}

impl Detector {
    /// `finite` is `None` for a summary that is not finite. Steps must rise.
    pub fn observe(
        &mut self,
        rule: &CollapseRule,
        step: u64,
        finite: Option<&HeadSummary>,
    ) -> Vec<AlertKind> {
        let broke = self.non_finite.starts(rule, step, finite.is_none());
        let Some(&HeadSummary { entropy_share: share, max_logit, .. }) = finite else {
            return Vec::from_iter(broke.then_some(AlertKind::NonFinite));
        };
        let (last_step, before) = self.level.unwrap_or((step, share));
        let kept = (-((step - last_step) as f32) / rule.level_steps as f32).exp();
        let level = share + kept * (before - share);
        self.level = Some((step, level));

        let has_fallen = before - share > rule.least_fall.max(rule.fall * before);
        let fell = self.fall.starts(rule, step, has_fallen);
        let fall = fell.then_some(AlertKind::Fall { from: before, to: share });

        // A slow collapse falls as learning does. What sets it apart is that the logits run away.
        let is_saturated = level <= rule.saturated_share && max_logit >= rule.saturated_logit;
        let saturates = self.saturated.starts(rule, step, is_saturated);
        let saturated = saturates.then_some(AlertKind::Saturated { share: level, max_logit });
        fall.into_iter().chain(saturated).chain(self.stays_uniform(rule, step, level)).collect()
    }

    fn stays_uniform(&mut self, rule: &CollapseRule, step: u64, level: f32) -> Option<AlertKind> {
        let since = (level >= rule.uniform_share).then(|| self.uniform_since.unwrap_or(step));
        self.uniform_since = since;
        // After a short dip the episode goes on, without the wait that began it.
        let stays =
            since.is_some_and(|since| self.uniform.is_open() || step - since >= rule.uniform_steps);
        let starts = self.uniform.starts(rule, step, stays);
        since.filter(|_| starts).map(|since| AlertKind::Uniform { since })
    }
}

/// A symptom that may flicker, reported once.
#[derive(Clone, Debug, Default)]
struct Episode {
    last_seen: Option<u64>,
}

impl Episode {
    fn is_open(&self) -> bool {
        self.last_seen.is_some()
    }

    fn starts(&mut self, rule: &CollapseRule, step: u64, is_seen: bool) -> bool {
        if is_seen {
            return self.last_seen.replace(step).is_none();
        }
        self.last_seen.take_if(|last| step - *last >= rule.quiet_steps);
        false
    }
}
