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
#if DKV_PASS
    // The queries that position lets see the keys.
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

fn inner_loop_of(s: Params, index: u32) -> InnerLoop {
    let outer_tiles = div_ceil(s.keys, OUTER);
    let head = index / (outer_tiles * s.splits);
    let work = Work(head / s.kv_heads, head % s.kv_heads, index % outer_tiles * OUTER, index / outer_tiles % s.splits);
    let queries = queries_that_see(s, work.batch, work.first_row, OUTER);
    let inner_tiles = s.group * div_ceil(queries.y - queries.x, INNER);
    let share = div_ceil(inner_tiles, s.splits);
    let begin = min(work.split * share, inner_tiles);
    return InnerLoop(work, begin, min(begin + share, inner_tiles), queries);
}

fn first_inner_tile(inner_loop: InnerLoop) -> InnerTile {
    let of_a_head = max(div_ceil(inner_loop.queries.y - inner_loop.queries.x, INNER), 1u);
    return InnerTile(inner_loop.work.kv_head * params.group + inner_loop.begin / of_a_head, inner_loop.queries.x + inner_loop.begin % of_a_head * INNER);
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
    let key = inner_loop.work.first_row + item;
    return select(NONE, start_of(params.gradient_sums, inner_loop.work.batch, inner_loop.work.kv_head, key), key < params.keys);
}
#else
struct InnerTile {
    visit: u32,
    first: u32,
}

fn inner_loop_of(s: Params, index: u32) -> InnerLoop {
    let work = open_work(s, index);
    let span = span_of(s, work);
    return InnerLoop(work, span.begin, span.end, span);
}

fn first_inner_tile(inner_loop: InnerLoop) -> InnerTile { return InnerTile(inner_loop.begin, first_key_of(inner_loop.span, inner_loop.begin)); }
fn next_inner_tile(inner_loop: InnerLoop, tile: InnerTile) -> InnerTile { return InnerTile(tile.visit + 1u, first_key_of(inner_loop.span, tile.visit + 1u)); }

fn outer_starts(inner_loop: InnerLoop, item: u32) -> vec2u { return query_starts(place_in_tile(inner_loop.work, item)); }
fn inner_starts(inner_loop: InnerLoop, tile: InnerTile, item: u32) -> vec2u { return key_starts(inner_loop.work, tile.first + item); }
fn sums_start(inner_loop: InnerLoop, item: u32) -> u32 {
    let place = place_in_tile(inner_loop.work, item);
    return select(NONE, row_start(params.gradient_sums, place), place.present);
}
#end

// `start` is from `sums_start`.
fn store_sums(inner_loop: InnerLoop, start: u32, quad: u32, sums: vec4f) {
    if start == NONE { return; }
    let at = inner_loop.work.split * SUM_QUADS + quad;
    var all_sums = sums;
    if params.accumulates != 0u { all_sums += gradient_sums_quad(start, at); }
    gradient_sums_write_quad(start, at, bitcast<vec4u>(all_sums));
}
