// The outer items' sums, which stay in matrices. Matrices have no element access, so to scale or
// store the sums a kernel passes them through `products`, TILE_KEYS features at a time.

#use matrices

#if SUM_BLOCKS
const CHUNK_STRIDE = TILE_QUADS + 1u;

var<private> sums: array<Sum, PADDED_SUM_BLOCKS>;

fn clear_sums() {
    // Mesa 25.0's AMD driver leaves garbage in a variable that starts as `Sum()`, but not in a copy.
    let zero = Sum();
#unroll f PADDED_SUM_BLOCKS
    sums[f] = zero;
#end
}

fn set_multipliers(thread: u32, i: u32, multipliers: vec4f) {
    set_operand(thread / PAIR_LANES * MULTIPLIER_STRIDE + pair_quad(thread, i), Operand(multipliers));
}

// A barrier must come between writing the multipliers and this.
fn add_tile() {
    for (var waiting = has_strip; waiting; waiting = false) {
        for (var inner = 0u; inner < TILE_KEYS; inner += MATRIX_SIZE) {
            // A row for each outer item, so transposed where those are keys.
            let multipliers = outer_multipliers(pairs_at(inner, MULTIPLIER_STRIDE), MULTIPLIER_STRIDE);
#unroll f SUM_BLOCKS
            let vectors = summed_block(SUMMED_AT + f * MATRIX_SIZE * SUMMED_STRIDE + inner / 4u, SUMMED_STRIDE);
            sums[f] = coopMultiplyAdd(multipliers, vectors, sums[f]);
#end
        }
    }
    workgroupBarrier();
}

fn outer_multipliers(at: u32, stride: u32) -> Left {
#if KEYS_ARE_OUTER
    return coopLoad<Left>(&memory.operands[QUAD * at], QUAD * stride);
#else
    return coopLoadT<Left>(&memory.operands[QUAD * at], QUAD * stride);
#end
}

fn summed_block(at: u32, stride: u32) -> Right {
    return coopLoad<Right>(&memory.operands[QUAD * at], QUAD * stride);
}

// Stores the first chunk of the sums, and shifts the rest along. That keeps the callers' loops over
// chunks free of variable indices, which matrices cannot have.
fn take_chunk() {
    for (var waiting = has_strip; waiting; waiting = false) {
#unroll f CHUNK_BLOCKS
        store_products(sums[f], strip * CHUNK_STRIDE + f * BLOCK_QUADS, CHUNK_STRIDE);
#end
#unroll f PADDED_SUM_BLOCKS
        sums[f] = sums[min(f + CHUNK_BLOCKS, PADDED_SUM_BLOCKS - 1u)];
#end
    }
    workgroupBarrier();
}

// Where a quad of the chunk lies, of outer item `thread / OUTER_LANES`.
fn chunk_at(thread: u32, quad: u32) -> u32 {
    return thread / OUTER_LANES * CHUNK_STRIDE + quad;
}

// Loads the chunk into the place that `take_chunk` left free.
fn return_chunk() {
    workgroupBarrier();
    for (var waiting = has_strip; waiting; waiting = false) {
#unroll f CHUNK_BLOCKS
        sums[PADDED_SUM_BLOCKS - CHUNK_BLOCKS + f] = coopLoadT<Sum>(&memory.products[QUAD * (strip * CHUNK_STRIDE + f * BLOCK_QUADS)], QUAD * CHUNK_STRIDE);
#end
    }
    workgroupBarrier();
}

// Where a quad of the summed vectors lies: four items of one feature.
fn summed_at(index: u32) -> u32 {
    return SUMMED_AT + index / TILE_QUADS * SUMMED_STRIDE + index % TILE_QUADS;
}

const SUMMED_QUADS = SUM_BLOCKS * MATRIX_SIZE * TILE_QUADS;

// In a matrix product a multiplier of 0 does not hide a NaN, so each becomes 0 too.
fn clear_non_finite(thread: u32) {
    for (var i = thread; i < SUMMED_QUADS; i += THREADS) {
        let x = vec4f(operand_at(summed_at(i)));
        set_operand(summed_at(i), Operand(bitcast<vec4f>(select(bitcast<vec4u>(x), vec4u(0u), loaded_non_finite(x)))));
    }
}
#end
