// Merges the states of the `lanes` neighbouring threads that share a row. `lanes` is a power of two,
// and the order of the sums is fixed, so results are the same on every run.

#use row_state

var<workgroup> lane_states: array<RowState, THREADS>;

#if TOP
fn share_top_key(thread: u32, key: TopKey) {
    lane_states[thread].m = key.logit;
    lane_states[thread].argmax = key.token;
}

fn shared_top_key(thread: u32) -> TopKey {
    return TopKey(lane_states[thread].m, lane_states[thread].argmax);
}
#end

#if SUBGROUPS
// How many neighbouring threads can reach each other by shuffles. Nothing promises that subgroups are
// full. Unless all of them are, each thread counts as a subgroup of its own.
var<private> shuffle_width: u32;

#if NUMBERED_SUBGROUPS
// Returns this thread's number, which its neighbours in the subgroup are next to.
fn open_subgroups(index: u32, subgroup: u32, count: u32, in_subgroup: u32, size: u32) -> u32 {
    let are_full = count * size == THREADS;
    shuffle_width = select(1u, size, are_full);
    return select(index, subgroup * size + in_subgroup, are_full);
}
#else
var<workgroup> is_irregular: atomic<u32>;

// The driver does not number or count its subgroups, so each looks at which threads it holds.
fn open_subgroups(index: u32, subgroup: u32, count: u32, in_subgroup: u32, size: u32) -> u32 {
    if index == 0u { atomicStore(&is_irregular, 0u); }
    workgroupBarrier();
    let present = subgroupAdd(1u);
    let first = subgroupBroadcastFirst(index);
    if present != size || (first ^ index) != in_subgroup { atomicStore(&is_irregular, 1u); }
    workgroupBarrier();
    shuffle_width = select(size, 1u, atomicLoad(&is_irregular) != 0u);
    return index;
}
#end

fn merge_in_subgroup(own: RowState, sharpness: f32, lanes: u32) -> RowState {
    var state = own;
    var m = own.m;
    for (var bit = 1u; bit < lanes; bit *= 2u) { m = max(m, subgroupShuffleXor(m, bit)); }
    raise_state(&state, m, sharpness);
    for (var bit = 1u; bit < lanes; bit *= 2u) {
        state.l += subgroupShuffleXor(state.l, bit);
        if TRACKS_ENTROPY { state.t += subgroupShuffleXor(state.t, bit); }
#each WEIGHTED_SUMS
        state.$ += subgroupShuffleXor(state.$, bit);
#end
        if TRACKS_COUNT { state.count += subgroupShuffleXor(state.count, bit); }
        if TRACKS_ARGMAX { state.argmax = min(state.argmax, subgroupShuffleXor(state.argmax, bit)); }
    }
    return state;
}

// Every lane gets the state of the whole row.
fn merge_lanes(own: RowState, sharpness: f32, thread: u32, lanes: u32) -> RowState {
    let width = shuffle_width;
    var state = merge_in_subgroup(own, sharpness, min(lanes, width));
    if lanes <= width { return state; }

    let subgroup = thread >> countTrailingZeros(width);
    let in_subgroup = thread & (width - 1u);
    if in_subgroup == 0u { lane_states[subgroup] = state; }
    workgroupBarrier();
    let count = lanes >> countTrailingZeros(width);
    let first = (subgroup & ~(count - 1u)) + (in_subgroup & (count - 1u));
    state = lane_states[first];
    for (var i = width; i < count; i += width) { state = merge_states(state, lane_states[first + i], sharpness); }
    return merge_in_subgroup(state, sharpness, min(count, width));
}
#else
fn merge_lanes(own: RowState, sharpness: f32, thread: u32, lanes: u32) -> RowState {
    let lane = thread & (lanes - 1u);
    var state = own;
    lane_states[thread] = state;
    for (var half = lanes / 2u; half > 0u; half /= 2u) {
        workgroupBarrier();
        if lane < half {
            state = merge_states(state, lane_states[thread + half], sharpness);
            lane_states[thread] = state;
        }
    }
    workgroupBarrier();
    return lane_states[thread - lane];
}
#end
