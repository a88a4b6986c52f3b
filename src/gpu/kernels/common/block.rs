//! What `shaders/common/block.wgsl` takes.

use crate::gpu::dispatch::{Block, interface};

interface! {
    /// A segment's rows, and where they lie in the whole call.
    pub struct BlockParams {
        params {
            batch: usize,
            kv_heads: usize,
            /// Query heads to each KV head.
            group: usize,
            queries: usize,
            first_batch: usize,
            first_head: usize,
            first_query: usize,
        }
    }
}

impl BlockParams {
    pub fn new(block: &Block) -> Self {
        Self {
            batch: block.batch.len(),
            kv_heads: block.kv_heads().len(),
            group: block.heads.len().min(block.group),
            queries: block.queries.len(),
            first_batch: block.batch.start,
            first_head: block.heads.start,
            first_query: block.queries.start,
        }
    }
}
