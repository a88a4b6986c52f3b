//! How sharp a head is, in numbers that a shift of its logits does not move.

use crate::spec::HeadSummary;

/// `Level::width_excess` over the entropy, where logits lie so far apart that only a row with a
/// chance tie has any entropy.
const EXCESS_OF_TIES: f32 = 0.28;

/// One summary's means, or a moving average of them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Level {
    pub share: f32,
    entropy: f32,
    /// The mean of `exp(entropy) - 1 - entropy`. A few rows of high entropy add more to it than
    /// many of low entropy.
    width_excess: f32,
}

impl Level {
    pub fn of(summary: &HeadSummary) -> Self {
        let HeadSummary { entropy_share: share, mean_entropy: entropy, mean_width, .. } = *summary;
        Self { share, entropy, width_excess: mean_width - 1.0 - entropy }
    }

    /// Keeps this fraction of `self`, and takes the rest from `newer`.
    pub fn blend(self, kept: f32, newer: Self) -> Self {
        let blend = |old: f32, new: f32| new + kept * (old - new);
        Self {
            share: blend(self.share, newer.share),
            entropy: blend(self.entropy, newer.entropy),
            width_excess: blend(self.width_excess, newer.width_excess),
        }
    }

    /// The least share that the same head could have on the sequences of `later`. That of a head
    /// with one favourite key shrinks with the number of its rivals.
    pub fn share_at_length_of(self, later: Self) -> f32 {
        if self.entropy <= 0.0 || later.entropy <= 0.0 {
            return self.share;
        }
        let ln_keys = |level: Self| level.entropy / level.share;
        self.share * (ln_keys(later) - ln_keys(self)).min(0.0).exp()
    }

    /// The share, counted up to four times over if the entropy is spread evenly among the rows.
    ///
    /// A learned pattern leaves a little entropy in every row, with a lead of about 10. Logits that
    /// run away leave all of it in a few ties, and the share is then about 1 over their spread.
    pub fn softness(self) -> f32 {
        let from_ties = self.width_excess / (EXCESS_OF_TIES * self.entropy);
        if self.entropy > 0.0 { self.share / from_ties.clamp(0.5, 1.0).powi(2) } else { self.share }
    }
}

/// The highest level so far, which may fade.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Peak(Level);

impl Peak {
    /// Fades to `kept` of itself, takes in `level`, and gives its share at that level's length.
    pub fn update(&mut self, kept: f32, level: Level) -> f32 {
        self.0 = self.0.blend(kept, Level::default());
        if level.share >= self.0.share_at_length_of(level) {
            self.0 = level;
        }
        self.0.share_at_length_of(level)
    }
}
