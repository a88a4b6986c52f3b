// What the kernels on cooperative matrices share: staging, both products, and the sums.
//
// A workgroup holds TILE_ROWS items of one side, queries or (BY_KEY) keys, and walks the other side
// TILE_KEYS at a time. A query has two vectors, `q` and `d_out`, and a key has `k` and `v`. Each
// subgroup takes a strip of SIZE held items, whose sums stay in matrices for the whole walk. For each
// tile:
//
// 1. `stage_fetched` puts the walked items in workgroup memory, and `fetch` starts the next loads.
// 2. `multiply_tile` stores the products of each query with each key.
// 3. PAIR_LANES threads share a query. They read its products, and write what multiplies each pair.
// 4. `add_tile` adds the walked vectors, times those multipliers, to the sums.
//
// Queries are always on the left and features always in one order, so every pass gets the very same
// scores. No subgroup operation is used: one driver is reported to crash on a module that has both.

#if HALVES
alias Element = f16;
#else
alias Element = f32;
#end
alias Operand = vec4<Element>;

#if SIZE_16
alias Left = coop_mat16x16<Element, A>;
alias Right = coop_mat16x16<Element, B>;
alias Sum = coop_mat16x16<f32, C>;
#else
alias Left = coop_mat8x8<Element, A>;
alias Right = coop_mat8x8<Element, B>;
alias Sum = coop_mat8x8<f32, C>;
#end

// Places and strides count in quads of four elements. The launcher lays out `operands`: the walked
// first vectors, then the second, and at SUMMED_AT those to be summed, transposed. The multipliers
// replace the first two.
const BLOCK_QUADS = SIZE / 4u;
const TILE_QUADS = TILE_KEYS / 4u;
const PRODUCT_STRIDE = PAIR_QUADS + 1u;
const SECOND_PRODUCTS_AT = PAIR_ROWS * PRODUCT_STRIDE;

// Matrices must lie at multiples of 16 bytes, and a driver aligns a variable only to its elements. So
// this is the only workgroup variable, it opens with a vector, and its arrays are multiples of 16
// bytes long. Each kernel defines its own `Signals`, which has `last_visible_turn`.
struct Memory {
#if SCALAR_MEMORY
    alignment: vec4f,
    products: array<f32, 4u * PRODUCT_QUADS>,
    operands: array<Element, 4u * OPERAND_QUADS>,
#else
    products: array<vec4f, PRODUCT_QUADS>,
    operands: array<Operand, OPERAND_QUADS>,
#end
    signals: Signals,
}

var<workgroup> memory: Memory;

// Metal loads matrices only through pointers to scalars.
#if SCALAR_MEMORY
const QUAD = 4u;

fn operand_at(at: u32) -> Operand {
    return Operand(memory.operands[4u * at], memory.operands[4u * at + 1u], memory.operands[4u * at + 2u], memory.operands[4u * at + 3u]);
}

fn product_at(at: u32) -> vec4f {
    return vec4f(memory.products[4u * at], memory.products[4u * at + 1u], memory.products[4u * at + 2u], memory.products[4u * at + 3u]);
}

fn set_operand(at: u32, value: Operand) {
#unroll i 4
    memory.operands[4u * at + i] = value[i];
#end
}

fn set_product(at: u32, value: vec4f) {
#unroll i 4
    memory.products[4u * at + i] = value[i];
#end
}
#else
const QUAD = 1u;

fn operand_at(at: u32) -> Operand { return memory.operands[at]; }
fn product_at(at: u32) -> vec4f { return memory.products[at]; }
fn set_operand(at: u32, value: Operand) { memory.operands[at] = value; }
fn set_product(at: u32, value: vec4f) { memory.products[at] = value; }
#end

// The first held item of this subgroup's strip.
var<private> strip: u32;
// A low tile has SPARE_SUBGROUPS, which only stage and weigh. naga refuses matrices under such an
// `if`, so loops of one turn stand in for it.
var<private> has_strip: bool;
// The powers of two that bring `q`, `k` and `v` into f16's range.
var<private> exponents: vec3i = vec3i(0);

// Matrices need full subgroups, one for each strip, as Vulkan and Metal promise for a workgroup of
// this size. On a driver that gives less, a kernel's results are NaN, so it fails its known problem.
var<private> lacks_subgroups: bool;

fn check_subgroups(count: u32, size: u32) {
    lacks_subgroups = count * size != THREADS || count * SIZE < TILE_ROWS;
}

fn open_strip(subgroup: u32, s: Segment, batch: u32, kv_head: u32, thread: u32) {
    if thread == 0u { atomicStore(&memory.signals.last_visible_turn, NONE); }
    has_strip = !SPARE_SUBGROUPS || subgroup * SIZE < TILE_ROWS;
    // The launcher allows for the widest subgroups. Of narrower ones, several repeat each strip.
    strip = subgroup * SIZE % TILE_ROWS;
    if SCALED { exponents = scaling_of(s, batch, kv_head).exponents; }
}

