// From a row's state to what is stored: its final results, or a record for `merge` to go on from.
// Both go to `row_results`, which leaves a kernel with all options on within 8 storage buffers.

#use statistics

// Given weights are their own exp2(d), so `l` is their sum and `t` is minus their entropy.
fn finish_given_weights(summed: RowState) -> FinishedRow {
    var state = summed;
    let lacking = 1.0 - state.l;
    // Weights that end in 13 zero bits were widened from f16, and those with 16 perhaps from bf16.
    let of_f16 = select(0.0, 0x1p-10f + f32(params.row_length) * 0x1p-25f, state.argmax >= 13u);
    let of_bf16 = select(0x1p-23f, 0x1p-7f, state.argmax >= 16u);
    let slack = params.weight_sum_slack + (max(of_f16, of_bf16) - 0x1p-23f);
    if lacking < -slack { state.m = POISONED; }
    if lacking > slack { state.t += lacking * log2(lacking); }
    return FinishedRow(state, 1.0, max(-state.t, 0.0) * LN_2, 0u, 0u, 0.0);
}

// The bits of normalised weights or values.
fn normalise(finished: FinishedRow, sums: vec4f) -> vec4u {
    let bits = select(bitcast<vec4u>(sums * finished.factor), vec4u(0u), finished.state.m == EMPTY);
    return select(bits, vec4u(NAN_BITS), finished.state.m == POISONED);
}

// Where a row's results go, and what finishes them.
struct Destination {
    finished: FinishedRow,
    temperature: f32,
    results: u32,
    out: u32,
}

fn record_start(place: Place, split: u32) -> u32 {
    return row_start(params.row_results, place) + split * (RECORD_WORDS + VALUE_DIM + 2u * TOP);
}

fn destination_of(place: Place, split: u32, state: RowState, temperature: f32) -> Destination {
    let results = row_start(params.row_results, place);
    if params.mode == MODE_RECORD {
        return Destination(FinishedRow(state, 1.0, 0.0, 0u, 0u, 0.0), temperature, record_start(place, split), 0u);
    }
    let out = row_start(params.out, place);
    if GIVEN_WEIGHTS { return Destination(finish_given_weights(state), temperature, results, out); }
    return Destination(finish_row(place, state, temperature), temperature, results, out);
}

fn store_record(to: Destination) {
    let state = to.finished.state;
    row_results_write(to.results + RECORD_M, bitcast<u32>(state.m));
    row_results_write(to.results + RECORD_L, bitcast<u32>(state.l));
    row_results_write(to.results + RECORD_T, bitcast<u32>(state.t));
    row_results_write(to.results + RECORD_ARGMAX, state.argmax);
    row_results_write(to.results + RECORD_TEMPERATURE, bitcast<u32>(to.temperature));
    row_results_write(to.results + RECORD_COUNT, bitcast<u32>(state.count));
#each WEIGHTED_SUMS
    row_results_write(to.results + $_WORD, bitcast<u32>(state.$));
#end
}

#if TOP
// Only records have top keys.
fn store_top_key(place: Place, split: u32, rank: u32, key: TopKey) {
    let to = record_start(place, split) + RECORD_WORDS + VALUE_DIM + rank;
    row_results_write(to, bitcast<u32>(key.logit));
    row_results_write(to + TOP, key.token);
}
#end

fn store_statistic(to: Destination, bit: u32, value: u32) {
    if (params.wanted & bit) != 0u {
        let undefined = select(NAN_BITS, NONE, (bit & INTEGER_STATISTICS) != 0u);
        let at = to.results + column_of(params.wanted, bit) * params.row_results.strides.w;
        row_results_write(at, select(value, undefined, to.finished.state.m == POISONED));
    }
}

fn store_state(to: Destination) {
    let finished = to.finished;
    if params.mode == MODE_RECORD || params.mode == MODE_FINISHED {
        store_record(to);
    } else if params.mode == MODE_NORMALISER {
        row_results_write(to.results, bitcast<u32>(finished.state.m));
        row_results_write(to.results + 1u, select(bitcast<u32>(finished.factor), 0u, finished.state.m == POISONED));
    } else {
#each OTHER_STATISTICS
        store_statistic(to, $_BIT, $_of(finished));
#end
#each WEIGHTED_SUMS
        store_statistic(to, $_BIT, bitcast<u32>(finished.state.$ * finished.factor));
#end
    }
}

#if VALUE_DIM
// `sums` are relative to the state's `m`.
fn store_values(to: Destination, quad: u32, sums: vec4f) {
    if params.mode != MODE_RECORD {
        out_write_quad(to.out, quad, normalise(to.finished, sums));
        return;
    }
    let bits = normalise(to.finished, sums);
#unroll i 4
    if 4u * quad + i < VALUE_DIM { row_results_write(to.results + RECORD_WORDS + 4u * quad + i, bits[i]); }
#end
}
#end
