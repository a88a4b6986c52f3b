// Attention's backward pass as register-tiled matrix products, laid out as in `prefill`.
//
// A workgroup takes OUTER queries or keys and loops over the others 64 at a time, as
// `common/backward_passes.wgsl` describes. Its threads form a grid 16 wide. For the products a thread
// takes 4 outer items by 4 inner ones, and for the sums the same outer items by 4 features of every
// 64. Sums too wide for registers are divided among PARTS workgroups, which each make the products again.

#use multipliers
#use bf16_scaling

// First a chunk of features of both tiles, then the multipliers and a chunk of inner items. Odd
// strides spread them over the banks.
var<workgroup> staging: array<vec4f, SHARED_QUADS>;
const CHUNK_STRIDE = OUTER + INNER + 1u;
const MULTIPLIER_STRIDE = INNER / 4u + 2u;
const VECTORS_AT = OUTER * MULTIPLIER_STRIDE;

var<workgroup> last_visible_turn: atomic<u32>;
var<private> sums: array<mat4x4f, PART_CHUNKS>;

fn four_staged(first: u32, step: u32) -> mat4x4f {
    return mat4x4f(staging[first], staging[first + step], staging[first + 2u * step], staging[first + 3u * step]);
}

fn quads_of(is_value: bool) -> u32 {
    return select(KEY_QUADS, VALUE_QUADS, is_value);
}

fn outer_quad(starts: vec2u, is_value: bool, quad: u32) -> vec4f {
#if VALUE_QUADS
    if is_value { return outer_value(starts.y, quad); }
#end
    return outer_qk(starts.x, quad);
}

fn inner_quad(starts: vec2u, is_value: bool, quad: u32) -> vec4f {
#if VALUE_QUADS
    if is_value { return inner_value(starts.y, quad); }
#end
    return inner_qk(starts.x, quad);
}

// A thread's share of one chunk of features of both tiles.
struct Features {
    outer: array<vec4f, OUTER_PASSES>,
    inner: array<vec4f, INNER_PASSES>,
}

fn load_features(inner_loop: InnerLoop, tile: InnerTile, is_value: bool, first_quad: u32, thread: u32) -> Features {
    let quad = min(first_quad + thread % CHUNK_QUADS, quads_of(is_value) - 1u);
    var features = Features();
#unroll i OUTER_PASSES
    features.outer[i] = outer_quad(outer_starts(inner_loop, (thread + i * THREADS) / CHUNK_QUADS), is_value, quad);
#end
#unroll i INNER_PASSES
    features.inner[i] = inner_quad(inner_starts(inner_loop, tile, (thread + i * THREADS) / CHUNK_QUADS), is_value, quad);
#end
    return features;
}

fn add_products(before: mat4x4f, features: Features, is_value: bool, first_quad: u32, thread: u32) -> mat4x4f {
    let staged = thread % CHUNK_QUADS * CHUNK_STRIDE;
#unroll i OUTER_PASSES
    staging[staged + (thread + i * THREADS) / CHUNK_QUADS] = features.outer[i];
#end
#unroll i INNER_PASSES
    let item = (thread + i * THREADS) / CHUNK_QUADS;
    staging[staged + OUTER + item % 4u * 16u + item / 4u] = features.inner[i];
#end
    workgroupBarrier();
    var result = before;
    // A constant where it can be, since a branch would part the two vectors' loads.
    let quads = select(min(CHUNK_QUADS, quads_of(is_value) - first_quad), CHUNK_QUADS, quads_of(is_value) % CHUNK_QUADS == 0u);
    for (var c = 0u; c < quads; c++) {
        let inner = transpose(four_staged(c * CHUNK_STRIDE + OUTER + thread % 16u, 16u));
#unroll r 4
        result[r] = add_columns(result[r], staging[c * CHUNK_STRIDE + thread / 16u * 4u + r], inner);
#end
    }
    workgroupBarrier();
    return result;
}

// The products of the qk vectors, and of the value vectors. A chunk of each is loaded at once, so that a
// thread waits for memory once for both.
fn products(inner_loop: InnerLoop, tile: InnerTile, thread: u32) -> array<mat4x4f, 2> {
    var scores = mat4x4f();
    var of_weights = mat4x4f();
    for (var quad = 0u; quad < max(KEY_QUADS, VALUE_QUADS); quad += CHUNK_QUADS) {
        let of_qk = load_features(inner_loop, tile, false, quad, thread);
#if VALUE_QUADS
        let of_values = load_features(inner_loop, tile, true, quad, thread);
#end
        if KEY_QUADS >= VALUE_QUADS || quad < KEY_QUADS { scores = add_products(scores, of_qk, false, quad, thread); }
#if VALUE_QUADS
        if VALUE_QUADS >= KEY_QUADS || quad < VALUE_QUADS { of_weights = add_products(of_weights, of_values, true, quad, thread); }
#end
    }
    return array(scores, of_weights);
}

// Which vector a chunk of the sums belongs to, and a thread's quad of it.
struct Chunk {
    is_value: bool,
    quad: u32,
}

fn chunk_at(index: u32, thread: u32) -> Chunk {
    let qk_chunks = div_ceil(KEY_QUADS, 16u);
    let is_value = index >= qk_chunks;
    return Chunk(is_value, 16u * (index - select(0u, qk_chunks, is_value)) + thread % 16u);
}

// Each chunk of the sums takes the inner items' vectors in steps of CHUNK_ITEMS. A thread starts
// to load its share of the next step before it waits for this one's.
const CHUNK_STEPS = INNER / CHUNK_ITEMS;
var<private> next_vectors: array<vec4f, VECTOR_PASSES>;