fn power_of_two(exponent: i32) -> f32 {
    return bitcast<f32>(u32(exponent + 127) << 23u);
}

fn scaled(x: vec4f, exponent: i32) -> vec4f {
    return select(x, x * power_of_two(exponent), SCALED);
}

// f16 is staged as it was loaded, since compilers keep a round trip through f32.
fn q_operand(loaded: q_Loaded) -> Operand {
#if q_NATIVE
    return loaded;
#else
    return Operand(scaled(q_widen(loaded), exponents.x));
#end
}

fn k_operand(loaded: k_Loaded) -> Operand {
#if k_NATIVE
    return loaded;
#else
    return Operand(scaled(k_widen(loaded), exponents.y));
#end
}

#if SECOND_QUADS
fn v_operand(loaded: v_Loaded) -> Operand {
#if v_NATIVE
    return loaded;
#else
    return Operand(scaled(v_widen(loaded), exponents.z));
#end
}
#end

#if BY_KEY
alias Held = Right;
alias FirstLoaded = q_Loaded;
fn held_first(start: u32, quad: u32, part: u32) -> Operand { return k_operand(k_load(start, quad)); }
fn load_first(start: u32, quad: u32) -> FirstLoaded { return q_load(start, quad); }
fn widen_first(loaded: FirstLoaded) -> vec4f { return q_widen(loaded); }
fn first_operand(loaded: FirstLoaded) -> Operand { return q_operand(loaded); }
#if SECOND_QUADS
alias SecondLoaded = stats_Loaded;
fn held_second(start: u32, quad: u32) -> Operand { return v_operand(v_load(start, quad)); }
fn load_second(start: u32, quad: u32) -> SecondLoaded { return stats_load(start, quad); }
fn second_operand(loaded: SecondLoaded) -> Operand { return Operand(stats_widen(loaded)); }
#end

fn held_block(at: u32, stride: u32) -> Held { return coopLoad<Right>(&memory.operands[QUAD * at], QUAD * stride); }

fn multiply_block(held: Held, at: u32, stride: u32, sum: Sum) -> Sum {
    return coopMultiplyAdd(coopLoadT<Left>(&memory.operands[QUAD * at], QUAD * stride), held, sum);
}

fn pairs_at(walked: u32, stride: u32) -> u32 { return walked * stride + strip / 4u; }
#else
alias Held = Left;
alias FirstLoaded = k_Loaded;
#if SPLITS_QUERIES
// An f32 query is held as two f16 vectors that add up to half of it, which is in range even rotated.
fn held_first(start: u32, quad: u32, part: u32) -> Operand {
    let half = 0.5 * q_quad(start, quad);
    let high = bitcast<vec4f>(bitcast<vec4u>(half) & vec4u(0xffffe000u));
    return Operand(select(high, select(half - high, vec4f(0.0), is_not_finite(half)), part == 1u));
}
#else
fn held_first(start: u32, quad: u32, part: u32) -> Operand { return q_operand(q_load(start, quad)); }
#end
fn load_first(start: u32, quad: u32) -> FirstLoaded { return k_load(start, quad); }
fn widen_first(loaded: FirstLoaded) -> vec4f { return k_widen(loaded); }
fn first_operand(loaded: FirstLoaded) -> Operand { return k_operand(loaded); }
#if SECOND_BLOCKS
fn held_second(start: u32, quad: u32) -> Operand { return Operand(stats_quad(start, quad)); }
#end
#if SECOND_QUADS
alias SecondLoaded = v_Loaded;
fn load_second(start: u32, quad: u32) -> SecondLoaded { return v_load(start, quad); }
fn second_operand(loaded: SecondLoaded) -> Operand { return v_operand(loaded); }
#end

fn held_block(at: u32, stride: u32) -> Held { return coopLoadT<Left>(&memory.operands[QUAD * at], QUAD * stride); }

fn multiply_block(held: Held, at: u32, stride: u32, sum: Sum) -> Sum {
    return coopMultiplyAdd(held, coopLoad<Right>(&memory.operands[QUAD * at], QUAD * stride), sum);
}

fn pairs_at(walked: u32, stride: u32) -> u32 { return strip * stride + walked / 4u; }
#end

// Features past a vector's end are 0, up to a whole block.
fn padded(x: Operand, quad: u32, quads: u32) -> Operand {
    return select(Operand(), x, quads % BLOCK_QUADS == 0u || quad < quads);
}

const HELD_LANES = THREADS / TILE_ROWS;

// Held vectors come in through `operands`, and stay there unless they go on into registers.
#if IN_REGISTERS
var<private> first_held: array<Held, HELD_BLOCKS>;
#if SECOND_BLOCKS
var<private> second_held: array<Held, SECOND_BLOCKS>;
#end
#end

