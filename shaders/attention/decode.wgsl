// Fused attention for a few queries, where reading K and V is the whole cost.
//
// A workgroup takes the TILE_ROWS rows that share a KV head, and one split of its keys, 64 at a
// time. K and V go straight from memory to registers, once, in 128-byte runs. For the scores 8
// threads share four keys and divide their features. For the values VALUE_LANES threads share the
// features, and the rest of the workgroup divides the keys. A thread starts the loads of
// several such passes together, and so waits for memory once for them all.

#use tile_softmax

const KEY_LANES = THREADS / TILE_QUADS;

var<workgroup> queries: array<array<vec4u, KEY_QUADS>, TILE_ROWS>;
// Each thread's share of the scores, and at the end its share of the sums.
var<workgroup> shares: array<array<vec4f, THREADS>, TILE_ROWS>;
var<workgroup> weights: array<array<vec4u, TILE_QUADS>, TILE_ROWS>;

// Shuffled, so that both writing by lane and reading by quad spread over the banks.
fn share_at(quad: u32, lane: u32) -> u32 {
    return quad * KEY_LANES + (lane ^ (quad % KEY_LANES));
}

fn tile_scores(row: u32, quad: u32) -> vec4f {
    var scores = vec4f(0.0);
    for (var lane = 0u; lane < KEY_LANES; lane++) { scores += shares[row][share_at(quad, lane)]; }
    return scores;
}

fn set_tile_weights(row: u32, quad: u32, bits: vec4u) {
    weights[row][quad] = bits;
}

fn score_tile(work: Work, span: Span, first_key: u32, thread: u32) {
    let rows = key_rows(params.k, work, span, first_key + thread / KEY_LANES * 4u + vec4u(0u, 1u, 2u, 3u));
    var scores = array<vec4f, TILE_ROWS>();
    for (var first = 0u; first < KEY_QUADS; first += KEY_PASSES * KEY_LANES) {
        if first + thread % KEY_LANES >= KEY_QUADS { break; }
#unroll i KEY_PASSES
        let quad = first + i * KEY_LANES + thread % KEY_LANES;
        let c = min(quad, KEY_QUADS - 1u);
        let k = transpose(mat4x4f(k_quad(rows.x, c), k_quad(rows.y, c), k_quad(rows.z, c), k_quad(rows.w, c)));
        // A branch here would make each pass wait for its own loads.
        let is_real = KEY_QUADS % (KEY_PASSES * KEY_LANES) == 0u || quad < KEY_QUADS;
#unroll r TILE_ROWS
        scores[r] = select(scores[r], add_columns(scores[r], bitcast<vec4f>(queries[r][c]), k), is_real);
#end
#end
    }
#unroll r TILE_ROWS
    shares[r][share_at(thread / KEY_LANES, thread % KEY_LANES)] = scores[r];
#end
    workgroupBarrier();
}

#if VALUE_DIM
// The quads of keys that the workgroup takes in one pass over the values.
const PASS_QUADS = THREADS / VALUE_LANES;

// A thread's share of the tile's weighted values.
fn weighted_values(work: Work, span: Span, first_key: u32, thread: u32) -> array<vec4f, TILE_ROWS> {
    let c = min(thread % VALUE_LANES, VALUE_QUADS - 1u);
    var fresh = array<vec4f, TILE_ROWS>();
    for (var first = 0u; first < TILE_QUADS; first += VALUE_PASSES * PASS_QUADS) {
        let j = first + thread / VALUE_LANES;
        var v = array<mat4x4f, VALUE_PASSES>();
        var extremes = Extremes();
#unroll i VALUE_PASSES
        let rows = key_rows(params.v, work, span, first_key + 4u * (j + i * PASS_QUADS) + vec4u(0u, 1u, 2u, 3u));
        v[i] = mat4x4f(v_quad(rows.x, c), v_quad(rows.y, c), v_quad(rows.z, c), v_quad(rows.w, c));
#unroll key 4
        extremes = extremes_with(extremes, v[i][key]);
#end
#end
        if were_finite(extremes) {
#unroll i VALUE_PASSES
#unroll r TILE_ROWS
            fresh[r] = add_columns(fresh[r], bitcast<vec4f>(weights[r][j + i * PASS_QUADS]), v[i]);
#end
#end
        } else {
#unroll i VALUE_PASSES
#unroll r TILE_ROWS
            fresh[r] = add_visible_values(fresh[r], weights[r][j + i * PASS_QUADS], v[i]);
#end
#end
        }
    }
    return fresh;
}
#end

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    let segment = open_segment(group);
    let work = open_work(segment, group - segment.first_group);
    if is_idle(segment, work) { return; }
    let span = span_of(segment, work);
    open_rows(work, thread);
    for (var i = thread; i < TILE_ROWS * KEY_QUADS; i += THREADS) {
        queries[i / KEY_QUADS][i % KEY_QUADS] = bitcast<vec4u>(q_quad(q_rows[i / KEY_QUADS], i % KEY_QUADS));
    }
    workgroupBarrier();

    var sums = array<vec4f, TILE_ROWS>();
    for (var visit = span.begin; visit < span.end; visit++) {
        let first_key = first_key_of(span, visit);
        if is_all_hidden(span, visit, thread) { continue; }
        score_tile(work, span, first_key, thread);
        weigh_tile(span, first_key, thread);
#if VALUE_DIM
        workgroupBarrier();
        let fresh = weighted_values(work, span, first_key, thread);
#unroll r TILE_ROWS
        sums[r] = fma(sums[r], vec4f(factors[r]), fresh[r]);
#end
#end
    }

#if VALUE_DIM
#unroll r TILE_ROWS
    shares[r][thread] = sums[r];
#end
#end
    close_rows(work, thread);
#if VALUE_DIM
    for (var i = thread; i < TILE_ROWS * VALUE_LANES; i += THREADS) {
        var sum = vec4f(0.0);
        for (var other = i % VALUE_LANES; other < THREADS; other += VALUE_LANES) { sum += shares[i / VALUE_LANES][other]; }
        store_row_values(i / VALUE_LANES, i % VALUE_LANES, sum);
    }
#end
}
