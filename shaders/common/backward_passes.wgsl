// How attention's backward kernels divide a segment. Each runs twice, so that no sum is shared.
//
// A workgroup takes one tile of the outer axis, and loops over tiles of the inner one. An item is a
// row or a key.
//
// | pass  | outer items | inner items               | sums                                 |
// | ----- | ----------- | ------------------------- | ------------------------------------ |
// | dQ    | rows        | keys                      | d_q, and each row's d_temperature    |
// | dK/dV | keys        | each head's rows, in turn | d_k and d_v                          |
//
// Each item has a qk vector, which is `q` or `k`, and a value vector, which is `d_out` or `v`.
// Products of the qk vectors are the scores, and those of the value vectors are the weights'
// gradients. `row_gradients` has each row's gradient and then its `d_out`. Each split has its own
// `gradient_sums`.
//
// With HAS_PAIR_SUMS a dQ pass sums none of those, and adds to `pair_sums.wgsl` instead.

#use tiles

const OUTER = TILE_ROWS;
const INNER = TILE_KEYS;
// In the elements that `row_gradients` is bound as.
const D_OUT_AT = ROW_GRADIENT_WORDS * select(2u, 1u, row_gradients_WORD);

struct InnerLoop {
    // Its `first_row` is the first outer item.
    work: Work,
    // Its share of the inner tiles.
    begin: u32,
    end: u32,
    mask: MaskBand,
    // Whether it has no outer item, as a tile of packed sequences may.
    is_idle: bool,
#if DKV_PASS
    // The queries that may see the keys.
    queries: vec2u,
#else
    span: Span,
#end
}

// Where an item's qk vector starts, and its value vector.
fn query_starts(place: Place) -> vec2u {
    return vec2u(row_start(params.q, place), row_start(params.row_gradients, place) + D_OUT_AT);
}

fn key_starts(work: Work, key: u32) -> vec2u {
    let read = vec4u(min(key, params.keys - 1u));
    return vec2u(key_addresses(params.k, work.batch, work.kv_head, read).x, key_addresses(params.v, work.batch, work.kv_head, read).x);
}

#if DKV_PASS
struct InnerTile {
    head: u32,
    first: u32,
}

#if HAS_PACKED_KEYS
// The rows of `k` that are bound.
fn tiling_of_keys(s: Params) -> Tiling {
    return Tiling(s.key_starts, s.sequences, s.first_page, s.bound_pages, 1u, OUTER);
}

// What turns one of a sequence's keys into its row among those. It may wrap around.
fn key_to_row(s: Params, batch: u32) -> u32 {
    return packed_inputs_bits(s.key_starts + batch) - s.first_page;
}

fn end_of_key_rows(s: Params, batch: u32) -> u32 { return first_packed_row(tiling_of_keys(s), batch + 1u); }
#else
fn key_to_row(s: Params, batch: u32) -> u32 { return 0u; }
fn end_of_key_rows(s: Params, batch: u32) -> u32 { return s.keys; }
#end

fn inner_loop_of(s: Params, index: u32) -> InnerLoop {
#if HAS_PACKED_KEYS
    let outer_tiles = all_tiles(tiling_of_keys(s));
    let found = find_tile(tiling_of_keys(s), index % outer_tiles);
#else
    let outer_tiles = div_ceil(s.keys, OUTER);
    let found = vec2u(index / (outer_tiles * s.splits) / s.kv_heads, index % outer_tiles * OUTER);
#end
    let kv_head = index / (outer_tiles * s.splits) % s.kv_heads;
    let work = Work(found.x, kv_head, found.y - key_to_row(s, found.x), index / outer_tiles % s.splits);
    let viewers = viewers_of(s, work.batch, kv_head, work.first_row, OUTER);
    let inner_tiles = s.group * div_ceil(viewers.queries.y - viewers.queries.x, INNER);
    let share = div_ceil(inner_tiles, s.splits);
    let begin = min(work.split * share, inner_tiles);
    let has_no_key = HAS_PACKED_KEYS && found.y >= end_of_key_rows(s, work.batch);
    return InnerLoop(work, begin, min(begin + share, inner_tiles), viewers.mask, has_no_key, viewers.queries);
}

