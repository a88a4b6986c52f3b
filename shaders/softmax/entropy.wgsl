// The entropy of each row of given weights.
//
// `lanes` neighbouring threads share a row, and each sums up to HELD_QUADS * 4 of its weights. A
// longer row is split, and `merge` adds up the records.

#use merge_lanes
#use results

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
#if SUBGROUPS
    // Not in a struct, for which naga writes HLSL that DXC rejects.
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_invocation_id) in_subgroup: u32,
    @builtin(subgroup_size) subgroup_size: u32,
#end
    @builtin(local_invocation_index) local_index: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
#if SUBGROUPS
    let thread = open_subgroups(local_index, subgroup, subgroups, in_subgroup, subgroup_size);
#else
    let thread = local_index;
#end
    let lanes = open_segment(group).lanes;
    let index = group - params.first_group;
    let split = index % params.splits;
    let place = place_of(index / params.splits * (THREADS / lanes) + thread / lanes);
    let lane = thread % lanes;

    let start = row_start(params.weights, place);
    let share = lanes * HELD_QUADS * 4u;
    let end = min(params.keys, (split + 1u) * share);
    var own = RowState();
    var used_bits = 0u;
    for (var first = split * share + lane; first < end; first += 4u * PASSES * lanes) {
        // With no branch between the passes, a thread waits for memory once for them all.
#unroll i PASSES
        let keys = first + lanes * (4u * i + vec4u(0u, 1u, 2u, 3u));
        let read = weights_gather(start + min(keys, vec4u(end - 1u)) * params.weights.strides.w);
        let bits = select(vec4u(0u), read, (keys < vec4u(end)) & (read != vec4u(0x80000000u)));
        // As bits, negative weights and NaN lie above 2 too.
        own.m = select(own.m, POISONED, any(bits > vec4u(0x40000000u)));
        let p = bitcast<vec4f>(min(bits, vec4u(0x40000000u)));
        used_bits |= bits.x | bits.y | bits.z | bits.w;
        own.l += total(p);
        own.t += total(p * log2(max(p, vec4f(1e-37))));
#end
    }
    // States merge to their lowest `argmax`, so it carries how many zeros every f32 weight ends in.
    own.argmax = select(0u, countTrailingZeros(used_bits), weights_WORD);

    let state = merge_lanes(own, 1.0, thread, lanes);
    if lane == 0u && place.present { store_state(destination_of(place, split, state, 1.0)); }
}
