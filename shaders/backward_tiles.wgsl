// Attention's backward pass as register-tiled matrix products, laid out as in `prefill`.
//
// A workgroup holds HELD queries or keys and walks the other side 64 at a time; `common/sides.wgsl`
// says what the two passes hold. Its threads form a grid 16 wide. For the products a thread takes 4
// held items by 4 walked ones, and for the sums the same held items by 4 features of every 64. Sums
// too wide for registers are divided among PARTS workgroups, which each make the products again.

#use state
#use row
#use logits
#use ranges
#use tiles
#use pairs
#use sides
#use multipliers

// First both sides' chunks of features, then the multipliers and a chunk of walked items. Odd
// strides spread them over the banks.
var<workgroup> tile: array<vec4f, SHARED_QUADS>;
const CHUNK_STRIDE = HELD + WALKED + 1u;
const MULTIPLIER_STRIDE = WALKED / 4u + 2u;
const VECTORS_AT = HELD * MULTIPLIER_STRIDE;

var<workgroup> last_visible_turn: atomic<u32>;
var<private> sums: array<mat4x4f, PART_CHUNKS>;

fn four_staged(first: u32, step: u32) -> mat4x4f {
    return mat4x4f(tile[first], tile[first + step], tile[first + 2u * step], tile[first + 3u * step]);
}

fn quads_of(second: bool) -> u32 {
    return select(KEY_QUADS, SECOND_QUADS, second);
}

fn held_quad(starts: vec2u, second: bool, quad: u32) -> vec4f {
#if SECOND_QUADS
    if second { return held_second(starts.y, quad); }
#end
    return held_first(starts.x, quad);
}

fn walked_quad(starts: vec2u, second: bool, quad: u32) -> vec4f {
#if SECOND_QUADS
    if second { return walked_second(starts.y, quad); }
#end
    return walked_first(starts.x, quad);
}

// A thread's share of one chunk of features of both sides.
struct Features {
    held: array<vec4f, HELD_PASSES>,
    walked: array<vec4f, WALKED_PASSES>,
}

fn load_features(walk: Walk, stop: Stop, second: bool, first_quad: u32, thread: u32) -> Features {
    let quad = min(first_quad + thread % CHUNK_QUADS, quads_of(second) - 1u);
    var features = Features();
#unroll i HELD_PASSES
    features.held[i] = held_quad(held_starts(walk, (thread + i * THREADS) / CHUNK_QUADS), second, quad);
#end
#unroll i WALKED_PASSES
    features.walked[i] = walked_quad(walked_starts(walk, stop, (thread + i * THREADS) / CHUNK_QUADS), second, quad);
#end
    return features;
}

fn add_products(before: mat4x4f, features: Features, second: bool, first_quad: u32, thread: u32) -> mat4x4f {
    let staged = thread % CHUNK_QUADS * CHUNK_STRIDE;
#unroll i HELD_PASSES
    tile[staged + (thread + i * THREADS) / CHUNK_QUADS] = features.held[i];
#end
#unroll i WALKED_PASSES
    let item = (thread + i * THREADS) / CHUNK_QUADS;
    tile[staged + HELD + item % 4u * 16u + item / 4u] = features.walked[i];
#end
    workgroupBarrier();
    var result = before;
    // A constant where it can be, since a branch would part the two vectors' loads.
    let quads = select(min(CHUNK_QUADS, quads_of(second) - first_quad), CHUNK_QUADS, quads_of(second) % CHUNK_QUADS == 0u);
    for (var c = 0u; c < quads; c++) {
        let walked = transpose(four_staged(c * CHUNK_STRIDE + HELD + thread % 16u, 16u));
#unroll r 4
        result[r] = add_columns(result[r], tile[c * CHUNK_STRIDE + thread / 16u * 4u + r], walked);
#end
    }
    workgroupBarrier();
    return result;
}

// The products of the first vectors, and of the second. A chunk of each is loaded at once, so that a
// thread waits for memory once for both.
fn products(walk: Walk, stop: Stop, thread: u32) -> array<mat4x4f, 2> {
    var first = mat4x4f();
    var second = mat4x4f();
    for (var quad = 0u; quad < max(KEY_QUADS, SECOND_QUADS); quad += CHUNK_QUADS) {
        let of_first = load_features(walk, stop, false, quad, thread);
#if SECOND_QUADS
        let of_second = load_features(walk, stop, true, quad, thread);
#end
        if KEY_QUADS >= SECOND_QUADS || quad < KEY_QUADS { first = add_products(first, of_first, false, quad, thread); }
#if SECOND_QUADS
        if SECOND_QUADS >= KEY_QUADS || quad < SECOND_QUADS { second = add_products(second, of_second, true, quad, thread); }
#end
    }
    return array(first, second);
}

// Which vector a chunk of the sums belongs to, and a thread's quad of it.
struct Chunk {
    second: bool,
    quad: u32,
}

fn chunk_at(index: u32, thread: u32) -> Chunk {
    let first_chunks = div_ceil(KEY_QUADS, 16u);
    let second = index >= first_chunks;
    return Chunk(second, 16u * (index - select(0u, first_chunks, second)) + thread % 16u);
}

