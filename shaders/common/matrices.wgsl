// What the kernels on cooperative matrices share: staging, both products, and the sums.
//
// A workgroup takes TILE_ROWS outer items, which are queries or (KEYS_ARE_OUTER) keys, and loops over
// the others, the inner items, TILE_KEYS at a time. Each item has a qk vector, which is `q` or `k`,
// and a value vector, which is `d_out` or `v`. Each subgroup takes a strip of MATRIX_SIZE outer
// items, whose sums stay in matrices for the whole loop. For each tile:
//
// 1. `stage_fetched` puts the inner items in workgroup memory, and `fetch` starts the next loads.
// 2. `multiply_tile` stores the products of each query with each key.
// 3. PAIR_LANES threads share a query. They read its products, and write what multiplies each pair.
// 4. `add_tile` adds the inner vectors, times those multipliers, to the sums.
//
// Queries are always on the left and features always in one order, so every pass gets the very same
// scores. No subgroup operation is used: one driver is reported to crash on a module that has both.

#use logits
#use bf16_scaling

#if HALVES
alias Element = f16;
#else
alias Element = f32;
#end
alias Operand = vec4<Element>;

#if IS_16_BY_16
alias Left = coop_mat16x16<Element, A>;
alias Right = coop_mat16x16<Element, B>;
alias Sum = coop_mat16x16<f32, C>;
#else
alias Left = coop_mat8x8<Element, A>;
alias Right = coop_mat8x8<Element, B>;
alias Sum = coop_mat8x8<f32, C>;
#end

// Places and strides count in quads of four elements. The launcher lays out `operands`: the inner
// qk vectors, then the value vectors, and at SUMMED_AT those to be summed, transposed. The
// multipliers replace the first two.
const BLOCK_QUADS = MATRIX_SIZE / 4u;
const TILE_QUADS = TILE_KEYS / 4u;
const PRODUCT_STRIDE = PAIR_QUADS + 1u;
const VALUE_PRODUCTS_AT = PAIR_ROWS * PRODUCT_STRIDE;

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

// The first outer item of this subgroup's strip.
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
    lacks_subgroups = count * size != THREADS || count * MATRIX_SIZE < TILE_ROWS;
}

