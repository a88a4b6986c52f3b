// The per-key statistics: each key's weight summed over queries, and how many queries see it.
//
// A workgroup takes 4 * KEY_LANES keys of one head, and loops over the queries that position lets see
// them. A thread takes four keys by four queries at a time. `common/key_sums.wgsl` says how
// the weights are made again.
//
// With KEYS_IN_REGISTERS a thread keeps its keys in registers. Otherwise Q and K pass through workgroup
// memory in chunks of features, as in `prefill`.

#use lanes
#use key_sums
#use bf16_scaling

const ROW_LANES = THREADS / KEY_LANES;
const TILE_QUERIES = 4u * ROW_LANES;

// Each `scores_of` gives a column for each of a thread's queries.
#if KEYS_IN_REGISTERS
var<private> held: array<array<vec4f, KEY_QUADS>, 4>;

fn scores_of(q_rows: vec4u) -> mat4x4f {
    var scores = mat4x4f();
#unroll c KEY_QUADS
#unroll i 4
    let q = q_quad(q_rows[i], c);
#unroll j 4
    scores[i][j] = add_dot(scores[i][j], q, held[j][c]);
#end
#end
#end
    return scores;
}
#else
#if HAS_Q
// A chunk of features of the tile's queries and keys. An odd stride spreads them over the banks.
const CHUNK_QUADS = 8u;
const CHUNK_STRIDE = TILE_QUERIES + 4u * KEY_LANES + 1u;
var<workgroup> tile: array<vec4f, CHUNK_QUADS * CHUNK_STRIDE>;

// Each CHUNK_QUADS neighbouring threads stage four queries and two keys, whose rows they are given.
const_assert THREADS == ROW_LANES * CHUNK_QUADS && ROW_LANES == 2u * KEY_LANES;

fn scores_of(q_rows: vec4u, k_rows: vec2u, thread: u32) -> mat4x4f {
    var scores = mat4x4f();
    for (var first_quad = 0u; first_quad < KEY_QUADS; first_quad += CHUNK_QUADS) {
        let quad = min(first_quad + thread % CHUNK_QUADS, KEY_QUADS - 1u);
        let queries = mat4x4f(q_quad(q_rows.x, quad), q_quad(q_rows.y, quad), q_quad(q_rows.z, quad), q_quad(q_rows.w, quad));
        let keys = mat2x4f(k_quad(k_rows.x, quad), k_quad(k_rows.y, quad));
        let staged = thread % CHUNK_QUADS * CHUNK_STRIDE + thread / CHUNK_QUADS;
#unroll i 4
        tile[staged + i * ROW_LANES] = queries[i];
#end
#unroll j 2
        tile[staged + TILE_QUERIES + j * ROW_LANES] = keys[j];
#end
        workgroupBarrier();
        for (var c = 0u; c < min(CHUNK_QUADS, KEY_QUADS - first_quad); c++) {
            let at = c * CHUNK_STRIDE + TILE_QUERIES + thread / ROW_LANES;
            let k = transpose(mat4x4f(tile[at], tile[at + KEY_LANES], tile[at + 2u * KEY_LANES], tile[at + 3u * KEY_LANES]));
#unroll i 4
            scores[i] = add_columns(scores[i], tile[c * CHUNK_STRIDE + i * ROW_LANES + thread % ROW_LANES], k);
#end
        }
        workgroupBarrier();
    }
    return scores;
}
#else
fn scores_of(rows: vec4u, keys: vec4u) -> mat4x4f {
    var scores = mat4x4f();
#unroll i 4
    scores[i] = bitcast<vec4f>(scores_gather(rows[i] + keys * params.scores.strides.w));
#end
    return scores;
}
#end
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
    let index = group - segment.first_group;
#if HAS_PACKED_KEYS
    let packed = Tiling(segment.key_starts, segment.sequences, 0u, segment.packed_keys, 1u, 4u * KEY_LANES);
    let tiles = all_tiles(packed);
    let found = find_tile(packed, index % tiles);
    let batch = found.x;
    let first_key = found.y - first_packed_row(packed, batch);
