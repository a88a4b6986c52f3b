//! Launches `shaders/cache/advance.wgsl`.

use crate::gpu::dispatch::{
    Call, Dispatch, Grid, Input, Operand, Output, PackedList, PackedView, interface,
};
use crate::gpu::kernels::common::{CacheMemory, CacheState, PackedInputs};
use crate::gpu::shader::source;
use crate::spec::Chunk;

interface! {
    struct Advance {
        bindings {
            arrivals: Option<Input>,
            state: Output,
            packed_inputs: Output,
        }
        params {
            sequences: usize,
            is_packed: bool,
            has_tokens: bool,
            appends: bool,
            /// The rows of the chunk, and those of this part.
            chunk_rows: usize,
            first_row: usize,
            rows: usize,
            /// The slots that a sequence holds between steps, and the pages that it may have in one.
            most_held: usize,
            most_pages: usize,
            /// What it writes for the kernels that follow.
            cache_steps: PackedView,
            faults: PackedView,
            key_lengths: PackedList,
            query_lengths: PackedList,
            query_starts: PackedList,
        }
        shared {
            books: CacheState,
        }
    }
}

/// `part` starts at the chunk's `first_row`. `arrivals` has each sequence's number of real rows, or
/// for packed sequences their starts and then their numbers in the cache.
pub fn dispatch(
    memory: &CacheMemory<'_>,
    chunk: &Chunk,
    part: &Call<'_>,
    first_row: usize,
    arrivals: Option<Operand>,
) -> Dispatch {
    let config = memory.config;
    let kernel = Advance {
        arrivals: arrivals.map(Input::of_rows),
        state: Output::of_rows(memory.state).atomic(),
        packed_inputs: Output::of_rows(PackedInputs::buffer(part)),
        sequences: part.problem.sequences(),
        is_packed: part.starts.is_some(),
        has_tokens: chunk.has_tokens,
        appends: chunk.appends,
        chunk_rows: chunk.problem.queries,
        first_row,
        rows: part.problem.queries,
        most_held: config.most_seen(config.margin).unwrap_or(u32::MAX as usize),
        most_pages: memory.layout.table_width.min(part.problem.keys / config.page_size),
        cache_steps: PackedView(part.cache.map(|slots| slots.steps)),
        faults: PackedView(part.pool.as_ref().and_then(|pool| pool.faults())),
        key_lengths: PackedList(part.packed.key_lengths),
        query_lengths: PackedList(part.packed.query_lengths),
        query_starts: PackedList(part.starts.map(|starts| starts.queries)),
        books: CacheState::new(memory, true),
    };
    Dispatch::new(source!("cache/advance"), Grid::ONE_WORKGROUP, &kernel)
}
