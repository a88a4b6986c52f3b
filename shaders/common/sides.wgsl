// How attention's backward kernels divide a segment. Each runs twice, so that no sum is shared.
//
// A workgroup holds HELD items of one side and walks the other side's, WALKED at a stop. A query has
// two vectors, `q` and `d_out`, and a key has `k` and `v`. Products of the first vectors are the
// scores, and those of the second are the weights' gradients.
//
// | pass    | holds   | walks                     | sums                              |
// | ------- | ------- | ------------------------- | --------------------------------- |
// | queries | rows    | keys                      | d_q, and the rows' temperatures'  |
// | BY_KEY  | keys    | each head's rows, in turn | d_k and d_v                       |
//
// `stats` has each row's terms, and then its `d_out`. Each split has its own sums in `out`.

const HELD = TILE_ROWS;
const WALKED = TILE_KEYS;
// Eight words, in the elements that `stats` is bound as.
const D_OUT_AT = select(16u, 8u, stats_WORD);

struct Walk {
    // Its `first_row` is the first held item.
    work: Work,
    // Its share of the stops.
    begin: u32,
    end: u32,
#if BY_KEY
    // The queries that position lets see the keys.
    queries: vec2u,
#else
    span: Span,
#end
}

fn query_starts(place: Place) -> vec2u {
    return vec2u(start_of(seg.q, place.batch, place.head, place.query), start_of(seg.stats, place.batch, place.head, place.query) + D_OUT_AT);
}

fn key_starts(work: Work, key: u32) -> vec2u {
    let read = min(key, seg.keys - 1u);
    return vec2u(start_of(seg.k, work.batch, work.kv_head, read), start_of(seg.v, work.batch, work.kv_head, read));
}

#if BY_KEY
struct Stop {
    head: u32,
    first: u32,
}

fn walk_of(s: Segment, index: u32) -> Walk {
    let tiles = div_ceil(s.keys, HELD);
    let head = index / (tiles * s.splits);
    let work = Work(head / s.kv_heads, head % s.kv_heads, index % tiles * HELD, index / tiles % s.splits);
    let queries = queries_that_see(s, lengths_of(s, work.batch), work.first_row, HELD);
    let stops = s.group * div_ceil(queries.y - queries.x, WALKED);
    let share = div_ceil(stops, s.splits);
    let begin = min(work.split * share, stops);
    return Walk(work, begin, min(begin + share, stops), queries);
}

fn first_stop(walk: Walk) -> Stop {
    let of_a_head = max(div_ceil(walk.queries.y - walk.queries.x, WALKED), 1u);
    return Stop(walk.work.kv_head * seg.group + walk.begin / of_a_head, walk.queries.x + walk.begin % of_a_head * WALKED);
}

// Without a division, which software drivers do a lane at a time.
fn next_stop(walk: Walk, stop: Stop) -> Stop {
    let is_last = stop.first + WALKED >= walk.queries.y;
    return Stop(stop.head + u32(is_last), select(stop.first + WALKED, walk.queries.x, is_last));
}

fn walked_place(walk: Walk, stop: Stop, item: u32) -> Place {
    let query = stop.first + item;
    return Place(query < walk.queries.y, walk.work.batch, stop.head, min(query, walk.queries.y - 1u));
}

fn held_starts(walk: Walk, item: u32) -> vec2u { return key_starts(walk.work, walk.work.first_row + item); }
fn walked_starts(walk: Walk, stop: Stop, item: u32) -> vec2u { return query_starts(walked_place(walk, stop, item)); }
fn sums_start(walk: Walk, item: u32) -> u32 {
    let key = walk.work.first_row + item;
    return select(NONE, start_of(seg.out, walk.work.batch, walk.work.kv_head, key), key < seg.keys);
}
#else
struct Stop {
    visit: u32,
    first: u32,
}

fn walk_of(s: Segment, index: u32) -> Walk {
    let work = work_of(s, s.first_group + index);
    let span = span_of(s, work);
    return Walk(work, span.begin, span.end, span);
}

fn first_stop(walk: Walk) -> Stop { return Stop(walk.begin, first_key_of(walk.span, walk.begin)); }
fn next_stop(walk: Walk, stop: Stop) -> Stop { return Stop(stop.visit + 1u, first_key_of(walk.span, stop.visit + 1u)); }

fn held_starts(walk: Walk, item: u32) -> vec2u { return query_starts(place_in_tile(walk.work, item)); }
fn walked_starts(walk: Walk, stop: Stop, item: u32) -> vec2u { return key_starts(walk.work, stop.first + item); }
fn sums_start(walk: Walk, item: u32) -> u32 {
    let place = place_in_tile(walk.work, item);
    return select(NONE, start_of(seg.out, place.batch, place.head, place.query), place.present);
}
#end

// `start` is from `sums_start`.
fn store_sums(walk: Walk, start: u32, quad: u32, sums: vec4f) {
    if start == NONE { return; }
    let at = walk.work.split * SUM_QUADS + quad;
    var all_sums = sums;
    if seg.accumulates != 0u { all_sums += out_quad(start, at); }
    out_write_quad(start, at, bitcast<vec4u>(all_sums));
}
