//! Decides, in constant memory, when an episode starts in one head.

use super::level::{Level, Peak};
use super::{AlertKind, CollapseRule};
use crate::spec::HeadSummary;

/// What is left of the level after a sudden fall of one step, unless the rule has its own `fall`.
/// The fastest healthy learning that was measured left 0.3.
const LEFT_BY_A_FALL: f32 = 0.15;
/// How many times over a head's logits grow in running away.
const GROWTH: f32 = 10.0;
/// This many times under `saturated_share`, growth at any pace counts.
const DEEP: f32 = 20.0;

#[derive(Clone, Debug, Default)]
pub(super) struct Detector {
    /// The step of the last finite share, and the moving average up to it.
    level: Option<(u64, Level)>,
    recent_peak: Peak,
    highest_peak: Peak,
    /// Whether the last summary showed logits that had run away.
    suspected: bool,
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
        let Some(summary) = finite else {
            return Vec::from_iter(broke.then_some(AlertKind::NonFinite));
        };
        let now = Level::of(summary);
        let (last_step, before) = self.level.unwrap_or((step, now));
        let elapsed = (step - last_step) as f32;
        let level = before.blend((-elapsed / rule.level_steps as f32).exp(), now);
        self.level = Some((step, level));

        let left = rule.fall.map_or(LEFT_BY_A_FALL.powf(elapsed), |fall| 1.0 - fall);
        let has_fallen = before.share - now.share > rule.least_fall
            && now.share < left * before.share_at_length_of(now);
        let fell = self.fall.starts(rule, step, has_fallen);
        let fall = fell.then_some(AlertKind::Fall { from: before.share, to: now.share });

        let (share, max_logit) = (level.share, summary.max_logit);
        let is_saturated = match rule.saturated_logit {
            Some(logit) => share <= rule.saturated_share && max_logit >= logit,
            None => self.has_run_away(rule, elapsed, level),
        };
        let saturates = self.saturated.starts(rule, step, is_saturated);
        let saturated = saturates.then_some(AlertKind::Saturated { share, max_logit });
        fall.into_iter().chain(saturated).chain(self.stays_uniform(rule, step, share)).collect()
    }

    fn has_run_away(&mut self, rule: &CollapseRule, elapsed: f32, level: Level) -> bool {
        let recent = self.recent_peak.update((-elapsed / rule.growth_steps as f32).exp(), level);
        let highest = self.highest_peak.update(1.0, level);
        // From batch to batch, the share of a head that is sharp by design varies tenfold too.
        let soft = 2.0 * rule.saturated_share;
        let has_grown = recent >= soft.max(GROWTH * level.share)
            || (highest >= soft && DEEP * level.share <= rule.saturated_share);
        // An alert takes two summaries, since the level of a head that is seldom observed is that
        // of one batch. Growth only starts an episode, which lasts while the head stays sharp.
        let is_sharp = level.softness() <= rule.saturated_share;
        let was_suspected = std::mem::replace(&mut self.suspected, is_sharp && has_grown);
        is_sharp && (was_suspected || self.saturated.is_open())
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
