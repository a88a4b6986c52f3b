// Fused attention on cooperative matrices, with the output kept in them and rescaled lazily.
//
// A workgroup takes TILE_ROWS rows and loops over their keys, as `common/matrices.wgsl` describes. A row's
// weights are relative to a base, which is its largest logit when it was last raised. An interior
// tile whose logits stay near the bases needs no masks and no rescaling. Any other raises an alarm,
// and is weighed again. The idea is FlashAttention-4's.

#use tiles
#use online_softmax
#use results
#use store_top_keys
#use matrix_sums

const LANES = PAIR_LANES;

// A weight of 1 is stored as 2^11, so f16 holds those down to 2^-25 in full, and up to 2^4.9. A
// head whose sink has no value gets its output from the smallest.
const WEIGHT_SCALE = select(1.0, 2048.0, HALVES);
const HEADROOM = 4.9;
// A hidden or dropped key weighs -0, which tells it from a visible one whose weight rounded to 0.
const HIDDEN_WEIGHT = 0x80000000u;

// Of several alarms the highest counts, and its remedy finds or cures the others.
const OUTGROWN = 1u;
const NON_FINITE_VALUES = 2u;
const ON_EDGE = 3u;

struct Signals {
    last_visible_turn: atomic<u32>,
    // Four times the round in which an alarm was last raised, plus that alarm. It needs no clearing.
    last_alarm: atomic<u32>,
    row_argmax: array<atomic<u32>, TILE_ROWS>,
}

var<private> alarm_round: u32 = 4u;

var<private> own_row: Row;
// This thread's share of its row. Its `m` is the base.
var<private> own_state: RowState;
// The sum of its weights as they were stored. `out` is divided by that and not by `l`, so that the
// weights add up to 1 even after rounding.
var<private> own_stored: f32 = 0.0;
var<private> own_largest: f32 = EMPTY;
var<private> own_argmax: u32 = NONE;
var<private> logits: array<vec4f, LANE_QUADS>;

#if TOP
var<private> own_top: TopKeys;

// In halves, since the memory holds floats, and not every token's bits are a number.
fn share_top_key(thread: u32, key: TopKey) {
    set_product(thread, vec4f(key.logit, f32(key.token >> 16u), f32(key.token & 0xffffu), 0.0));
}

fn shared_top_key(thread: u32) -> TopKey {
    let words = product_at(thread);
    return TopKey(words.x, (u32(words.y) << 16u) | u32(words.z));
}
#end

fn raise_alarm(alarm: u32) {
    atomicMax(&memory.signals.last_alarm, alarm_round + alarm);
}

fn take_alarm() -> u32 {
    let alarm = max(workgroupUniformLoad(&memory.signals.last_alarm), alarm_round) - alarm_round;
    alarm_round += 4u;
    return alarm;
}

fn largest_logit() -> f32 {
    var m = own_largest;
#unroll i LANE_QUADS
    m = max(m, largest(logits[i]));
#end
    return m;
}

fn has_outgrown_base(m: f32) -> bool {
    return power(own_state.m, max(m, own_state.m), own_row.sharpness) < -HEADROOM;
}

fn largest_in_row(own: f32, thread: u32) -> f32 {
    set_product(thread, vec4f(own));
    workgroupBarrier();
    var m = own;
#unroll lane PAIR_LANES
    m = max(m, product_at(thread - thread % LANES + lane).x);
#end
    workgroupBarrier();
    return m;
}

fn sum_in_row(own: vec4f, thread: u32) -> vec4f {
    set_product(thread, own);
    workgroupBarrier();
    var sum = vec4f(0.0);
#unroll lane PAIR_LANES
    sum += product_at(thread - thread % LANES + lane);
#end
    workgroupBarrier();
    return sum;
}

struct TileSums {
    state: RowState,
    stored: f32,
}

// Writes the weights of `logits`.
fn weigh(first_key: u32, may_hide: bool, thread: u32) -> TileSums {
    var stored = 0.0;
    var state = empty_state();
    state.m = own_state.m;
#unroll i LANE_QUADS
    let visible = vec4(!may_hide) | (logits[i] != vec4f(EMPTY));
    let p = add_visible_keys(&state, own_row, pair_keys(first_key, thread, i), logits[i], visible);
#if VALUE_DIM
    // Cut to f16's digits by hand, since a compiler may drop a conversion and its way back.
    let cut = bitcast<vec4f>(bitcast<vec4u>(p) & vec4u(select(0xffffffffu, 0xffffe000u, HALVES)));
    stored += total(cut);
    // Dropout's gain could overflow f16, so it is applied at the end.
    let is_read = visible & !is_dropped(own_row.dropping, pair_keys(first_key, thread, i));
    set_multipliers(thread, i, bitcast<vec4f>(select(vec4u(HIDDEN_WEIGHT), bitcast<vec4u>(cut * WEIGHT_SCALE), is_read)));
#end
#end
    if has_outgrown_base(largest_logit()) { raise_alarm(OUTGROWN); }
    return TileSums(state, stored);
}

