// Finishes a row from its state, and gives each per-row statistic that is not a weighted sum. For
// each one that `src/spec/stats.rs` declares, `NAME_of` gives its bits.

#use row_state
#use softmax_options

// A row once its sink has joined.
struct FinishedRow {
    state: RowState,
    // Turns a weight relative to `m` into a share of the whole.
    factor: f32,
    entropy: f32,
    lse_bits: u32,
    max_logit_bits: u32,
    sink_mass: f32,
}

fn finish_row(place: Place, keys_alone: RowState, temperature: f32) -> FinishedRow {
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
        return FinishedRow(state, 0.0, 0.0, bitcast<u32>(sink), MINUS_INFINITY_BITS, f32(has_sink));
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
    return FinishedRow(state, weights.x / l, entropy, bitcast<u32>(lse), bitcast<u32>(max_logit), weights.y / l);
}

fn entropy_of(row: FinishedRow) -> u32 { return bitcast<u32>(row.entropy); }
fn lse_of(row: FinishedRow) -> u32 { return row.lse_bits; }
fn max_weight_of(row: FinishedRow) -> u32 { return bitcast<u32>(row.factor); }
fn max_logit_of(row: FinishedRow) -> u32 { return row.max_logit_bits; }
fn argmax_of(row: FinishedRow) -> u32 { return row.state.argmax; }
fn sink_mass_of(row: FinishedRow) -> u32 { return bitcast<u32>(row.sink_mass); }
fn visible_keys_of(row: FinishedRow) -> u32 { return bitcast<u32>(row.state.count); }
