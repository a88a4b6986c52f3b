// What the backward pass needs of a row as a whole, from the record that the forward pass saved. The
// row's contributions to the gradients of the sink and the temperature go to `contributions`.

#use statistics

fn saved_row(place: Place) -> FinishedRow {
    let words = bitcast<vec4f>(saved_gather(row_start(params.saved, place) + vec4u(RECORD_M, RECORD_L, RECORD_T, RECORD_T)));
    var state = empty_state();
    state.m = words.x;
    state.l = words.y;
    state.t = words.z;
    return finish_row(place, state, temperature_of(place));
}

fn incoming(view: View, place: Place) -> f32 {
    if view.offset == NONE { return 0.0; }
    return bitcast<f32>(packed_of_row(view, place));
}

// The logarithm of a weight that is only ever multiplied by it, so 0 may give anything finite.
fn ln_of_weight(p: f32) -> f32 {
    return log2(max(p, 1e-37)) * LN_2;
}

struct WholeRow {
    // The bits of what `pairs_of` takes.
    row_gradient: vec4u,
    // The bits of what the row gives the sink's gradient, and what its largest logit gives the
    // temperature's.
    contributions: vec2u,
}

// `mean` is the sum of each weight times its gradient.
fn whole_row_of(place: Place, finished: FinishedRow, mean: f32) -> WholeRow {
    let m = finished.state.m;
    let of_entropy = incoming(params.d_entropy, place);
    let of_lse = incoming(params.d_lse, place);
    if m == EMPTY {
        let of_sink = select(0.0, finished.sink_mass * of_lse, is_finite(vec4f(of_lse)));
        return WholeRow(vec4u(0u), vec2u(bitcast<u32>(of_sink), 0u));
    }
    if m == POISONED || !is_finite(vec4f(mean, of_entropy, of_lse, 0.0)) {
        return WholeRow(vec4u(0u, NAN_BITS, 0u, 0u), vec2u(NAN_BITS));
    }
    let shared_part = of_lse - mean;
    let level = shared_part - of_entropy * (ln_of_weight(finished.factor) + finished.entropy);
    let of_sink = finished.sink_mass * (shared_part - of_entropy * (ln_of_weight(finished.sink_mass) + finished.entropy));
    // The logits' gradients sum to `of_lse` with the sink's, so `m` needs no sum that would cancel.
    let temperature = temperature_of(place);
    let of_temperature = (of_sink - of_lse) * (m / temperature) / temperature;
    return WholeRow(bitcast<vec4u>(vec4f(m, finished.factor, level, -of_entropy * LN_2)), bitcast<vec2u>(vec2f(of_sink, of_temperature)));
}

// Returns where the rest of the temperature's gradient goes.
fn store_contributions(place: Place, row: WholeRow) -> u32 {
    let start = row_start(params.contributions, place);
    contributions_data[start] = row.contributions.x;
    contributions_data[start + 1u] = row.contributions.y;
    return start + 2u;
}
