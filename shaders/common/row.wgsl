// Which row a thread works on, and the keys that position lets it see. Indices count from the
// segment's own start.

struct Place {
    // False for a spare thread, which is given a real place so that its reads are in bounds.
    present: bool,
    batch: u32,
    head: u32,
    query: u32,
}

// The segment's rows in order: batch, then head, then query.
fn place_of(index: u32) -> Place {
    let heads = seg.kv_heads * seg.group;
    let rows = seg.batch * heads * seg.queries;
    let row = min(index, rows - 1u);
    return Place(index < rows, row / (heads * seg.queries), row / seg.queries % heads, row % seg.queries);
}

// One sequence's lengths, in whole-sequence indices.
struct Lengths {
    queries: u32,
    keys: u32,
    // What the default alignment adds to a query's index.
    shift: i32,
    // Where the keys that are exempt from the window end, among the segment's.
    kept: u32,
}

// FXC takes the result of a function with an early return to differ between threads, and then
// rejects any barrier in a loop that depends on it. So the functions that bound loops have one return.
fn length_at(list: u32, batch: u32, most: u32) -> u32 {
    var length = most;
    if list != NONE { length = u32(clamp(bitcast<i32>(small_data[list + batch]), 0, i32(most))); }
    return length;
}

fn lengths_of(s: Segment, batch: u32) -> Lengths {
    let queries = length_at(s.query_lengths, batch, s.total_queries);
    let keys = length_at(s.key_lengths, batch, s.total_keys);
    return Lengths(queries, keys, select(0, i32(keys) - i32(queries), s.bottom_right != 0u), end_of_first(s, batch, s.keep_first));
}

fn left_padding(s: Segment, batch: u32) -> u32 {
    var padding = 0u;
    if s.keys_after_padding.offset != NONE { padding = s.total_keys - small_data[start_of(s.keys_after_padding, batch, 0u, 0u)]; }
    return padding;
}

// Where a sequence's first `count` keys after its left padding end, among the segment's keys.
fn end_of_first(s: Segment, batch: u32, count: u32) -> u32 {
    var end = count;
    if HIDING && count > 0u { end += left_padding(s, batch); }
    return end - min(end, s.first_key);
}

// How many of the segment's queries are not padding.
fn real_queries(s: Segment, lengths: Lengths) -> u32 {
    return min(s.queries, lengths.queries - min(lengths.queries, s.first_query));
}

// Where a query's window starts, and where its keys end. Padding sees none.
fn key_bounds(s: Segment, lengths: Lengths, query: u32) -> vec2u {
    let index = s.first_query + query;
    let keys = select(0u, lengths.keys, index < lengths.queries);
    let whole = clamp(i32(index) + lengths.shift + vec2i(s.behind, s.ahead), vec2i(0), vec2i(i32(keys)));
    return vec2u(clamp(whole - i32(s.first_key), vec2i(0), vec2i(i32(s.keys))));
}

// The first of `count` queries whose window starts (side 0), or whose keys end (side 1), past `key`.
fn first_query_past(s: Segment, lengths: Lengths, count: u32, side: u32, key: u32) -> u32 {
    var low = 0u;
    var high = count;
    while low < high {
        let middle = (low + high) / 2u;
        if key_bounds(s, lengths, middle)[side] > key { high = middle; } else { low = middle + 1u; }
    }
    return low;
}

// The range of queries that position lets see any of `count` keys.
fn queries_that_see(s: Segment, lengths: Lengths, first_key: u32, count: u32) -> vec2u {
    let real = real_queries(s, lengths);
    let begin = first_query_past(s, lengths, real, 1u, first_key);
    let end = select(first_query_past(s, lengths, real, 0u, first_key + count - 1u), real, first_key < lengths.kept);
    return vec2u(begin, max(begin, end));
}

fn temperature_of(place: Place) -> f32 {
    if seg.temperatures.offset == NONE { return seg.temperature; }
    return bitcast<f32>(small_data[start_of(seg.temperatures, place.batch, place.head, place.query)]);
}

fn sink_of(place: Place) -> f32 {
    if seg.sinks == NONE { return seg.sink; }
    return bitcast<f32>(small_data[seg.sinks + place.head]);
}

// Where a cache's oldest token lies in its ring, and how many came before it, low word first.
struct Ring {
    start: u32,
    evicted: vec2u,
}

fn ring_of(batch: u32) -> Ring {
    if !RING || seg.rings == NONE { return Ring(0u, vec2u(0u)); }
    let at = seg.rings + 3u * batch;
    return Ring(small_data[at], vec2u(small_data[at + 1u], small_data[at + 2u]));
}

struct Row {
    place: Place,
    window_start: u32,
    end: u32,
    position: i32,
    slope: f32,
    temperature: f32,
    sharpness: f32,
    // The rank of the highest bias that hides a key.
    floor: u32,
}

// The `kept` of this thread's sequence. `row_at` sets it.
var<private> kept_keys: u32;

fn row_at(place: Place) -> Row {
    let lengths = lengths_of(seg, place.batch);
    let bounds = key_bounds(seg, lengths, place.query);
    var position = i32(seg.first_query + place.query) + lengths.shift + seg.query_offset - i32(seg.first_key);
    // A cache's kept keys lie just before the window, however much was evicted between.
    if RING && seg.rings == NONE { position = min(position, i32(seg.last_slot)); }
    var slope = 0.0;
    if ALIBI { slope = bitcast<f32>(small_data[seg.slopes + place.head]); }
    var floor = 0u;
    if HIDING && seg.floors.offset != NONE { floor = small_data[start_of(seg.floors, place.batch, place.head, place.query)]; }
    kept_keys = lengths.kept;
    prefix_keys = end_of_first(seg, place.batch, seg.prefix);
    let temperature = temperature_of(place);
    return Row(place, bounds.x, bounds.y, position, slope, temperature, LOG2_E / temperature, floor);
}
