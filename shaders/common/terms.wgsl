// What the backward pass needs of a row as a whole. The record that the forward pass saved is bound
// as `k`. The row's shares of the sink's and the temperature's gradients go to `stats`.

fn saved_word(place: Place, word: u32) -> f32 {
    return bitcast<f32>(k_bits(start_of(seg.k, place.batch, place.head, place.query) + word));
}

fn saved_ending(place: Place) -> Ending {
    let state = State(saved_word(place, 0u), saved_word(place, 1u), saved_word(place, 2u), 0.0, NONE, 0.0);
    return end_row(place, state, temperature_of(place));
}

fn incoming(view: View, place: Place) -> f32 {
    if view.offset == NONE { return 0.0; }
    return bitcast<f32>(small_data[start_of(view, place.batch, place.head, place.query)]);
}

// The logarithm of a weight that is only ever multiplied by it, so 0 may give anything finite.
fn ln_of_weight(p: f32) -> f32 {
    return log2(max(p, 1e-37)) * LN_2;
}

struct RowTerms {
    // The bits of what `pairs_of` takes.
    terms: vec4u,
    // The bits of the row's share of the sink's gradient, and of what its largest logit gives the
    // temperature's.
    shares: vec2u,
}

// `mean` is the sum of each weight times its gradient.
fn terms_of(place: Place, ending: Ending, mean: f32) -> RowTerms {
    let m = ending.state.m;
    let of_entropy = incoming(seg.d_entropy, place);
    let of_lse = incoming(seg.d_lse, place);
    if m == EMPTY {
        let of_sink = select(0.0, ending.sink_mass * of_lse, is_finite(vec4f(of_lse)));
        return RowTerms(vec4u(0u), vec2u(bitcast<u32>(of_sink), 0u));
    }
    if m == POISONED || !is_finite(vec4f(mean, of_entropy, of_lse, 0.0)) {
        return RowTerms(vec4u(0u, NAN_BITS, 0u, 0u), vec2u(NAN_BITS));
    }
    let shared_part = of_lse - mean;
    let level = shared_part - of_entropy * (ln_of_weight(ending.factor) + ending.entropy);
    let of_sink = ending.sink_mass * (shared_part - of_entropy * (ln_of_weight(ending.sink_mass) + ending.entropy));
    // The logits' gradients sum to `of_lse` with the sink's, so `m` needs no sum that would cancel.
    let temperature = temperature_of(place);
    let of_temperature = (of_sink - of_lse) * (m / temperature) / temperature;
    return RowTerms(bitcast<vec4u>(vec4f(m, ending.factor, level, -of_entropy * LN_2)), bitcast<vec2u>(vec2f(of_sink, of_temperature)));
}

// Returns where the rest of the temperature's gradient goes.
fn store_shares(place: Place, row: RowTerms) -> u32 {
    let start = start_of(seg.stats, place.batch, place.head, place.query);
    stats_data[start] = row.shares.x;
    stats_data[start + 1u] = row.shares.y;
    return start + 2u;
}
