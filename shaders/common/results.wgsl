// From a row's state to what is stored: its final results, or a record for `merge` to go on from.
// Both go through `stats`, which leaves a kernel with all options on within 8 storage buffers.

// m, l, t, argmax, the temperature, the count and prefix. The weighted values follow.
const RECORD_WORDS = 7u;

// A row once its sink has joined.
struct Ending {
    state: State,
    // Turns a weight relative to `m` into a share of the whole.
    factor: f32,
    entropy: f32,
    lse_bits: u32,
    max_logit_bits: u32,
    sink_mass: f32,
}

fn end_row(place: Place, keys_alone: State, temperature: f32) -> Ending {
    var state = keys_alone;
    let sink = sink_of(place);
    let has_sink = bitcast<u32>(sink) != MINUS_INFINITY_BITS;
    // The host cannot check a temperature or a sink that lives on the device.
    let temperature_is_valid = bitcast<u32>(temperature) - 0x00800000u < 0x7f000000u;
    if (has_sink && !is_finite(vec4f(sink))) || (!temperature_is_valid && state.m != EMPTY) {
        state.m = POISONED;
    }
    if state.m == EMPTY {
        state = empty_state();
        return Ending(state, 0.0, 0.0, bitcast<u32>(sink), MINUS_INFINITY_BITS, f32(has_sink));
    }

    let max_logit = state.m / temperature;
    var shift = max_logit;
    var d = vec2f(0.0);
    var weights = vec2f(1.0, 0.0);
    if has_sink {
        shift = max(max_logit, sink);
        let both = clamp(vec2f(max_logit, sink), vec2f(EMPTY), vec2f(POISONED));
        d = powers(both.xyxy, max(both.x, both.y), LOG2_E).xy;
        weights = exp2(d);
    }
    let l = weights.x * state.l + weights.y;
    let t = weights.x * (state.t + d.x * state.l) + weights.y * d.y;
    let entropy = max(log2(l) - t / l, 0.0) * LN_2;
    let lse = shift + log2(l) * LN_2;
    return Ending(state, weights.x / l, entropy, bitcast<u32>(lse), bitcast<u32>(max_logit), weights.y / l);
}

// Given weights are their own exp2(d), so `l` is their sum and `t` is minus their entropy.
fn end_given_weights(summed: State) -> Ending {
    var state = summed;
    let lacking = 1.0 - state.l;
    // Weights that end in 13 zero bits were widened from f16, and those with 16 perhaps from bf16.
    let of_f16 = select(0.0, 0x1p-10f + f32(seg.total_keys) * 0x1p-25f, state.argmax >= 13u);
    let of_bf16 = select(0x1p-23f, 0x1p-7f, state.argmax >= 16u);
    let slack = seg.slack + (max(of_f16, of_bf16) - 0x1p-23f);
    if lacking < -slack { state.m = POISONED; }
    if lacking > slack { state.t += lacking * log2(lacking); }
    return Ending(state, 1.0, max(-state.t, 0.0) * LN_2, 0u, 0u, 0.0);
}

// The bits of normalised weights or values.
fn normalise(ending: Ending, sums: vec4f) -> vec4u {
    let bits = select(bitcast<vec4u>(sums * ending.factor), vec4u(0u), ending.state.m == EMPTY);
    return select(bits, vec4u(NAN_BITS), ending.state.m == POISONED);
}

// Where a row's results go, and what finishes them.
struct Destination {
    ending: Ending,
    temperature: f32,
    stats: u32,
    out: u32,
}

fn destination_of(place: Place, split: u32, state: State, temperature: f32) -> Destination {
    let stats = start_of(seg.stats, place.batch, place.head, place.query);
    if seg.mode == MODE_PARTIAL {
        let record = stats + split * (RECORD_WORDS + VALUE_DIM);
        return Destination(Ending(state, 1.0, 0.0, 0u, 0u, 0.0), temperature, record, 0u);
    }
    let out = start_of(seg.out, place.batch, place.head, place.query);
    if GIVEN_WEIGHTS { return Destination(end_given_weights(state), temperature, stats, out); }
    return Destination(end_row(place, state, temperature), temperature, stats, out);
}

fn store_state(to: Destination) {
    let ending = to.ending;
    let state = ending.state;
    if seg.mode == MODE_PARTIAL {
        stats_data[to.stats] = bitcast<u32>(state.m);
        stats_data[to.stats + 1u] = bitcast<u32>(state.l);
        stats_data[to.stats + 2u] = bitcast<u32>(state.t);
        stats_data[to.stats + 3u] = state.argmax;
        stats_data[to.stats + 4u] = bitcast<u32>(to.temperature);
        stats_data[to.stats + 5u] = bitcast<u32>(state.count);
        stats_data[to.stats + 6u] = bitcast<u32>(state.prefix);
        return;
    }
    if seg.mode == MODE_TOTALS {
        stats_data[to.stats] = bitcast<u32>(state.m);
        stats_data[to.stats + 1u] = select(bitcast<u32>(ending.factor), 0u, state.m == POISONED);
        return;
    }
    // In the order of the bits of `Stats`.
    let values = array(
        bitcast<u32>(ending.entropy),
        ending.lse_bits,
        bitcast<u32>(ending.factor),
        ending.max_logit_bits,
        state.argmax,
        bitcast<u32>(ending.sink_mass),
        bitcast<u32>(state.prefix * ending.factor),
        bitcast<u32>(state.count),
    );
#unroll stat 8
    if (seg.stat_bits & (1u << stat)) != 0u {
        let column = countOneBits(seg.stat_bits & ((1u << stat) - 1u));
        let undefined = select(NAN_BITS, NONE, stat == 4u);
        stats_data[to.stats + column * seg.stats.strides.w] = select(values[stat], undefined, state.m == POISONED);
    }
#end
}

#if VALUE_DIM
// `sums` are relative to the state's `m`.
fn store_values(to: Destination, quad: u32, sums: vec4f) {
    if seg.mode == MODE_FINAL {
        out_write_quad(to.out, quad, normalise(to.ending, sums));
        return;
    }
    let bits = normalise(to.ending, sums);
#unroll i 4
    if 4u * quad + i < VALUE_DIM { stats_data[to.stats + RECORD_WORDS + 4u * quad + i] = bits[i]; }
#end
}
#end