fn commit(tile: TileSums, first_key: u32, thread: u32) {
    own_state = sum_states(own_state, tile.state);
    own_stored += tile.stored;
    let m = largest_logit();
    own_argmax = select(own_argmax, NONE, m > own_largest);
    own_largest = m;
#unroll i LANE_QUADS
    if TRACKS_ARGMAX { own_argmax = min(own_argmax, first_token_with(m, logits[i], pair_keys(first_key, thread, i))); }
#if TOP
    own_top = with_top_keys(own_top, logits[i], tokens_of(pair_keys(first_key, thread, i)));
#end
#end
}

// Without a mask or bias, these are wrong for a logit that is not finite. `sizes` rises to the bits
// of the largest magnitude, so that such a tile can be treated as an edge.
fn interior_logits(keys: vec4u, scores: vec4f, sizes: ptr<function, vec4u>) -> vec4f {
    if HIDES_ANY_KEY { return logits_of(own_row, keys, scores, false); }
    let z = raw_logits(own_row, keys, scores, vec4f(0.0));
    *sizes = max(*sizes, size_bits(z));
    return clamp(z, vec4f(EMPTY), vec4f(POISONED));
}

#if VALUE_DIM
fn look_for_non_finite_values(thread: u32) {
    var found = false;
    for (var i = thread; i < SUMMED_QUADS; i += THREADS) { found |= any(loaded_non_finite(vec4f(operand_at(summed_at(i))))); }
    if found { raise_alarm(NON_FINITE_VALUES); }
}

// The sum of the infinities and NaN in four features of the values that this thread's row sees.
fn visible_non_finite(first_key: u32, quad: u32, thread: u32) -> vec4f {
    var sum = vec4f(0.0);
    for (var j = 0u; j < TILE_QUADS; j++) {
        let weights = bitcast<vec4u>(vec4f(operand_at(thread / LANES * MULTIPLIER_STRIDE + j)));
        // The rules are asked too, in case a compiler drops the sign of a zero.
        let keys = first_key + 4u * j + vec4u(0u, 1u, 2u, 3u);
        let visible = (weights != vec4u(HIDDEN_WEIGHT)) & may_see(own_row, keys) & !is_dropped(own_row.dropping, keys);
#unroll f 4
        let values = vec4f(operand_at(summed_at((4u * quad + f) * TILE_QUADS + j)));
        sum[f] += total(select(vec4f(0.0), values, visible & loaded_non_finite(values)));
#end
    }
    return sum;
}

// Scales each row's sums. Values that are not finite go straight to the rows that see them.
fn repair_sums(chunks: u32, factor: f32, alarm: u32, first_key: u32, thread: u32) {
    for (var chunk = 0u; chunk < chunks; chunk++) {
        take_chunk();
        for (var i = thread % LANES; i < TILE_QUADS; i += LANES) {
            let quad = chunk * TILE_QUADS + i;
            var sum = product_at(chunk_at(thread, i)) * factor;
            if alarm == NON_FINITE_VALUES && quad < VALUE_QUADS { sum += visible_non_finite(first_key, quad, thread); }
            set_product(chunk_at(thread, i), sum);
        }
        return_chunk();
    }
    if alarm == NON_FINITE_VALUES { clear_non_finite(thread); }
}
#end

fn attend_to_tile(on_edge: bool, first_key: u32, is_first: bool, thread: u32) {
    multiply_tile();
    var scores = array<vec4f, LANE_QUADS>();
    var sizes = vec4u(0u);
#unroll i LANE_QUADS
    scores[i] = pair_scores(thread, i);
    logits[i] = interior_logits(pair_keys(first_key, thread, i), scores[i], &sizes);
#end
    var tile = weigh(first_key, HIDES_ANY_KEY, thread);
    if max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)) >= bitcast<u32>(POISONED) { raise_alarm(ON_EDGE); }
#if VALUE_DIM
    if HIDES_ANY_KEY { look_for_non_finite_values(thread); }
#end

    var alarm = select(take_alarm(), ON_EDGE, on_edge);
    while alarm != 0u {
        var factor = 1.0;
        if alarm == ON_EDGE {
#unroll i LANE_QUADS
            logits[i] = logits_of(own_row, pair_keys(first_key, thread, i), scores[i], true);
#end
#if VALUE_DIM
            look_for_non_finite_values(thread);
#end
        } else {
            // Only the rows that need it, so that no row's bits depend on another's logits.
            let m = largest_in_row(largest_logit(), thread);
            var state = own_state;
            factor = raise_state(&state, select(state.m, m, has_outgrown_base(m)), own_row.sharpness);
            own_state = state;
            own_stored *= factor;
        }
#if VALUE_DIM
        let needs_repair = alarm == NON_FINITE_VALUES || (alarm == OUTGROWN && !is_first);
        repair_sums(select(0u, CHUNKS, needs_repair), factor, alarm, first_key, thread);
#end
        tile = weigh(first_key, true, thread);
        alarm = select(0u, take_alarm(), alarm == ON_EDGE);
    }
    commit(tile, first_key, thread);