// `starts` are those of the vectors of held item `thread / HELD_LANES`.
fn hold(starts: vec2u, thread: u32) {
    let item = thread / HELD_LANES;
#unroll i FIRST_HELD_PASSES
    let at = min(thread % HELD_LANES + i * HELD_LANES, HELD_BLOCKS * BLOCK_QUADS - 1u);
    let quad = at % (FIRST_BLOCKS * BLOCK_QUADS);
    let operand = held_first(starts.x, min(quad, KEY_QUADS - 1u), at / (FIRST_BLOCKS * BLOCK_QUADS));
    set_operand(FIRST_HELD_AT + item * HELD_STRIDE + at, padded(operand, quad, KEY_QUADS));
#end
    workgroupBarrier();
#if IN_REGISTERS
#unroll f HELD_BLOCKS
    first_held[f] = held_block(strip * HELD_STRIDE + f * BLOCK_QUADS, HELD_STRIDE);
#end
    workgroupBarrier();
#end
#if SECOND_BLOCKS
#unroll i SECOND_HELD_PASSES
    let quad = min(thread % HELD_LANES + i * HELD_LANES, SECOND_BLOCKS * BLOCK_QUADS - 1u);
    set_operand(SECOND_HELD_AT + item * SECOND_STRIDE + quad, padded(held_second(starts.y, min(quad, SECOND_QUADS - 1u)), quad, SECOND_QUADS));
#end
#if IN_REGISTERS
    workgroupBarrier();
#unroll f SECOND_BLOCKS
    second_held[f] = held_block(strip * SECOND_STRIDE + f * BLOCK_QUADS, SECOND_STRIDE);
#end
    workgroupBarrier();
#end
#end
}

// A thread fetches a quad of four neighbouring items in each pass, which it can then transpose.
fn fetched_items(thread: u32) -> vec4u {
    return thread / 4u % TILE_QUADS * 4u + vec4u(0u, 1u, 2u, 3u);
}

fn fetched_quad(thread: u32, turn: u32) -> u32 {
    return (thread + turn * THREADS) / TILE_KEYS * 4u + thread % 4u;
}

// The first test is a constant, and spares full turns the second.
fn is_staged(quad: u32, turn: u32, quads: u32) -> bool {
    let padded_quads = div_ceil(quads, BLOCK_QUADS) * BLOCK_QUADS;
    return (turn + 1u) * THREADS / TILE_QUADS <= padded_quads || quad < padded_quads;
}

var<private> first_fetched: array<array<FirstLoaded, 4>, FIRST_PASSES>;
#if SECOND_QUADS
var<private> second_fetched: array<array<SecondLoaded, 4>, SECOND_PASSES>;
#end

// The starts are those of `fetched_items`.
fn fetch(first_starts: vec4u, second_starts: vec4u, thread: u32) {
#unroll i FIRST_PASSES
#unroll j 4
    first_fetched[i][j] = load_first(first_starts[j], min(fetched_quad(thread, i), KEY_QUADS - 1u));
#end
#end
#if SECOND_QUADS
#unroll i SECOND_PASSES
#unroll j 4
    second_fetched[i][j] = load_second(second_starts[j], min(fetched_quad(thread, i), SECOND_QUADS - 1u));
#end
#end
#end
}

// Stages a quad of four items, for a product over features, or for a sum over items, or both.
fn stage_block(block: array<Operand, 4>, quad: u32, at: u32, stride: u32, is_summed: bool, thread: u32) {
    let items = fetched_items(thread);
#unroll j 4
    if stride > 0u { set_operand(at + items[j] * stride + quad, block[j]); }
    if is_summed { set_operand(SUMMED_AT + (4u * quad + j) * SUMMED_STRIDE + items.x / 4u, Operand(block[0][j], block[1][j], block[2][j], block[3][j])); }
#end
}

fn fetched_first_are_finite() -> bool {
    var extremes = Extremes();
#unroll i FIRST_PASSES
#unroll j 4
    extremes = extremes_with(extremes, widen_first(first_fetched[i][j]));
#end
#end
    return were_finite(extremes);
}

// A sum of the second vectors that this thread last staged, scaled so that it is finite if they are.
// No hidden key depends on it: a tile that has one is searched element by element.
var<private> staged_sum: Operand;