fn first_inner_tile(s: Params, inner_loop: InnerLoop) -> InnerTile {
    let of_a_head = max(div_ceil(inner_loop.queries.y - inner_loop.queries.x, INNER), 1u);
    return InnerTile(inner_loop.work.kv_head * s.group + inner_loop.begin / of_a_head, inner_loop.queries.x + inner_loop.begin % of_a_head * INNER);
}

// Without a division, which software drivers do a lane at a time.
fn next_inner_tile(inner_loop: InnerLoop, tile: InnerTile) -> InnerTile {
    let is_last = tile.first + INNER >= inner_loop.queries.y;
    return InnerTile(tile.head + u32(is_last), select(tile.first + INNER, inner_loop.queries.x, is_last));
}

fn inner_place(inner_loop: InnerLoop, tile: InnerTile, item: u32) -> Place {
    let query = tile.first + item;
    return Place(query < inner_loop.queries.y, inner_loop.work.batch, tile.head, min(query, inner_loop.queries.y - 1u));
}

fn outer_starts(inner_loop: InnerLoop, item: u32) -> vec2u { return key_starts(inner_loop.work, inner_loop.work.first_row + item); }
fn inner_starts(inner_loop: InnerLoop, tile: InnerTile, item: u32) -> vec2u { return query_starts(inner_place(inner_loop, tile, item)); }
fn sums_start(inner_loop: InnerLoop, item: u32) -> u32 {
    let work = inner_loop.work;
    let row = work.first_row + item + key_to_row(params, work.batch);
    return select(NONE, start_of(params.gradient_sums, work.batch, work.kv_head, row), row < end_of_key_rows(params, work.batch));
}
#else
struct InnerTile {
    visit: u32,
    first: u32,
}

fn inner_loop_of(s: Params, index: u32) -> InnerLoop {
    let work = open_work(s, index);
    let span = span_of(s, work);
    return InnerLoop(work, span.begin, span.end, span.mask, is_idle(s, work), span);
}

fn first_inner_tile(s: Params, inner_loop: InnerLoop) -> InnerTile { return InnerTile(inner_loop.begin, first_key_of(inner_loop.span, inner_loop.begin)); }
fn next_inner_tile(inner_loop: InnerLoop, tile: InnerTile) -> InnerTile { return InnerTile(tile.visit + 1u, first_key_of(inner_loop.span, tile.visit + 1u)); }

fn outer_starts(inner_loop: InnerLoop, item: u32) -> vec2u { return query_starts(place_in_tile(inner_loop.work, item)); }
fn inner_starts(inner_loop: InnerLoop, tile: InnerTile, item: u32) -> vec2u { return key_starts(inner_loop.work, tile.first + item); }
fn sums_start(inner_loop: InnerLoop, item: u32) -> u32 {
    let place = place_in_tile(inner_loop.work, item);
    return select(NONE, row_start(params.gradient_sums, place), place.present);
}
#end

fn has_nothing_to_do(s: Params, inner_loop: InnerLoop) -> bool {
    return inner_loop.is_idle | ((inner_loop.begin == inner_loop.end) & (s.accumulates != 0u));
}

#if !HAS_PAIR_SUMS
// `start` is from `sums_start`.
fn store_sums(inner_loop: InnerLoop, start: u32, quad: u32, sums: vec4f) {
    if start == NONE { return; }
    let at = inner_loop.work.split * SUM_QUADS + quad;
    var all_sums = sums;
    if params.accumulates != 0u { all_sums += gradient_sums_quad(start, at); }
    gradient_sums_write_quad(start, at, bitcast<vec4u>(all_sums));
}
#end
