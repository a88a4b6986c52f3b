// Copies the rows that a sequence holds, of keys or of values: out of the pool, into it, or from
// another sequence's pages. A thread per word.

#use cache_state

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    open_segment(group);
    let item = (group - params.first_group) * THREADS + thread;
    let word = item % params.row_words;
    let row = item / params.row_words % params.rows;
    let head = item / params.row_words / params.rows;
    let held = held_by(params.sequence);
    let slot = select(row + held.evicted_slots, row, row < params.fixed_slots);
    if head >= params.kv_heads || slot >= held.slots { return; }

    let in_pool = start_of(params.pool, 0u, head, pool_row(params.sequence, held.ring_start, slot)) + word;
    let in_saved = start_of(params.saved, 0u, head, row) + word;
    if params.direction == DIRECTION_SAVE {
        saved_write(in_saved, pool_bits(in_pool));
    } else if params.direction == DIRECTION_RESUME {
        pool_write(in_pool, saved_bits(in_saved));
    } else {
        pool_write(in_pool, pool_bits(start_of(params.pool, 0u, head, pool_row(params.source, held.ring_start, slot)) + word));
    }
}
