//! Launches `shaders/cache/advance.wgsl`.

use crate::gpu::dispatch::{Call, Dispatch, Grid, Operand, Output, PackedList, interface};
use crate::gpu::kernels::common::PackedInputs;
use crate::gpu::shader::source;

interface! {
    struct Advance {
        bindings {
            counters: Output,
            packed_inputs: Output,
        }
        params {
            batch: usize,
            /// The tokens of the chunk that this step takes.
            first_token: usize,
            most_arrivals: usize,
            /// How many of the chunk's tokens are real, in each sequence.
            arrivals: PackedList,
            /// The cache's size, as `dispatch::Ring` has it.
            slots: usize,
            ring_slots: usize,
            last_slot: usize,
            /// What it writes for the kernels that follow.
            rings: PackedList,
            key_lengths: PackedList,
            query_lengths: PackedList,
        }
    }
}

/// `call` is the part of a chunk that starts at `first_token`.
pub fn dispatch(
    call: &Call<'_>,
    counters: Operand,
    arrivals: Option<Operand>,
    first_token: usize,
) -> Dispatch {
    let ring = call.ring.expect("a call on a cache");
    let kernel = Advance {
        counters: Output::of_rows(counters),
        packed_inputs: Output::of_rows(PackedInputs::buffer(call)),
        batch: call.block.batch.len(),
        first_token,
        most_arrivals: call.block.queries.len(),
        arrivals: PackedList(arrivals),
        slots: ring.kept_slots + ring.slots,
        ring_slots: ring.slots,
        last_slot: ring.last_slot,
        rings: PackedList(Some(ring.states)),
        key_lengths: PackedList(call.packed.key_lengths),
        query_lengths: PackedList(call.packed.query_lengths),
    };
    Dispatch::new(source!("cache/advance"), Grid::of_items(kernel.batch), &kernel)
}
