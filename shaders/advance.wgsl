// Makes room in a cache for up to `queries` new tokens. A thread per sequence.
//
// Eviction only moves the start of the ring. `stats` holds each sequence's counters from step to
// step, and `out` is the buffer of small inputs, where the kernels that follow find them.

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    open_segment(group);
    let batch = (group - seg.first_group) * THREADS + thread;
    if batch >= seg.batch { return; }

    var arriving = seg.queries;
    if seg.arrivals != NONE {
        let in_chunk = u32(max(bitcast<i32>(out_bits(seg.arrivals + batch)), 0));
        arriving = min(in_chunk - min(in_chunk, seg.first_query), seg.queries);
    }

    // The ring's start, the tokens evicted so far in two words, and the tokens held.
    let at = start_of(seg.stats, batch, 0u, 0u);
    let held = min(stats_data[at + 3u], seg.last_slot);
    let evicted = stats_data[at + 3u] - held;
    let low = stats_data[at + 1u] + evicted;
    let ring = array((stats_data[at] + evicted) % seg.ring_slots, low, stats_data[at + 2u] + u32(low < evicted));
#unroll i 3
    stats_data[at + i] = ring[i];
    out_write(seg.rings + 3u * batch + i, ring[i]);
#end
    let length = min(held + arriving, seg.total_keys);
    stats_data[at + 3u] = length;
    out_write(seg.key_lengths + batch, length);
    out_write(seg.query_lengths + batch, length - held);
}
