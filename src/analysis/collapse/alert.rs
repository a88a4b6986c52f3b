//! What the monitor reports.

use std::fmt;

/// The start of an episode in one head. It prints as a line for a log.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Alert {
    /// The step at which it showed.
    pub step: u64,
    /// The layer, as given to the monitor.
    pub layer: usize,
    /// The head's index among the layer's summaries.
    pub head: usize,
    /// What is wrong.
    pub kind: AlertKind,
}

/// What is wrong with a head.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum AlertKind {
    /// Its entropy fell suddenly.
    #[non_exhaustive]
    Fall {
        /// The level of its entropy share before this step.
        from: f32,
        /// Its entropy share now.
        to: f32,
    },
    /// Its attention is near one-hot, because its logits have run apart.
    #[non_exhaustive]
    Saturated {
        /// The level of its entropy share.
        share: f32,
        /// Its largest logit now.
        max_logit: f32,
    },
    /// Its attention has stayed near uniform.
    #[non_exhaustive]
    Uniform {
        /// The step at which that began.
        since: u64,
    },
    /// Its summary holds a NaN or an infinity. A `max_logit` of -inf, which only says that no key
    /// was visible, does not count.
    NonFinite,
}

impl fmt::Display for Alert {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {}, layer {}, head {}: ", self.step, self.layer, self.head)?;
        match self.kind {
            AlertKind::Fall { from, to } => {
                write!(f, "entropy share fell from {from:.2} to {to:.2}")
            }
            AlertKind::Saturated { share, max_logit } => {
                write!(f, "saturated at entropy share {share:.2}, logits up to {max_logit:.0}")
            }
            AlertKind::Uniform { since } => write!(f, "near uniform since step {since}"),
            AlertKind::NonFinite => f.write_str("non-finite values"),
        }
    }
}
