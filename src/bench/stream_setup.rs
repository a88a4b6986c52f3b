//! What a streamed case's cache is, and what it is fed, on any backend.

use super::{Case, Operation};
use crate::front_end::{Result, ensure};
use crate::{CacheConfig, Rope};

const THETA: f64 = 10_000.0;
/// The library's default, and so the spare slots that most callers have.
const TOKENS_AT_ONCE: usize = 512;

pub struct StreamSetup {
    pub case: Case,
    pub cache: CacheConfig,
    /// The same policy, for the reference.
    pub one_head: CacheConfig,
    /// The tokens that fill the cache. With no query heads, they are appended and nothing attends.
    pub history: Case,
    /// The tokens of each step.
    pub chunk: Case,
}

impl StreamSetup {
    pub fn new(case: &Case) -> Result<Self> {
        case.options.check_for_stream()?;
        let (window, kept) = (case.options.window, case.options.keep_first.unwrap_or(0));
        ensure!(
            window.is_some_and(|window| window.saturating_add(kept) == case.keys),
            "a streamed case's window and kept tokens must add up to its keys: call `with_window`"
        );
        let Operation::Attention { kv_heads, head_dim, value_dim } = case.operation else {
            unreachable!("only attention is streamed");
        };
        let cache = |kv_heads| {
            CacheConfig::new(case.dtype, kv_heads, head_dim)
                .value_dim(value_dim)
                .window(window.expect("a streamed case has a window"))
                .keep_first(kept)
                .rope(Rope::new(THETA))
                .tokens_at_once(TOKENS_AT_ONCE)
        };
        // Enough to go round the ring, and an eighth of the way into the next turn.
        let earlier = case.keys.saturating_add(TOKENS_AT_ONCE + case.keys / 8);
        Ok(Self {
            case: *case,
            cache: cache(kv_heads).batch(case.batch),
            one_head: cache(1),
            history: Case { heads: 0, queries: earlier, keys: earlier, ..*case },
            chunk: Case { keys: case.queries, ..*case },
        })
    }
}
