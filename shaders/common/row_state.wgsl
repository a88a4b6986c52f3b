// The row state of the online softmax: what is known of a row after some of its keys. Tiles, key
// splits and `merge` all join these. `powers.wgsl` defines d.

#use powers
#use top_keys

struct RowState {
    // The largest logit.
    m: f32,
    // The sum of exp2(d).
    l: f32,
    // The sum of exp2(d) * d.
    t: f32,
    // Of visible keys.
    count: f32,
    argmax: u32,
    // For each weighted sum that was asked for, the sum of exp2(d) times its term.
#each WEIGHTED_SUMS
    $: f32,
#end
}

fn empty_state() -> RowState {
    var state = RowState();
    state.m = EMPTY;
    state.argmax = NONE;
    return state;
}

// Makes the state relative to `m`, which is at least its own. Returns the factor that sums of
// weighted values need.
fn raise_state(state: ptr<function, RowState>, m: f32, sharpness: f32) -> f32 {
    let d = power((*state).m, m, sharpness);
    let factor = exp2(d);
    if TRACKS_ENTROPY { (*state).t = factor * ((*state).t + d * (*state).l); }
#each WEIGHTED_SUMS
    (*state).$ *= factor;
#end
    if TRACKS_ARGMAX { (*state).argmax = select((*state).argmax, NONE, m > (*state).m); }
    (*state).l *= factor;
    (*state).m = m;
    return factor;
}

// Of two states that are relative to the same `m`.
fn sum_states(a: RowState, b: RowState) -> RowState {
    return RowState(
        a.m,
        a.l + b.l,
        a.t + b.t,
        a.count + b.count,
        min(a.argmax, b.argmax),
#each WEIGHTED_SUMS
        a.$ + b.$,
#end
    );
}

fn merge_states(first: RowState, second: RowState, sharpness: f32) -> RowState {
    var a = first;
    var b = second;
    let m = max(a.m, b.m);
    raise_state(&a, m, sharpness);
    raise_state(&b, m, sharpness);
    return sum_states(a, b);
}