// Each chunk of the sums takes the walked items' vectors in steps of CHUNK_ITEMS. A thread starts
// to load its share of the next step before it waits for this one's.
const CHUNK_STEPS = WALKED / CHUNK_ITEMS;
var<private> next_vectors: array<vec4f, VECTOR_PASSES>;

// `step` counts from the workgroup's first chunk.
fn load_vectors(walk: Walk, stop: Stop, first_chunk: u32, step: u32, thread: u32) {
    if step < PART_CHUNKS * CHUNK_STEPS {
        let chunk = chunk_at(min(first_chunk + step / CHUNK_STEPS, CHUNKS - 1u), thread);
        let quad = min(chunk.quad, quads_of(chunk.second) - 1u);
#unroll i VECTOR_PASSES
        let item = step % CHUNK_STEPS * CHUNK_ITEMS + (thread + i * THREADS) / 16u;
        next_vectors[i] = walked_quad(walked_starts(walk, stop, item), chunk.second, quad);
#end
    }
}

// Chunk `c` of the part. Summing a stop apart before it joins keeps long walks accurate.
fn summed(walk: Walk, stop: Stop, multipliers: Multipliers, first_chunk: u32, c: u32, thread: u32) -> mat4x4f {
    let own = thread / 16u * 4u * MULTIPLIER_STRIDE;
    let second = chunk_at(first_chunk + c, thread).second;
#unroll r 4
    tile[own + r * MULTIPLIER_STRIDE + thread % 16u] = select(multipliers.first[r], multipliers.second[r], second);
#end
    var fresh = mat4x4f();
    for (var first = 0u; first < WALKED; first += CHUNK_ITEMS) {
        let staged = next_vectors;
        load_vectors(walk, stop, first_chunk, c * CHUNK_STEPS + first / CHUNK_ITEMS + 1u, thread);
#unroll i VECTOR_PASSES
        tile[VECTORS_AT + thread + i * THREADS] = tamed(staged[i]);
#end
        workgroupBarrier();
        for (var j = 0u; j < CHUNK_ITEMS / 4u; j++) {
            let vectors = four_staged(VECTORS_AT + j * 64u + thread % 16u, 16u);
#unroll r 4
            fresh[r] = add_columns(fresh[r], tile[own + r * MULTIPLIER_STRIDE + first / 4u + j], vectors);
#end
        }
        workgroupBarrier();
    }
    return fresh;
}

// Whether `mask` and `bias` leave nothing of this stop to compute.
fn is_all_hidden(turn: u32, keys: vec4u) -> bool {
    if any_is_visible(keys) { atomicStore(&last_visible_turn, turn); }
    return workgroupUniformLoad(&last_visible_turn) != turn;
}

fn store_temperatures(walk: Walk, thread: u32) {
    tile[thread] = of_temperatures;
    workgroupBarrier();
    if thread >= HELD { return; }
    var sum = 0.0;
    for (var lane = 0u; lane < 16u; lane++) { sum += tile[thread / 4u * 16u + lane][thread % 4u]; }
    store_sums(walk, sums_start(walk, thread), KEY_QUADS, vec4f(sum));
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
    let first_chunk = (group - segment.first_group) % PARTS * PART_CHUNKS;
    let walk = walk_of(segment, (group - segment.first_group) / PARTS);
    if q_BF16 && fits_f16(segment, walk.work.batch, walk.work.kv_head) { return; }
    if walk.begin == walk.end && segment.accumulates != 0u { return; }

    let held = thread / 16u * 4u + vec4u(0u, 1u, 2u, 3u);
    open_held(walk, held);
    if thread == 0u { atomicStore(&last_visible_turn, NONE); }
    workgroupBarrier();

    var next = first_stop(walk);
    for (var turn = walk.begin; turn < walk.end; turn++) {
        let stop = next;
        next = next_stop(walk, stop);
        let walked = thread % 16u * 4u + vec4u(0u, 1u, 2u, 3u);
        var keys = vec4u(0u);
        if MASK || BIAS {
            keys = open_stop(walk, stop, held, walked);
            if is_all_hidden(turn, keys) { continue; }
        }
        let both = products(walk, stop, thread);
        // As late as can be, since the rows take registers.
        if !MASK && !BIAS { keys = open_stop(walk, stop, held, walked); }
        let multipliers = multipliers_of(keys, both[0], both[1]);
        load_vectors(walk, stop, first_chunk, 0u, thread);
#unroll c PART_CHUNKS
        if first_chunk + c < CHUNKS { sums[c] += summed(walk, stop, multipliers, first_chunk, c, thread); }
#end
    }

#unroll c PART_CHUNKS
    let chunk = chunk_at(first_chunk + c, thread);
    if first_chunk + c < CHUNKS && chunk.quad < quads_of(chunk.second) {
#unroll r 4
        store_sums(walk, sums_start(walk, held[r]), select(0u, KEY_QUADS, chunk.second) + chunk.quad, sums[c][r]);
#end
    }
#end
    if SUMS_TEMPERATURE && first_chunk == 0u { store_temperatures(walk, thread); }
}
