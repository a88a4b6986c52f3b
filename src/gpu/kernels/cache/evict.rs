//! Launches `shaders/cache/evict.wgsl`.

use crate::gpu::dispatch::{
    Block, Call, Dispatch, Grid, Input, Operand, Output, PackedView, interface,
};
use crate::gpu::kernels::common::{CacheMemory, PackedInputs};
use crate::gpu::shader::source;
use crate::paging::RowFormat;

const THREADS: usize = 128;

interface! {
    struct Evict {
        bindings {
            key_sums: Input,
            key_pool: Output,
            value_pool: Output,
            lost_slots: Output,
            packed_inputs: Input,
        }
        params {
            cache_steps: PackedView,
            page_table: PackedView,
            kv_heads: usize,
            group: usize,
            page_size: usize,
            pool_pages: usize,
            kept_slots: usize,
            heavy_slots: usize,
            /// How many tokens the window keeps between steps.
            recent: usize,
            /// Where that starts in a key's row.
            history: usize,
        }
    }
}

/// The block has sequences and KV heads. `key_sums` starts with each key's mass, and is
/// `[sequences, heads, keys, statistics]`. `lost_slots` has a word for each heavy key.
pub fn dispatch(
    memory: &CacheMemory<'_>,
    part: &Call<'_>,
    block: &Block,
    key_sums: Operand,
    lost_slots: Operand,
) -> Dispatch {
    let (config, group) = (memory.config, part.problem.heads / part.problem.kv_heads);
    let own = |tensor: Operand| tensor.batch(block.batch.clone());
    let [key_pool, value_pool] = memory.pools_of(block);
    let kernel = Evict {
        key_sums: Input::of_heads(
            own(key_sums).heads(block.heads.start * group..block.heads.end * group),
        ),
        key_pool,
        value_pool,
        lost_slots: Output::of_heads(own(lost_slots).heads(block.heads.clone())),
        packed_inputs: Input::of_rows(PackedInputs::buffer(part)),
        cache_steps: PackedView(part.cache.map(|slots| own(slots.steps))),
        page_table: PackedView(part.pool.as_ref().and_then(|pool| pool.table).map(own)),
        kv_heads: block.heads.len(),
        group,
        page_size: config.page_size,
        pool_pages: memory.layout.pool_pages,
        kept_slots: config.kept(),
        heavy_slots: config.fixed_slots() - config.kept(),
        recent: config.window.expect("heavy keys go with one") - 1,
        history: RowFormat::new(config).history.expect("heavy keys have one"),
    };
    let grid = Grid { threads: THREADS, groups: block.rows() as u64 };
    Dispatch::new(source!("cache/evict"), grid, &kernel)
}
