// Fused attention for many queries, as two register-tiled matrix products.
//
// A workgroup takes TILE_ROWS rows, 64 keys at a time. Its threads form a grid 16 wide. For the
// scores a thread takes ROWS rows by 4 keys, while Q and K pass through workgroup memory in chunks
// of features. For the values it takes the same rows by 4 features of every 64, while V passes in
// chunks of keys. Each 16-byte load from workgroup memory feeds 8 or more multiply-adds.

#use tile_softmax
#use bf16_scaling

// First Q's and K's chunks, then the weights and V's chunk. Odd strides spread them over the banks.
var<workgroup> tile: array<vec4u, SHARED_QUADS>;
const CHUNK_STRIDE = TILE_ROWS + TILE_KEYS + 1u;
const WEIGHT_STRIDE = TILE_QUADS + 2u;
const VALUES_AT = TILE_ROWS * WEIGHT_STRIDE;

// Set once any loaded value is not finite.
var<workgroup> has_non_finite: atomic<u32>;

fn tile_scores(row: u32, quad: u32) -> vec4f {
    return bitcast<vec4f>(tile[row * WEIGHT_STRIDE + quad]);
}

fn set_tile_weights(row: u32, quad: u32, bits: vec4u) {
    tile[row * WEIGHT_STRIDE + quad] = bits;
}

fn four_staged(first: u32) -> mat4x4f {
    return mat4x4f(
        bitcast<vec4f>(tile[first]),
        bitcast<vec4f>(tile[first + 16u]),
        bitcast<vec4f>(tile[first + 32u]),
        bitcast<vec4f>(tile[first + 48u]),
    );
}

// All the loads come before the first store, so that a thread waits for memory once.
fn stage_queries_and_keys(work: Work, span: Span, first_key: u32, first_quad: u32, thread: u32) {
    let c = thread % CHUNK_QUADS;
    let quad = min(first_quad + c, KEY_QUADS - 1u);
    // With no initialisers, for which naga writes one HLSL function twice when the types agree.
    var keys: array<k_Loaded, KEY_PASSES>;
    var queries: array<q_Loaded, ROW_PASSES>;
#unroll i KEY_PASSES
    keys[i] = k_load(key_row(params.k, work, span, first_key + (thread + i * THREADS) / CHUNK_QUADS), quad);
#end
#unroll i ROW_PASSES
    queries[i] = q_load(q_rows[(thread + i * THREADS) / CHUNK_QUADS], quad);
#end
#unroll i KEY_PASSES
    let key = (thread + i * THREADS) / CHUNK_QUADS;
    tile[c * CHUNK_STRIDE + TILE_ROWS + key % 4u * 16u + key / 4u] = bitcast<vec4u>(k_widen(keys[i]));
#end
#unroll i ROW_PASSES
    tile[c * CHUNK_STRIDE + (thread + i * THREADS) / CHUNK_QUADS] = bitcast<vec4u>(q_widen(queries[i]));
#end
}

fn score_tile(work: Work, span: Span, first_key: u32, thread: u32) {
    let first_row = thread / 16u * ROWS;
    var scores = array<vec4f, ROWS>();
    for (var first_quad = 0u; first_quad < KEY_QUADS; first_quad += CHUNK_QUADS) {
        stage_queries_and_keys(work, span, first_key, first_quad, thread);
        workgroupBarrier();
        for (var c = 0u; c < min(CHUNK_QUADS, KEY_QUADS - first_quad); c++) {
            let k = transpose(four_staged(c * CHUNK_STRIDE + TILE_ROWS + thread % 16u));
#unroll r ROWS
            scores[r] = add_columns(scores[r], bitcast<vec4f>(tile[c * CHUNK_STRIDE + first_row + r]), k);
#end
        }
        workgroupBarrier();
    }
#unroll r ROWS
    set_tile_weights(first_row + r, thread % 16u, bitcast<vec4u>(scores[r]));
#end
    workgroupBarrier();
}

#if VALUE_DIM
// A thread's share of 64 features of the tile's values, in the order that it stages them.
var<private> loaded_values: array<vec4f, VALUE_LOADS>;