#else
    let tiles = div_ceil(segment.keys, 4u * KEY_LANES);
    let batch = index / tiles / (segment.kv_heads * segment.group);
    let first_key = index % tiles * 4u * KEY_LANES;
#end
    let head = index / tiles % (segment.kv_heads * segment.group);
    let kv_head = head / segment.group;
#if HAS_Q
    if q_BF16 && fits_f16(segment, batch, kv_head) { return; }
#end
    open_key_tokens(batch, kv_head);
    let keys = first_key + thread / ROW_LANES + KEY_LANES * vec4u(0u, 1u, 2u, 3u);
    let read = min(keys, vec4u(max(params.keys, 1u) - 1u));
    let q_start = start_of(params.q, batch, head, 0u);
#if KEYS_IN_REGISTERS
    let k_rows = key_addresses(params.k, batch, kv_head, read);
    // Shifting the keys along keeps this a loop, which compiles much faster.
    for (var quad = 0u; 4u * quad < params.dynamic_head_dim; quad++) {
#unroll j 4
#unroll c KEY_QUADS
        held[j][c] = held[j][min(c + 1u, KEY_QUADS - 1u)];
#end
        held[j][KEY_QUADS - 1u] = k_quad(k_rows[j], quad);
#end
    }
#end

    let viewers = viewers_of(segment, batch, kv_head, first_key, 4u * KEY_LANES);
    let begin = viewers.queries.x;
    let end = viewers.queries.y;

    var sums = KeySums();
    for (var first_query = begin; first_query < end; first_query += TILE_QUERIES) {
        if open_mask_tile(viewers.mask, first_query, TILE_QUERIES) == COVER_EMPTY { continue; }
        let first = first_query + thread % ROW_LANES * 4u;
        let queries = min(first + vec4u(0u, 1u, 2u, 3u), vec4u(end - 1u));
#if KEYS_IN_REGISTERS
        let scores = scores_of(q_start + queries * params.q.strides.z);
#else
#if HAS_Q
        let staged_queries = min(first_query + thread / CHUNK_QUADS * 4u + vec4u(0u, 1u, 2u, 3u), vec4u(end - 1u));
        let staged_keys = min(first_key + thread / CHUNK_QUADS + vec2u(0u, ROW_LANES), vec2u(params.keys - 1u));
        let scores = scores_of(q_start + staged_queries * params.q.strides.z, key_addresses(params.k, batch, kv_head, staged_keys.xyxy).xy, thread);
#else
        let scores = scores_of(start_of(params.scores, batch, head, 0u) + queries * params.scores.strides.z, read);
#end
#end
        // Apart from their use, so that a thread waits for memory once for all four rows.
        var rows = array<Row, 4>();
        var normalisers = array<vec2f, 4>();
#unroll i 4
        rows[i] = row_at(Place(true, batch, head, queries[i]));
        normalisers[i] = normaliser_of(rows[i].place);
#end
        var fresh = KeySums(vec4f(0.0), sums.viewers, sums.poisoned);
#unroll i 4
        let logits = logits_of(rows[i], keys, scores[i], true);
        var visible = (logits != vec4f(EMPTY)) & vec4(first + i < end);
#if HAS_SCORES
        visible &= !hides(scores[i], scores_F16);
#end
        fresh = with_row_added(fresh, rows[i], normalisers[i], logits, visible);
#end
        sums = KeySums(sums.mass + fresh.mass, fresh.viewers, fresh.poisoned);
    }

    sums = KeySums(sum_lanes(sums.mass, thread, ROW_LANES), sum_lanes(sums.viewers, thread, ROW_LANES), sum_lanes(sums.poisoned, thread, ROW_LANES));
    if thread % ROW_LANES == 0u { store_key_sums(batch, head, keys, sums); }
}
