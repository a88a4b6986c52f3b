// Sums over the `lanes` neighbouring threads that share a row. `lanes` is a power of two, and the
// order of the sums is fixed, so results are the same on every run.

struct Thread {
#if SUBGROUPS
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) subgroup_size: u32,
    @builtin(subgroup_invocation_id) in_subgroup: u32,
#else
    @builtin(local_invocation_index) index: u32,
#end
}

#if SUBGROUPS
// No subgroup is narrower than 4.
var<workgroup> lane_states: array<State, THREADS / 4u>;

// Numbered by subgroup, so that neighbours share one.
fn index_of(me: Thread) -> u32 {
    return me.subgroup * me.subgroup_size + me.in_subgroup;
}

fn merge_in_subgroup(own: State, sharpness: f32, lanes: u32) -> State {
    var state = own;
    var m = own.m;
    for (var bit = 1u; bit < lanes; bit *= 2u) { m = max(m, subgroupShuffleXor(m, bit)); }
    raise_state(&state, m, sharpness);
    for (var bit = 1u; bit < lanes; bit *= 2u) {
        state.l += subgroupShuffleXor(state.l, bit);
        if ENTROPY { state.t += subgroupShuffleXor(state.t, bit); }
        if PREFIX_MASS { state.prefix += subgroupShuffleXor(state.prefix, bit); }
        if VISIBLE_KEYS { state.count += subgroupShuffleXor(state.count, bit); }
        if ARGMAX { state.argmax = min(state.argmax, subgroupShuffleXor(state.argmax, bit)); }
    }
    return state;
}

// Every lane gets the state of the whole row.
fn merge_lanes(own: State, sharpness: f32, me: Thread, lanes: u32) -> State {
    let width = me.subgroup_size;
    var state = merge_in_subgroup(own, sharpness, min(lanes, width));
    if lanes <= width { return state; }

    if me.in_subgroup == 0u { lane_states[me.subgroup] = state; }
    workgroupBarrier();
    let count = lanes / width;
    let first = (me.subgroup & ~(count - 1u)) + (me.in_subgroup & (count - 1u));
    state = lane_states[first];
    for (var i = width; i < count; i += width) { state = merge_states(state, lane_states[first + i], sharpness); }
    return merge_in_subgroup(state, sharpness, min(count, width));
}
#else
var<workgroup> lane_states: array<State, THREADS>;

fn index_of(me: Thread) -> u32 {
    return me.index;
}

fn merge_lanes(own: State, sharpness: f32, me: Thread, lanes: u32) -> State {
    let lane = me.index & (lanes - 1u);
    var state = own;
    lane_states[me.index] = state;
    for (var half = lanes / 2u; half > 0u; half /= 2u) {
        workgroupBarrier();
        if lane < half {
            state = merge_states(state, lane_states[me.index + half], sharpness);
            lane_states[me.index] = state;
        }
    }
    workgroupBarrier();
    return lane_states[me.index - lane];
}
#end
