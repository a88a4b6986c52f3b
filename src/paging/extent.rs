//! Which tokens of its stream a sequence holds.

use crate::spec::CacheConfig;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    /// How many tokens the stream has had.
    pub tokens: u64,
    /// How many tokens between the fixed slots and the recent ones are gone for good.
    pub evicted: u64,
}

impl CacheConfig {
    pub(crate) fn fixed_pages(&self) -> usize {
        self.fixed_slots().div_ceil(self.page_size)
    }

    /// With a window, the most pages that a sequence has during a step.
    pub(crate) fn most_pages(&self) -> Option<usize> {
        self.most_pages_with(self.tokens_at_once)
    }

    /// The same, if no more than so many tokens arrive at once.
    pub(crate) fn most_pages_with(&self, arrivals: usize) -> Option<usize> {
        let recent = self.window? - 1 + self.margin + arrivals.max(1);
        Some(self.fixed_pages() + (recent + self.page_size - 1).div_ceil(self.page_size))
    }

    /// The pages of a pool with a stated capacity.
    pub(crate) fn capacity_pages(&self) -> Option<usize> {
        Some(self.capacity?.div_ceil(self.page_size))
    }
}

impl Extent {
    /// The first token after the fixed slots that is still held.
    pub fn oldest(self, config: &CacheConfig) -> u64 {
        config.fixed_slots() as u64 + self.evicted
    }

    /// The tokens of the pages that have been dropped.
    pub fn dropped(self, config: &CacheConfig) -> u64 {
        let page_size = config.page_size as u64;
        let fixed = config.fixed_pages() as u64 * page_size;
        self.oldest(config).saturating_sub(fixed) / page_size * page_size
    }

    /// The slot that the next token gets.
    pub fn slots(self, config: &CacheConfig) -> usize {
        (self.tokens - self.dropped(config)) as usize
    }

    pub fn pages(self, config: &CacheConfig) -> usize {
        self.slots(config).div_ceil(config.page_size)
    }

    /// How many tokens are held, fixed and recent.
    pub fn held(self) -> usize {
        (self.tokens - self.evicted) as usize
    }

    /// The slot of the `index`-th token that is held.
    pub fn slot_of_held(self, config: &CacheConfig, index: usize) -> usize {
        let skipped = (self.evicted - self.dropped(config)) as usize;
        if index < config.fixed_slots() { index } else { index + skipped }
    }

    /// Once so many more tokens have been appended.
    pub fn after(self, config: &CacheConfig, arrivals: usize) -> Self {
        let tokens = self.tokens + arrivals as u64;
        let most_held = config.most_seen(config.margin).map_or(u64::MAX, |most| most as u64);
        Self { tokens, evicted: self.evicted.max(tokens.saturating_sub(most_held)) }
    }

    /// The shortest stream, past the kept tokens, that still has its whole window.
    pub fn shortest(self, config: &CacheConfig) -> u64 {
        match config.most_seen(0) {
            Some(seen) if self.evicted > 0 => self.evicted + seen as u64,
            _ => 0,
        }
    }

    /// With only its first `tokens`, if it holds all that the next token must then see.
    pub fn truncated(self, config: &CacheConfig, tokens: u64) -> Option<Self> {
        if tokens <= config.kept() as u64 {
            return Some(Self { tokens, evicted: 0 });
        }
        (tokens >= self.shortest(config)).then_some(Self { tokens, ..self })
    }
}
