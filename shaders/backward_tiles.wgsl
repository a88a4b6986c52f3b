// Attention's backward pass as register-tiled matrix products, laid out as in `prefill`.
//
// A workgroup holds HELD queries or keys and walks the other side 64 at a time; `common/sides.wgsl`
// says what the two passes hold. Its threads form a grid 16 wide. For the products a thread takes 4
// held items by 4 walked ones, and for the sums the same held items by 4 features of every 64. Sums
// too wide for registers are divided among PARTS workgroups, which each make the products again.

#use state
#use row
#use logits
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

fn products(walk: Walk, stop: Stop, second: bool, thread: u32) -> mat4x4f {
    var result = mat4x4f();
    let quads = quads_of(second);
    for (var first_quad = 0u; first_quad < quads; first_quad += CHUNK_QUADS) {
        let staged = thread % CHUNK_QUADS * CHUNK_STRIDE;
        let quad = min(first_quad + thread % CHUNK_QUADS, quads - 1u);
#unroll i HELD_PASSES
        let item = (thread + i * THREADS) / CHUNK_QUADS;
        tile[staged + item] = held_quad(held_starts(walk, item), second, quad);
#end
#unroll i WALKED_PASSES
        let item = (thread + i * THREADS) / CHUNK_QUADS;
        tile[staged + HELD + item % 4u * 16u + item / 4u] = walked_quad(walked_starts(walk, stop, item), second, quad);
#end
        workgroupBarrier();
        for (var c = 0u; c < min(CHUNK_QUADS, quads - first_quad); c++) {
            let walked = transpose(four_staged(c * CHUNK_STRIDE + HELD + thread % 16u, 16u));
#unroll r 4
            result[r] = add_columns(result[r], tile[c * CHUNK_STRIDE + thread / 16u * 4u + r], walked);
#end
        }
        workgroupBarrier();
    }
    return result;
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

// Summing a stop apart before it joins keeps long walks accurate.
fn summed(walk: Walk, stop: Stop, multipliers: Multipliers, chunk: Chunk, thread: u32) -> mat4x4f {
    let own = thread / 16u * 4u * MULTIPLIER_STRIDE;
#unroll r 4
    tile[own + r * MULTIPLIER_STRIDE + thread % 16u] = select(multipliers.first[r], multipliers.second[r], chunk.second);
#end
    var fresh = mat4x4f();
    let quad = min(chunk.quad, quads_of(chunk.second) - 1u);
    for (var first = 0u; first < WALKED; first += CHUNK_ITEMS) {
#unroll i VECTOR_PASSES
        let starts = walked_starts(walk, stop, first + (thread + i * THREADS) / 16u);
        tile[VECTORS_AT + thread + i * THREADS] = tamed(walked_quad(starts, chunk.second, quad));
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
    if !MASK && !BIAS { return false; }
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
    if walk.begin == walk.end && segment.accumulates != 0u { return; }

    let held = thread / 16u * 4u + vec4u(0u, 1u, 2u, 3u);
    open_held(walk, held);
    if thread == 0u { atomicStore(&last_visible_turn, NONE); }
    workgroupBarrier();

    var next = first_stop(walk);
    for (var turn = walk.begin; turn < walk.end; turn++) {
        let stop = next;
        next = next_stop(walk, stop);
        let keys = open_stop(walk, stop, held, thread % 16u * 4u + vec4u(0u, 1u, 2u, 3u));
        if is_all_hidden(turn, keys) { continue; }
        let scores = products(walk, stop, false, thread);
        let multipliers = multipliers_of(keys, scores, products(walk, stop, true, thread));
#unroll c PART_CHUNKS
        if first_chunk + c < CHUNKS { sums[c] += summed(walk, stop, multipliers, chunk_at(first_chunk + c, thread), thread); }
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
