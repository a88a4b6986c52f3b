//! What a streamed case's cache is, and what it is fed, on any backend.

use super::{Case, Operation};
use anyhow::Result;
use attnscope::{CacheConfig, Rope};

const THETA: f64 = 10_000.0;
/// The library's default, and so the spare slots that most callers have.
const TOKENS_AT_ONCE: usize = 512;

pub struct Feed {
    pub case: Case,
    pub cache: CacheConfig,
    /// The same policy, for the reference.
    pub one_head: CacheConfig,
    /// The tokens that fill the cache. With no query heads, they are appended and nothing attends.
    pub history: Case,
    /// The tokens of each step.
    pub chunk: Case,
}

impl Feed {
    pub fn new(case: &Case) -> Result<Self> {
        case.options.check_for_stream()?;
        let Operation::Attention { kv_heads, head_dim, value_dim } = case.operation else {
            unreachable!("only attention is streamed");
        };
        let cache = |kv_heads| {
            CacheConfig::new(case.dtype, kv_heads, head_dim)
                .value_dim(value_dim)
                .window(case.options.window.expect("a streamed case has a window"))
                .keep_first(case.options.keep_first.unwrap_or(0))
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
