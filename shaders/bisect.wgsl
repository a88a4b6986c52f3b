// One step of the search for each row's temperature. A thread per row.
//
// Entropy rises with the temperature, so the row's record, bound as `q`, says which way to go, and
// each step is half the one before. `out` holds the temperatures for the next pass, and `stats`
// gets the one that was tried, with its entropy.

#use state
#use row

const HOTTEST = f32(HIGHEST_TEMPERATURE);

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    open_segment(group);
    let place = place_of((group - seg.first_group) * THREADS + thread);
    if !place.present { return; }
    let next = start_of(seg.out, place.batch, place.head, place.query);
    if seg.accumulates == 0u {
        out_write(next, bitcast<u32>(1.0));
        return;
    }

    let words = bitcast<vec4f>(q_gather(start_of(seg.q, place.batch, place.head, place.query) + vec4u(0u, 1u, 2u, 5u)));
    let entropy = select(max(log2(words.y) - words.z / words.y, 0.0) * LN_2, 0.0, abs(words.x) == POISONED);
    let tried = start_of(seg.stats, place.batch, place.head, place.query);
    stats_data[tried] = bitcast<u32>(words.w);
    stats_data[tried + 1u] = select(bitcast<u32>(entropy), NAN_BITS, words.x == POISONED);

    let temperature = words.w * exp2(select(seg.log_step, -seg.log_step, entropy > seg.target_entropy));
    // Halving only ever comes close to an end of the range.
    let snapped = select(select(temperature, HOTTEST, temperature > HOTTEST * 0.99999), 1.0 / HOTTEST, temperature * HOTTEST < 1.00001);
    out_write(next, bitcast<u32>(snapped));
}