fn stage_fetched(thread: u32) {
    staged_sum = Operand();
    var block = array<Operand, 4>();
#unroll i FIRST_PASSES
    let quad = fetched_quad(thread, i);
#unroll j 4
    block[j] = padded(first_operand(first_fetched[i][j]), quad, KEY_QUADS);
#end
    if is_staged(quad, i, KEY_QUADS) { stage_block(block, quad, 0u, FIRST_STRIDE, SUM_BLOCKS > 0u && !SUMS_SECOND_VECTORS, thread); }
#end
#if SECOND_QUADS
#unroll i SECOND_PASSES
    let quad = fetched_quad(thread, i);
#unroll j 4
    block[j] = padded(second_operand(second_fetched[i][j]), quad, SECOND_QUADS);
    staged_sum = fma(block[j], Operand(0x1p-8), staged_sum);
#end
    if is_staged(quad, i, SECOND_QUADS) { stage_block(block, quad, SECOND_AT, SECOND_STRIDE, SUMS_SECOND_VECTORS, thread); }
#end
#end
    workgroupBarrier();
}

#if IN_REGISTERS
fn multiply_strip() {
    let zero = Sum();
    for (var walked = 0u; walked < TILE_KEYS; walked += SIZE) {
        var sum = zero;
#unroll f HELD_BLOCKS
        sum = multiply_block(first_held[f], walked * FIRST_STRIDE + f % FIRST_BLOCKS * BLOCK_QUADS, FIRST_STRIDE, sum);
#end
        store_products(sum, pairs_at(walked, PRODUCT_STRIDE), PRODUCT_STRIDE);
#if SECOND_BLOCKS
        sum = zero;
#unroll f SECOND_BLOCKS
        sum = multiply_block(second_held[f], SECOND_AT + walked * SECOND_STRIDE + f * BLOCK_QUADS, SECOND_STRIDE, sum);
#end
        store_products(sum, SECOND_PRODUCTS_AT + pairs_at(walked, PRODUCT_STRIDE), PRODUCT_STRIDE);
#end
    }
}
#else
struct Vectors {
    at: u32,
    stride: u32,
    blocks: u32,
}

// Each held block is loaded once, for all the walked items.
fn multiply_vectors(held: Vectors, walked: Vectors, to: u32) {
    let zero = Sum();
    var block_sums: array<Sum, CHUNK_BLOCKS>;
#unroll w CHUNK_BLOCKS
    block_sums[w] = zero;
#end
    for (var f = 0u; f < held.blocks; f++) {
        let block = held_block(held.at + strip * held.stride + f * BLOCK_QUADS, held.stride);
#unroll w CHUNK_BLOCKS
        block_sums[w] = multiply_block(block, walked.at + w * SIZE * walked.stride + f % walked.blocks * BLOCK_QUADS, walked.stride, block_sums[w]);
#end
    }
#unroll w CHUNK_BLOCKS
    store_products(block_sums[w], to + pairs_at(w * SIZE, PRODUCT_STRIDE), PRODUCT_STRIDE);
#end
}

fn multiply_strip() {
    multiply_vectors(Vectors(FIRST_HELD_AT, HELD_STRIDE, HELD_BLOCKS), Vectors(0u, FIRST_STRIDE, FIRST_BLOCKS), 0u);
#if SECOND_BLOCKS
    multiply_vectors(Vectors(SECOND_HELD_AT, SECOND_STRIDE, SECOND_BLOCKS), Vectors(SECOND_AT, SECOND_STRIDE, SECOND_BLOCKS), SECOND_PRODUCTS_AT);
#end
}
#end

fn multiply_tile() {
    for (var waiting = has_strip; waiting; waiting = false) { multiply_strip(); }
    workgroupBarrier();
}

fn store_products(sum: Sum, at: u32, stride: u32) {
    let first = QUAD * at;
    let step = QUAD * stride;
    coopStoreT(sum, &memory.products[first], step);
}

// Of the tile's keys, counted in quads, a thread's `i`-th.
fn pair_quad(thread: u32, i: u32) -> u32 {
    return thread % PAIR_LANES + i * PAIR_LANES;
}

fn pair_keys(first_key: u32, thread: u32, i: u32) -> vec4u {
    return first_key + 4u * pair_quad(thread, i) + vec4u(0u, 1u, 2u, 3u);
}

fn pair_products(at: u32, thread: u32, i: u32) -> vec4f {
    return product_at(at + thread / PAIR_LANES * PRODUCT_STRIDE + pair_quad(thread, i));
}

fn pair_scores(thread: u32, i: u32) -> vec4f {
    return scaled(pair_products(0u, thread, i), -exponents.x - exponents.y) * select(1.0, 2.0, SPLITS_QUERIES);
}

// Whether `mask` and `bias` leave nothing of this tile to compute.
fn is_all_hidden(turn: u32, row: Row, first_key: u32, thread: u32) -> bool {
    if !MASK && !BIAS { return false; }
    var visible = false;
#unroll i LANE_QUADS
    visible |= sees_any(row, pair_keys(first_key, thread, i));
#end
    if visible { atomicStore(&memory.signals.last_visible_turn, turn); }
    return workgroupUniformLoad(&memory.signals.last_visible_turn) != turn;
}