fn open_strip(subgroup: u32, s: Params, batch: u32, kv_head: u32, thread: u32) {
    if thread == 0u { atomicStore(&memory.signals.last_visible_turn, NONE); }
    has_strip = !SPARE_SUBGROUPS || subgroup * MATRIX_SIZE < TILE_ROWS;
    // The launcher allows for the widest subgroups. Of narrower ones, several repeat each strip.
    strip = subgroup * MATRIX_SIZE % TILE_ROWS;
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

#if VALUE_QUADS
fn v_operand(loaded: v_Loaded) -> Operand {
#if v_NATIVE
    return loaded;
#else
    return Operand(scaled(v_widen(loaded), exponents.z));
#end
}
#end

#if KEYS_ARE_OUTER
alias Outer = Right;
alias QkLoaded = q_Loaded;
fn outer_qk(start: u32, quad: u32, part: u32) -> Operand { return k_operand(k_load(start, quad)); }
fn load_qk(start: u32, quad: u32) -> QkLoaded { return q_load(start, quad); }
fn widen_qk(loaded: QkLoaded) -> vec4f { return q_widen(loaded); }
fn qk_operand(loaded: QkLoaded) -> Operand { return q_operand(loaded); }
#if VALUE_QUADS
alias ValueLoaded = row_gradients_Loaded;
fn outer_value(start: u32, quad: u32) -> Operand { return v_operand(v_load(start, quad)); }
fn load_value(start: u32, quad: u32) -> ValueLoaded { return row_gradients_load(start, quad); }
fn value_operand(loaded: ValueLoaded) -> Operand { return Operand(row_gradients_widen(loaded)); }
#end

fn outer_block(at: u32, stride: u32) -> Outer { return coopLoad<Right>(&memory.operands[QUAD * at], QUAD * stride); }

fn multiply_block(outer: Outer, at: u32, stride: u32, sum: Sum) -> Sum {
    return coopMultiplyAdd(coopLoadT<Left>(&memory.operands[QUAD * at], QUAD * stride), outer, sum);
}

fn pairs_at(inner: u32, stride: u32) -> u32 { return inner * stride + strip / 4u; }
#else
alias Outer = Left;
alias QkLoaded = k_Loaded;
#if SPLITS_QUERIES
// An f32 query is held as two f16 vectors that add up to half of it, which is in range even rotated.
fn outer_qk(start: u32, quad: u32, part: u32) -> Operand {
    let half = 0.5 * q_quad(start, quad);
    let high = bitcast<vec4f>(bitcast<vec4u>(half) & vec4u(0xffffe000u));
    return Operand(select(high, select(half - high, vec4f(0.0), is_not_finite(half)), part == 1u));
}
#else
fn outer_qk(start: u32, quad: u32, part: u32) -> Operand { return q_operand(q_load(start, quad)); }
#end
fn load_qk(start: u32, quad: u32) -> QkLoaded { return k_load(start, quad); }
fn widen_qk(loaded: QkLoaded) -> vec4f { return k_widen(loaded); }
fn qk_operand(loaded: QkLoaded) -> Operand { return k_operand(loaded); }
#if VALUE_BLOCKS
fn outer_value(start: u32, quad: u32) -> Operand { return Operand(row_gradients_quad(start, quad)); }
#end
#if VALUE_QUADS
alias ValueLoaded = v_Loaded;
fn load_value(start: u32, quad: u32) -> ValueLoaded { return v_load(start, quad); }
fn value_operand(loaded: ValueLoaded) -> Operand { return v_operand(loaded); }
#end

fn outer_block(at: u32, stride: u32) -> Outer { return coopLoadT<Left>(&memory.operands[QUAD * at], QUAD * stride); }

fn multiply_block(outer: Outer, at: u32, stride: u32, sum: Sum) -> Sum {
    return coopMultiplyAdd(outer, coopLoad<Right>(&memory.operands[QUAD * at], QUAD * stride), sum);
}

fn pairs_at(inner: u32, stride: u32) -> u32 { return strip * stride + inner / 4u; }
#end

// Features past a vector's end are 0, up to a whole block.
fn padded(x: Operand, quad: u32, quads: u32) -> Operand {
    return select(Operand(), x, quads % BLOCK_QUADS == 0u || quad < quads);
}

const OUTER_LANES = THREADS / TILE_ROWS;

// Outer vectors come in through `operands`, and stay there unless they go on into registers.
#if IN_REGISTERS
var<private> outer_qk_blocks: array<Outer, OUTER_BLOCKS>;
#if VALUE_BLOCKS
var<private> outer_value_blocks: array<Outer, VALUE_BLOCKS>;
#end
#end

// `starts` are those of the vectors of outer item `thread / OUTER_LANES`.
fn load_outer(starts: vec2u, thread: u32) {
    let item = thread / OUTER_LANES;
#unroll i QK_OUTER_PASSES
    let at = min(thread % OUTER_LANES + i * OUTER_LANES, OUTER_BLOCKS * BLOCK_QUADS - 1u);
    let quad = at % (QK_BLOCKS * BLOCK_QUADS);
    let operand = outer_qk(starts.x, min(quad, KEY_QUADS - 1u), at / (QK_BLOCKS * BLOCK_QUADS));
    set_operand(QK_OUTER_AT + item * OUTER_STRIDE + at, padded(operand, quad, KEY_QUADS));
#end
    workgroupBarrier();
#if IN_REGISTERS
#unroll f OUTER_BLOCKS
    outer_qk_blocks[f] = outer_block(strip * OUTER_STRIDE + f * BLOCK_QUADS, OUTER_STRIDE);
#end
    workgroupBarrier();
#end
#if VALUE_BLOCKS
#unroll i VALUE_OUTER_PASSES
    let quad = min(thread % OUTER_LANES + i * OUTER_LANES, VALUE_BLOCKS * BLOCK_QUADS - 1u);
    set_operand(VALUE_OUTER_AT + item * VALUE_STRIDE + quad, padded(outer_value(starts.y, min(quad, VALUE_QUADS - 1u)), quad, VALUE_QUADS));
#end
#if IN_REGISTERS
    workgroupBarrier();
#unroll f VALUE_BLOCKS
    outer_value_blocks[f] = outer_block(strip * VALUE_STRIDE + f * BLOCK_QUADS, VALUE_STRIDE);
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

var<private> qk_fetched: array<array<QkLoaded, 4>, QK_PASSES>;
#if VALUE_QUADS
var<private> value_fetched: array<array<ValueLoaded, 4>, VALUE_PASSES>;
#end

// The starts are those of `fetched_items`.
fn fetch(qk_starts: vec4u, value_starts: vec4u, thread: u32) {
#unroll i QK_PASSES
#unroll j 4
    qk_fetched[i][j] = load_qk(qk_starts[j], min(fetched_quad(thread, i), KEY_QUADS - 1u));
#end
#end
#if VALUE_QUADS
#unroll i VALUE_PASSES
#unroll j 4
    value_fetched[i][j] = load_value(value_starts[j], min(fetched_quad(thread, i), VALUE_QUADS - 1u));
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

fn fetched_qk_are_finite() -> bool {
    var extremes = Extremes();
#unroll i QK_PASSES
#unroll j 4
    extremes = extremes_with(extremes, widen_qk(qk_fetched[i][j]));
#end
#end
    return were_finite(extremes);
}

// A sum of the value vectors that this thread last staged, scaled so that it is finite if they are.
// No hidden key depends on it: a tile that has one is searched element by element.
var<private> staged_sum: Operand;

fn stage_fetched(thread: u32) {
    staged_sum = Operand();
    var block = array<Operand, 4>();
#unroll i QK_PASSES
    let quad = fetched_quad(thread, i);
#unroll j 4
    block[j] = padded(qk_operand(qk_fetched[i][j]), quad, KEY_QUADS);
#end
    if is_staged(quad, i, KEY_QUADS) { stage_block(block, quad, 0u, QK_STRIDE, SUM_BLOCKS > 0u && !SUMS_VALUE_VECTORS, thread); }
#end
#if VALUE_QUADS
#unroll i VALUE_PASSES
    let quad = fetched_quad(thread, i);
#unroll j 4
    block[j] = padded(value_operand(value_fetched[i][j]), quad, VALUE_QUADS);
    staged_sum = fma(block[j], Operand(0x1p-8), staged_sum);
#end
    if is_staged(quad, i, VALUE_QUADS) { stage_block(block, quad, VALUE_AT, VALUE_STRIDE, SUMS_VALUE_VECTORS, thread); }
#end
#end
    workgroupBarrier();
}

#if IN_REGISTERS
fn multiply_strip() {
    let zero = Sum();
    for (var inner = 0u; inner < TILE_KEYS; inner += MATRIX_SIZE) {
        var sum = zero;
#unroll f OUTER_BLOCKS
        sum = multiply_block(outer_qk_blocks[f], inner * QK_STRIDE + f % QK_BLOCKS * BLOCK_QUADS, QK_STRIDE, sum);
#end
        store_products(sum, pairs_at(inner, PRODUCT_STRIDE), PRODUCT_STRIDE);
#if VALUE_BLOCKS
        sum = zero;
#unroll f VALUE_BLOCKS
        sum = multiply_block(outer_value_blocks[f], VALUE_AT + inner * VALUE_STRIDE + f * BLOCK_QUADS, VALUE_STRIDE, sum);
#end
        store_products(sum, VALUE_PRODUCTS_AT + pairs_at(inner, PRODUCT_STRIDE), PRODUCT_STRIDE);
#end
    }
}
#else
struct Vectors {
    at: u32,
    stride: u32,
    blocks: u32,
}

// Each outer block is loaded once, for all the inner items.
fn multiply_vectors(outer: Vectors, inner: Vectors, to: u32) {
    let zero = Sum();
    var block_sums: array<Sum, CHUNK_BLOCKS>;
#unroll w CHUNK_BLOCKS
    block_sums[w] = zero;
#end
    for (var f = 0u; f < outer.blocks; f++) {
        let block = outer_block(outer.at + strip * outer.stride + f * BLOCK_QUADS, outer.stride);
#unroll w CHUNK_BLOCKS
        block_sums[w] = multiply_block(block, inner.at + w * MATRIX_SIZE * inner.stride + f % inner.blocks * BLOCK_QUADS, inner.stride, block_sums[w]);
#end
    }
#unroll w CHUNK_BLOCKS
    store_products(block_sums[w], to + pairs_at(w * MATRIX_SIZE, PRODUCT_STRIDE), PRODUCT_STRIDE);
#end
}

fn multiply_strip() {
    multiply_vectors(Vectors(QK_OUTER_AT, OUTER_STRIDE, OUTER_BLOCKS), Vectors(0u, QK_STRIDE, QK_BLOCKS), 0u);
#if VALUE_BLOCKS
    multiply_vectors(Vectors(VALUE_OUTER_AT, VALUE_STRIDE, VALUE_BLOCKS), Vectors(VALUE_AT, VALUE_STRIDE, VALUE_BLOCKS), VALUE_PRODUCTS_AT);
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

// Whether the masks and `bias` leave nothing of this tile to compute.
fn is_all_hidden(turn: u32, cover: u32, row: Row, first_key: u32, thread: u32) -> bool {
    var is_hidden = cover == COVER_EMPTY;
#if MAY_HIDE_TILES
    if needs_a_look(cover) {
        var visible = false;
#unroll i LANE_QUADS
        visible |= sees_any(row, pair_keys(first_key, thread, i));
#end
        if visible { atomicStore(&memory.signals.last_visible_turn, turn); }
        is_hidden = workgroupUniformLoad(&memory.signals.last_visible_turn) != turn;
    }
#end
    return is_hidden;
}
