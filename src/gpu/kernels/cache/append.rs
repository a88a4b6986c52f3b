//! Launches `shaders/cache/append.wgsl`.

use crate::gpu::dispatch::{
    Block, Call, Dispatch, Grid, Input, Names, Operand, Output, PackedView, interface,
};
use crate::gpu::kernels::common::{CacheMemory, CacheState, Sequence};
use crate::gpu::shader::source;
use crate::paging::RowFormat;
use crate::spec::{CacheType, SCALED_FEATURES};

const THREADS: usize = 64;
/// The threads that share the copying of one head of a page.
const COPY_LANES: usize = 32;

interface! {
    struct Append {
        bindings {
            q: Option<Input>,
            k: Option<Input>,
            v: Option<Input>,
            rotated_queries: Option<Output>,
            key_pool: Output,
            value_pool: Output,
            state: Input,
        }
        params {
            /// Where each job's threads end.
            queries_end: usize,
            tokens_end: usize,
            tables_end: usize,
            heavy_end: usize,
            copies_end: usize,

            head_dim: usize,
            value_dim: usize,
            /// Of the numbers in each row, and where a key's history starts.
            key_words: usize,
            value_words: usize,
            history: u32,

            /// Of features that turn together.
            pairs: usize,
            adjacent_pairs: bool,
            query_shrinking: f32,
            key_shrinking: f32,
            query_copies: usize,
            last_slot: usize,
            positions: PackedView,

            /// These three have every sequence of the step.
            cache_steps: PackedView,
            page_table: PackedView,
            heavy_keys: PackedView,
            listed_pages: usize,
        }
        constants {
            rotated_tensors: Names,
            block_quads: usize,
            block_words: usize,
            is_quantised: bool,
            has_nibbles: bool,
            stores_f32: bool,
            stores_f16: bool,
            copy_lanes: usize,
        }
        shared {
            sequence: Sequence,
            books: CacheState,
        }
    }
}

/// `part` has the new keys and values, if any. `rotated` has one or two rows for each of its queries.
pub fn dispatch(
    memory: &CacheMemory<'_>,
    part: &Call<'_>,
    block: &Block,
    rotated: Option<Operand>,
) -> Dispatch {
    let (config, format) = (memory.config, RowFormat::new(memory.config));
    let slots = part.cache.expect("a part of a cache's step");
    let (block_features, block_words) = match config.cache_type {
        CacheType::F32 => (4, 4),
        CacheType::F16 | CacheType::BF16 => (4, 2),
        CacheType::Q8 => (SCALED_FEATURES, 8),
        CacheType::Q4 => (SCALED_FEATURES, 4),
    };
    let [key_blocks, value_blocks] = format.features.map(|count| count.div_ceil(block_features));
    let (sequences, kv_heads) = (part.problem.sequences(), block.kv_heads());
    let tokens = block.batch.len() * kv_heads.len() * block.queries.len();
    let listed_pages = part.problem.keys / config.page_size;
    let mut end = 0;
    let [queries_end, tokens_end, tables_end, heavy_end, copies_end] = [
        rotated.map_or(0, |_| block.rows() * key_blocks),
        part.k.map_or(0, |_| tokens * (key_blocks + value_blocks).div_ceil(2)),
        sequences * listed_pages,
        sequences * kv_heads.len() * (slots.fixed - slots.kept),
        sequences * kv_heads.len() * COPY_LANES,
    ]
    .map(|threads| {
        end += threads;
        end
    });

    let new_rows = |tensor: Operand| {
        Input::of_rows(tensor.part(block.key_rows(block.queries.clone(), tensor.shape[3])))
    };
    let all_rows = |to: Operand| {
        to.part([block.batch.clone(), block.heads.clone(), 0..to.shape[2], 0..to.shape[3]])
    };
    let [key_pool, value_pool] = memory.pools_of(block);
    let mut sequence = Sequence::new(&part.pass(block, &part.problem.held_keys, 1));
    sequence.packed.packed_inputs = sequence.packed.packed_inputs.also_written();
    // It reads no key by a table, and has no use for either.
    (sequence.is_paged, sequence.has_heavy_keys) = (false, false);
    let kernel = Append {
        q: rotated.and(part.q).map(|q| Input::of_rows(block.rows_of(q))),
        k: part.k.map(new_rows),
        v: part.v.map(new_rows),
        rotated_queries: rotated.map(|to| Output::of_heads(all_rows(to)).in_quads()),
        key_pool,
        value_pool,
        state: Input::of_rows(memory.state),
        queries_end,
        tokens_end,
        tables_end,
        heavy_end,
        copies_end,
        head_dim: config.head_dim,
        value_dim: config.value_dim,
        key_words: format.number_words[0],
        value_words: format.number_words[1],
        history: format.history.map_or(u32::MAX, |at| at as u32),
        pairs: memory.layout.pairs,
        adjacent_pairs: config.rope.as_ref().is_some_and(|rope| rope.adjacent_pairs),
        query_shrinking: config.query_shrinking(part.problem.dtype),
        key_shrinking: config.key_shrinking(),
        query_copies: 1 + usize::from(config.rotates_queries_twice()),
        last_slot: slots.last,
        positions: block.packed_rows(part.packed.positions),
        cache_steps: PackedView(Some(slots.steps)),
        page_table: PackedView(part.pool.as_ref().and_then(|pool| pool.table)),
        heavy_keys: PackedView(slots.heavy_keys.map(|keys| keys.heads(kv_heads))),
        listed_pages,
        rotated_tensors: match (rotated, part.k) {
            (Some(_), Some(_)) => &["q", "k"],
            (Some(_), None) => &["q"],
            (None, Some(_)) => &["k"],
            (None, None) => &[],
        },
        block_quads: block_features / 4,
        block_words,
        is_quantised: config.cache_type.is_quantised(),
        has_nibbles: config.cache_type == CacheType::Q4,
        stores_f32: config.cache_type == CacheType::F32,
        stores_f16: config.cache_type == CacheType::F16,
        copy_lanes: COPY_LANES,
        sequence,
        books: CacheState::new(memory, false),
    };
    let grid = Grid { threads: THREADS, groups: copies_end.div_ceil(THREADS) as u64 };
    Dispatch::new(source!("cache/append"), grid, &kernel)
}
