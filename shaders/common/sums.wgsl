// The weighted values of a tile of rows, spread over a grid of threads 16 wide. A thread has ROWS
// rows by 4 features of every 64.

#if VALUE_DIM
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
    for (var i = 0u; i < div_ceil(seg.value_dim, 64u) * ROWS; i++) {
        store_row_values(thread / 16u * ROWS + i % ROWS, 16u * (i / ROWS) + thread % 16u, sums[0][0]);
#unroll c VALUE_CHUNKS
#unroll r ROWS
        sums[c][r] = sums[min(c + (r + 1u) / ROWS, VALUE_CHUNKS - 1u)][(r + 1u) % ROWS];
#end
#end
    }
#end
}