#if VALUE_DIM
    add_tile();
#end
}

// Under ALiBi logits rise towards the query, so the loop goes outwards from there.
fn nearest_visit(s: Params, work: Work, span: Span) -> u32 {
    let position = position_of(s, lengths_of(s, work.batch), (work.first_row + TILE_ROWS - 1u) / s.group);
    let tile = u32(max(position, 0)) / TILE_KEYS;
    let visit = select(max(tile, span.skipped) - span.skipped, tile, tile < span.kept);
    return select(span.begin, min(max(visit, span.begin), span.end - 1u), HAS_ALIBI);
}

fn first_key_at(turn: u32, span: Span, nearest: u32) -> u32 {
    return first_key_of(span, select(span.begin + turn, nearest - turn, turn <= nearest - span.begin));
}

fn fetch_keys(work: Work, span: Span, first_key: u32, thread: u32) {
    let keys = first_key + fetched_items(thread);
    fetch(key_rows(params.k, work, span, keys), key_rows(params.v, work, span, keys), thread);
}

fn store_rows(work: Work, thread: u32) {
#if TOP
    store_top_keys(own_top, own_row.place, work.split, thread, LANES);
#end
    let m = largest_in_row(own_largest, thread);
    var own = own_state;
    raise_state(&own, m, own_row.sharpness);
    if TRACKS_ARGMAX && own_largest == m { atomicMin(&memory.signals.row_argmax[thread / LANES], own_argmax); }
    let sums = sum_in_row(vec4f(own.l, own.t, own.count, 0.0), thread);
    let state = RowState(
        select(m, POISONED, lacks_subgroups),
        sums.x,
        sums.y,
        sums.z,
        atomicLoad(&memory.signals.row_argmax[thread / LANES]),
#each WEIGHTED_SUMS
        sum_in_row(vec4f(own.$), thread).x,
#end
    );
    let place = own_row.place;
    let to = destination_of(place, work.split, without_padding(own_row, state), temperature_of(place));
    if place.present && thread % LANES == 0u { store_state(to); }
#if VALUE_DIM
    let stored = sum_in_row(vec4f(own_stored), thread).x;
    let factor = select(0.0, state.l / stored / WEIGHT_SCALE, stored > 0.0) * dropout_gain();
    for (var chunk = 0u; chunk < div_ceil(params.dynamic_value_dim, TILE_KEYS); chunk++) {
        take_chunk();
        for (var i = thread % LANES; i < TILE_QUADS; i += LANES) {
            let quad = chunk * TILE_QUADS + i;
            let values = scaled(product_at(chunk_at(thread, i)) * factor, -exponents.z);
            if place.present && quad < VALUE_QUADS { store_values(to, quad, values); }
        }
        workgroupBarrier();
    }
#end
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_size) subgroup_size: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    let segment = open_segment(group);
    let work = open_work(segment, group - segment.first_group);
    if is_idle(segment, work) { return; }
    if SCALED && !fits_f16(segment, work.batch, work.kv_head) { return; }
    let span = span_of(segment, work);
    let nearest = nearest_visit(segment, work, span);

    let place = place_in_tile(work, thread / LANES);
    own_row = start_row(place);
    own_state = empty_state();
#if TOP
    own_top = no_top_keys();
#end
    if thread < TILE_ROWS { atomicStore(&memory.signals.row_argmax[thread], NONE); }
    if thread == 0u { atomicStore(&memory.signals.last_alarm, 0u); }
    check_subgroups(subgroups, subgroup_size);
    open_strip(subgroup, segment, work.batch, work.kv_head, thread);
    if span.begin < span.end { fetch_keys(work, span, first_key_at(0u, span, nearest), thread); }
    load_outer(vec2u(row_start(params.q, place)), thread);
#if VALUE_DIM
    clear_sums();
#end

    for (var turn = 0u; turn < span.end - span.begin; turn++) {
        stage_fetched(thread);
        // An infinite value under a weight too small for f16 would become NaN in the product.
        if any(is_not_finite(vec4f(staged_sum))) { raise_alarm(ON_EDGE); }
        fetch_keys(work, span, first_key_at(turn + 1u, span, nearest), thread);
        let first_key = first_key_at(turn, span, nearest);
        let cover = open_mask_tile(span.mask, first_key, TILE_KEYS);
        if is_all_hidden(turn, cover, own_row, first_key, thread) { continue; }
        attend_to_tile(is_on_edge(span, first_key) || cover == COVER_MIXED, first_key, turn == 0u, thread);
    }
    store_rows(work, thread);
}
