// Sums over the `lanes` neighbouring threads that share a row. `lanes` is a power of two, and the
// order of the sums is fixed, so results are the same on every run.

var<workgroup> lane_states: array<State, THREADS>;

// Every lane gets the state of the whole row.
fn merge_lanes(own: State, sharpness: f32, thread: u32, lanes: u32) -> State {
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
