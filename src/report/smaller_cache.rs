//! The smaller cache that each layer is compared with.

use super::Settings;
use crate::front_end::Options;
use crate::front_end::text::count;

/// StreamingLLM's choice (Xiao et al., 2023).
const KEPT_BY_DEFAULT: usize = 4;

#[derive(PartialEq)]
pub struct SmallerCache {
    pub window: usize,
    pub keep_first: usize,
}

impl SmallerCache {
    pub fn new(settings: &Settings, keys: usize) -> Self {
        Self {
            window: settings.window.unwrap_or(1 << (keys / 4).max(1).ilog2()),
            keep_first: settings.keep_first.unwrap_or(KEPT_BY_DEFAULT),
        }
    }

    /// A layer's options on this cache, with the first keys kept or not.
    pub fn apply(&self, layer: &Options, keeps_first: bool) -> Options {
        let (behind, ahead) = self.reach(layer);
        Options {
            lookahead: Some(ahead),
            window: Some(behind),
            keep_first: keeps_first.then_some(self.keep_first),
            ..*layer
        }
    }

    pub fn describe(&self, layer: &Options) -> String {
        match self.reach(layer) {
            (behind, 0) => format!("a window of {}", count(behind, "key", "keys")),
            (behind, ahead) => format!("a band of {} keys around each query", behind + ahead),
        }
    }

    /// How many keys a query keeps up to its own, and after it. A layer that looks ahead has no
    /// cache to evict from, so it gets the nearest thing: local attention on both sides.
    pub fn reach(&self, layer: &Options) -> (usize, usize) {
        let ahead = layer.lookahead().unwrap_or(usize::MAX).min((self.window - 1) / 2);
        (layer.window.unwrap_or(usize::MAX).min(self.window - ahead), ahead)
    }
}
