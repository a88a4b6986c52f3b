// The online softmax of a tile of scores in workgroup memory, for kernels that compute scores and
// products in other shapes than rows. ROW_LANES neighbouring threads keep each row's state.
//
// The kernel defines `tile_scores(row, quad)` and `set_tile_weights(row, quad, bits)`.

#use tiles
#use online_softmax
#use results
#use store_top_keys

const ROW_LANES = THREADS / TILE_ROWS;
const TILE_QUADS = TILE_KEYS / 4u;

// A hidden or dropped key weighs -0, which tells it from a visible one whose weight rounded to 0.
const HIDDEN_WEIGHT = 0x80000000u;

var<private> own_row: Row;
var<private> own_state: RowState;

// Where each row starts in `q`.
var<workgroup> q_rows: array<u32, TILE_ROWS>;
// What each row's earlier sums must be multiplied by, after `weigh_tile`.
var<workgroup> factors: array<f32, TILE_ROWS>;
// Each thread's largest logit, and at the end its share of a weighted sum.
var<workgroup> lane_values: array<f32, THREADS>;
var<workgroup> exchange: array<vec4u, THREADS>;
var<workgroup> last_visible_visit: atomic<u32>;

#if TOP
var<private> own_top: TopKeys;

fn share_top_key(thread: u32, key: TopKey) {
    exchange[thread] = vec4u(bitcast<u32>(key.logit), key.token, 0u, 0u);
}

fn shared_top_key(thread: u32) -> TopKey {
    return TopKey(bitcast<f32>(exchange[thread].x), exchange[thread].y);
}
#end

fn open_rows(work: Work, thread: u32) {
    let place = place_in_tile(work, thread / ROW_LANES);
    own_row = start_row(place);
    own_state = empty_state();
#if TOP
    own_top = no_top_keys();
#end
    if thread % ROW_LANES == 0u { q_rows[thread / ROW_LANES] = row_start(params.q, place); }
    if thread == 0u { atomicStore(&last_visible_visit, NONE); }
    workgroupBarrier();
}

// Whether the masks and `bias` leave nothing of this tile to compute.
fn is_all_hidden(span: Span, visit: u32, thread: u32) -> bool {
    let first_key = first_key_of(span, visit);
    let cover = open_mask_tile(span.mask, first_key, TILE_KEYS);
    var is_hidden = cover == COVER_EMPTY;
#if MAY_HIDE_TILES
    if needs_a_look(cover) {
        var visible = false;
        for (var quad = thread % ROW_LANES; quad < TILE_QUADS && !visible; quad += ROW_LANES) {
            visible = sees_any(own_row, first_key + 4u * quad + vec4u(0u, 1u, 2u, 3u));
        }
        if visible { atomicStore(&last_visible_visit, visit); }
        is_hidden = workgroupUniformLoad(&last_visible_visit) != visit;
    }
#end
    return is_hidden;
}

// A barrier must come between writing the scores and this, and between this and reading weights.
fn weigh_tile(span: Span, first_key: u32, thread: u32) {
    let row = thread / ROW_LANES;
    let lane = thread % ROW_LANES;
    let keys = first_key + 4u * lane + vec4u(0u, 1u, 2u, 3u);
    let on_edge = is_on_edge(span, first_key);

    var logits = array<vec4f, LANE_QUADS>();
    var m = own_state.m;
    if lane < TILE_QUADS {
#unroll i LANE_QUADS
        logits[i] = logits_of(own_row, keys + 4u * ROW_LANES * i, tile_scores(row, lane + ROW_LANES * i), on_edge);
        m = max(m, largest(logits[i]));
#end
    }
    lane_values[thread] = m;
    workgroupBarrier();
    if lane >= TILE_QUADS { return; }

    for (var other = 0u; other < min(ROW_LANES, TILE_QUADS); other++) { m = max(m, lane_values[thread - lane + other]); }
    var state = own_state;
    let factor = raise_state(&state, m, own_row.sharpness);
    if lane == 0u { factors[row] = factor; }
#unroll i LANE_QUADS
    let own_keys = keys + 4u * ROW_LANES * i;
    let p = add_keys(&state, own_row, own_keys, logits[i]) * dropout_gain();
    let is_unread = (logits[i] == vec4f(EMPTY)) | is_dropped(own_row.dropping, own_keys);
    set_tile_weights(row, lane + ROW_LANES * i, select(bitcast<vec4u>(p), vec4u(HIDDEN_WEIGHT), is_unread));
#if TOP
    own_top = with_top_keys(own_top, logits[i], tokens_of(own_keys));
#end
#end
    own_state = state;
}

// `add_columns` where the columns are keys' values and may be NaN, which a hidden key keeps to itself.
fn add_visible_values(sum: vec4f, weights: vec4u, values: mat4x4f) -> vec4f {
    var visible = mat4x4f();
#unroll j 4
    visible[j] = bitcast<vec4f>(select(bitcast<vec4u>(values[j]), vec4u(0u), weights[j] == HIDDEN_WEIGHT));
#end
    return add_columns(sum, bitcast<vec4f>(weights), visible);
}

fn sum_in_row(own: f32, thread: u32) -> f32 {
    workgroupBarrier();
    lane_values[thread] = own;
    workgroupBarrier();
    var sum = 0.0;
    for (var lane = 0u; lane < min(ROW_LANES, TILE_QUADS); lane++) { sum += lane_values[thread - thread % ROW_LANES + lane]; }
    return sum;
}

// Stores each row's statistics, and readies `store_row_values`.
fn close_rows(work: Work, thread: u32) {
#if TOP
    store_top_keys(own_top, own_row.place, work.split, thread, ROW_LANES);
#end
    var state = own_state;
    exchange[thread] = vec4u(bitcast<vec3u>(vec3f(state.l, state.t, state.count)), state.argmax);
#each WEIGHTED_SUMS
    state.$ = sum_in_row(state.$, thread);
#end
    workgroupBarrier();
    let place = own_row.place;
    if thread % ROW_LANES == 0u {
        for (var other = 1u; other < min(ROW_LANES, TILE_QUADS); other++) {
            let words = exchange[thread + other];
            state.l += bitcast<f32>(words.x);
            state.t += bitcast<f32>(words.y);
            state.count += bitcast<f32>(words.z);
            state.argmax = min(state.argmax, words.w);
        }
        let to = destination_of(place, work.split, without_padding(own_row, state), temperature_of(place));
        if place.present { store_state(to); }
        let finished = bitcast<vec2u>(vec2f(to.finished.state.m, to.finished.factor));
        exchange[thread] = vec4u(finished, to.results, select(NONE, to.out, place.present));
    }
    workgroupBarrier();
}

#if VALUE_DIM
fn store_row_values(row: u32, quad: u32, sums: vec4f) {
    let words = exchange[row * ROW_LANES];
    var to = Destination();
    to.finished.state.m = bitcast<f32>(words.x);
    to.finished.factor = bitcast<f32>(words.y);
    to.results = words.z;
    to.out = words.w;
    if to.out != NONE && quad < VALUE_QUADS { store_values(to, quad, sums); }
}
#end