// Testing them all here also keeps a compiler from moving each load down to its chunk.
fn load_values(work: Work, span: Span, first_key: u32, quad: u32, thread: u32) {
    var extremes = Extremes();
#unroll i VALUE_LOADS
    let key = first_key + (thread + i * THREADS) / 16u;
    loaded_values[i] = v_quad(key_row(params.v, work, span, key), min(quad, VALUE_QUADS - 1u));
    extremes = extremes_with(extremes, loaded_values[i]);
#end
    if !were_finite(extremes) { atomicStore(&has_non_finite, 1u); }
}

// Stages the next chunk of `loaded_values`. Shifting the rest along keeps every index constant.
fn stage_values(thread: u32) {
#unroll i VALUE_PASSES
    tile[VALUES_AT + thread + i * THREADS] = bitcast<vec4u>(loaded_values[i]);
#end
#unroll i VALUE_LOADS
    loaded_values[i] = loaded_values[min(i + VALUE_PASSES, VALUE_LOADS - 1u)];
#end
}

// One quad of features of the tile's weighted values.
fn weighted_values(work: Work, span: Span, first_key: u32, quad: u32, thread: u32) -> array<vec4f, ROWS> {
    load_values(work, span, first_key, quad, thread);
    var fresh = array<vec4f, ROWS>();
    for (var chunk = 0u; chunk < TILE_KEYS; chunk += CHUNK_KEYS) {
        stage_values(thread);
        workgroupBarrier();
        let weights = thread / 16u * ROWS * WEIGHT_STRIDE + chunk / 4u;
        let fast_quads = select(0u, CHUNK_KEYS / 4u, atomicLoad(&has_non_finite) == 0u);
        for (var j = 0u; j < fast_quads; j++) {
            let v = four_staged(VALUES_AT + j * 64u + thread % 16u);
#unroll r ROWS
            fresh[r] = add_columns(fresh[r], bitcast<vec4f>(tile[weights + r * WEIGHT_STRIDE + j]), v);
#end
        }
        for (var j = fast_quads; j < CHUNK_KEYS / 4u; j++) {
            let v = four_staged(VALUES_AT + j * 64u + thread % 16u);
#unroll r ROWS
            fresh[r] = add_visible_values(fresh[r], tile[weights + r * WEIGHT_STRIDE + j], v);
#end
        }
        workgroupBarrier();
    }
    return fresh;
}

// The weighted values. A thread has ROWS rows by 4 features of every 64.
var<private> sums: array<array<vec4f, ROWS>, VALUE_CHUNKS>;

// Summing a tile apart before it joins keeps long rows accurate.
fn with_tile_added(before: array<vec4f, ROWS>, tile: array<vec4f, ROWS>, thread: u32) -> array<vec4f, ROWS> {
    var after = array<vec4f, ROWS>();
#unroll r ROWS
    after[r] = fma(before[r], vec4f(factors[thread / 16u * ROWS + r]), tile[r]);
#end
    return after;
}
#end

fn store_tile(work: Work, thread: u32) {
    close_rows(work, thread);
#if VALUE_DIM
    // Shifting the sums along keeps this a loop, which compiles much faster.
    for (var i = 0u; i < div_ceil(params.dynamic_value_dim, 64u) * ROWS; i++) {
        store_row_values(thread / 16u * ROWS + i % ROWS, 16u * (i / ROWS) + thread % 16u, sums[0][0]);
#unroll c VALUE_CHUNKS
#unroll r ROWS
        sums[c][r] = sums[min(c + (r + 1u) / ROWS, VALUE_CHUNKS - 1u)][(r + 1u) % ROWS];
#end
#end
    }
#end
}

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
    if q_BF16 && fits_f16(segment, work.batch, work.kv_head) { return; }
    let span = span_of(segment, work);
    if thread == 0u { atomicStore(&has_non_finite, 0u); }
    open_rows(work, thread);

    for (var visit = span.begin; visit < span.end; visit++) {
        let first_key = first_key_of(span, visit);
        if is_all_hidden(span, visit, thread) { continue; }
        score_tile(work, span, first_key, thread);
        weigh_tile(span, first_key, thread);
#unroll c VALUE_CHUNKS
        sums[c] = with_tile_added(sums[c], weighted_values(work, span, first_key, 16u * c + thread % 16u, thread), thread);
#end
#if !VALUE_DIM
        workgroupBarrier();
#end
    }
    store_tile(work, thread);
}
