// Makes room in a cache for up to `most_arrivals` new tokens. A thread per sequence.
//
// Eviction only moves the start of the ring. `counters` holds each sequence's ring and length from
// step to step. They are copied to the packed inputs, where the kernels that follow find them.

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    open_segment(group);
    let batch = (group - params.first_group) * THREADS + thread;
    if batch >= params.batch { return; }

    var arriving = params.most_arrivals;
    if params.arrivals != NONE {
        let in_chunk = u32(max(bitcast<i32>(packed_inputs_bits(params.arrivals + batch)), 0));
        arriving = min(in_chunk - min(in_chunk, params.first_token), params.most_arrivals);
    }

    // The ring's start, the tokens evicted so far in two words, and the tokens held.
    let at = start_of(params.counters, batch, 0u, 0u);
    let held = min(counters_data[at + 3u], params.last_slot);
    let evicted = counters_data[at + 3u] - held;
    let low = counters_data[at + 1u] + evicted;
    let ring = array((counters_data[at] + evicted) % params.ring_slots, low, counters_data[at + 2u] + u32(low < evicted));
#unroll i 3
    counters_data[at + i] = ring[i];
    packed_inputs_write(params.rings + 3u * batch + i, ring[i]);
#end
    let length = min(held + arriving, params.slots);
    counters_data[at + 3u] = length;
    packed_inputs_write(params.key_lengths + batch, length);
    packed_inputs_write(params.query_lengths + batch, length - held);
}