// `step` counts from the workgroup's first chunk.
fn load_vectors(inner_loop: InnerLoop, tile: InnerTile, first_chunk: u32, step: u32, thread: u32) {
    if step < PART_CHUNKS * CHUNK_STEPS {
        let chunk = chunk_at(min(first_chunk + step / CHUNK_STEPS, CHUNKS - 1u), thread);
        let quad = min(chunk.quad, quads_of(chunk.is_value) - 1u);
#unroll i VECTOR_PASSES
        let item = step % CHUNK_STEPS * CHUNK_ITEMS + (thread + i * THREADS) / 16u;
        next_vectors[i] = inner_quad(inner_starts(inner_loop, tile, item), chunk.is_value, quad);
#end
    }
}

// Chunk `c` of the part. Summing a tile apart before it joins keeps long loops accurate.
fn summed(inner_loop: InnerLoop, tile: InnerTile, multipliers: Multipliers, first_chunk: u32, c: u32, thread: u32) -> mat4x4f {
    let own = thread / 16u * 4u * MULTIPLIER_STRIDE;
    let is_value = chunk_at(first_chunk + c, thread).is_value;
#unroll r 4
    staging[own + r * MULTIPLIER_STRIDE + thread % 16u] = select(multipliers.qk[r], multipliers.value[r], is_value);
#end
    var fresh = mat4x4f();
    for (var first = 0u; first < INNER; first += CHUNK_ITEMS) {
        let staged = next_vectors;
        load_vectors(inner_loop, tile, first_chunk, c * CHUNK_STEPS + first / CHUNK_ITEMS + 1u, thread);
#unroll i VECTOR_PASSES
        staging[VECTORS_AT + thread + i * THREADS] = made_finite(staged[i]);
#end
        workgroupBarrier();
        for (var j = 0u; j < CHUNK_ITEMS / 4u; j++) {
            let vectors = four_staged(VECTORS_AT + j * 64u + thread % 16u, 16u);
#unroll r 4
            fresh[r] = add_columns(fresh[r], staging[own + r * MULTIPLIER_STRIDE + first / 4u + j], vectors);
#end
        }
        workgroupBarrier();
    }
    return fresh;
}

// Whether the masks and `bias` leave nothing of this tile to compute.
fn is_all_hidden(turn: u32, keys: vec4u) -> bool {
    if any_is_visible(keys) { atomicStore(&last_visible_turn, turn); }
    return workgroupUniformLoad(&last_visible_turn) != turn;
}

#if !HAS_PAIR_SUMS
fn store_temperatures(inner_loop: InnerLoop, thread: u32) {
    staging[thread] = of_temperatures;
    workgroupBarrier();
    if thread >= OUTER { return; }
    var sum = 0.0;
    for (var lane = 0u; lane < 16u; lane++) { sum += staging[thread / 4u * 16u + lane][thread % 4u]; }
    store_sums(inner_loop, sums_start(inner_loop, thread), KEY_QUADS, vec4f(sum));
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
    let first_chunk = (group - segment.first_group) % PARTS * PART_CHUNKS;
    let inner_loop = inner_loop_of(segment, (group - segment.first_group) / PARTS);
    if q_BF16 && fits_f16(segment, inner_loop.work.batch, inner_loop.work.kv_head) { return; }
    if has_nothing_to_do(segment, inner_loop) { return; }

    let outer = thread / 16u * 4u + vec4u(0u, 1u, 2u, 3u);
    open_outer(inner_loop, outer);
    if thread == 0u { atomicStore(&last_visible_turn, NONE); }
    workgroupBarrier();

    var next = first_inner_tile(segment, inner_loop);
    for (var turn = inner_loop.begin; turn < inner_loop.end; turn++) {
        let tile = next;
        next = next_inner_tile(inner_loop, tile);
        let inner = thread % 16u * 4u + vec4u(0u, 1u, 2u, 3u);
        var keys = vec4u(0u);
#if MAY_HIDE_TILES
        let cover = open_mask_tile(inner_loop.mask, tile.first, INNER);
        if cover == COVER_EMPTY { continue; }
        keys = open_inner_tile(inner_loop, tile, outer, inner);
        if needs_a_look(cover) {
            if is_all_hidden(turn, keys) { continue; }
        }
#end
        let both = products(inner_loop, tile, thread);
        // As late as can be, since the rows take registers.
        if !MAY_HIDE_TILES { keys = open_inner_tile(inner_loop, tile, outer, inner); }
        let multipliers = multipliers_of(keys, both[0], both[1]);
#if !HAS_PAIR_SUMS
        load_vectors(inner_loop, tile, first_chunk, 0u, thread);
#unroll c PART_CHUNKS
        if first_chunk + c < CHUNKS { sums[c] += summed(inner_loop, tile, multipliers, first_chunk, c, thread); }
#end
#end
    }

#if HAS_PAIR_SUMS
    add_last_runs();
#else
#unroll c PART_CHUNKS
    let chunk = chunk_at(first_chunk + c, thread);
    if first_chunk + c < CHUNKS && chunk.quad < quads_of(chunk.is_value) {
#unroll r 4
        store_sums(inner_loop, sums_start(inner_loop, outer[r]), select(0u, KEY_QUADS, chunk.is_value) + chunk.quad, sums[c][r]);
#end
    }
#end
    if SUMS_TEMPERATURE && first_chunk == 0u { store_temperatures(inner_loop, thread); }
#end
}
