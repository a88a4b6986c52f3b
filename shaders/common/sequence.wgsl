// A sequence's lengths and padding, and where its queries stand among its keys.
//
// FXC takes the result of a function with an early return to differ between threads, and then
// rejects any barrier in a loop that depends on it. So the functions that bound loops have one return.

#use packing

// Of the whole sequence, of which the segment may have a part.
struct Lengths {
    queries: u32,
    keys: u32,
    // What the default alignment adds to a query's index.
    shift: i32,
    // The row of its first query, which is 0 unless sequences are packed.
    start: u32,
}

fn length_at(s: Params, list: u32, batch: u32, most: u32) -> u32 {
    var length = most;
    if list != NONE { length = u32(clamp(bitcast<i32>(packed_of_sequence(s, list, batch)), 0, i32(most))); }
    return length;
}

fn lengths_of(s: Params, batch: u32) -> Lengths {
    var rows = vec2u(0u, s.total_queries);
    var most_keys = s.total_keys;
    if IS_PACKED {
        rows = packed_range(s.query_starts, batch);
        rows.y = select(rows.x, rows.y, batch < s.sequences);
    }
    if HAS_PACKED_KEYS {
        let key_rows = packed_range(s.key_starts, batch);
        most_keys = min(most_keys, key_rows.y - key_rows.x);
    }
    let queries = length_at(s, s.query_lengths, batch, rows.y - rows.x);
    let keys = length_at(s, s.key_lengths, batch, most_keys);
    return Lengths(queries, keys, select(0, i32(keys) - i32(queries), s.bottom_right != 0u), rows.x);
}

// The segment's queries that are this sequence's, and are not padding.
fn real_queries(s: Params, lengths: Lengths) -> vec2u {
    let rows = lengths.start + vec2u(0u, lengths.queries);
    return min(vec2u(s.queries), rows - min(rows, vec2u(s.first_query)));
}

// Where the query of this index in its sequence stands, before any `query_offset`.
fn aligned_index(s: Params, lengths: Lengths, index: u32) -> i32 {
    return select(i32(index) + lengths.shift, i32(lengths.keys), IS_CACHE && s.has_only_queries != 0u);
}

// Where a query stands among the segment's keys.
fn position_of(s: Params, lengths: Lengths, query: u32) -> i32 {
    return aligned_index(s, lengths, s.first_query + query - lengths.start) + s.query_offset - i32(s.first_key);
}

// Whether the starts, or the sequence's pages, were found to be invalid on the device.
fn is_faulty(batch: u32) -> bool {
    var faults = 0u;
    if IS_PACKED { faults |= packed_inputs_bits(params.query_starts + params.sequences + 2u); }
    if HAS_PACKED_KEYS { faults |= packed_inputs_bits(params.key_starts + params.sequences + 2u); }
#if IS_PAGED
    if batch < params.sequences { faults |= packed_inputs_bits(start_of(params.faults, batch, 0u, 0u)); }
#end
    return faults != 0u;
}

fn left_padding(s: Params, batch: u32) -> u32 {
    var padding = 0u;
    if HAS_LEFT_PADDING && s.keys_after_padding.offset != NONE {
        padding = s.total_keys - packed_inputs_bits(start_of(s.keys_after_padding, batch, 0u, 0u));
    }
    return padding;
}

// Where a sequence's first `count` keys after its left padding end, in the whole sequence.
fn end_of_first(s: Params, batch: u32, count: u32) -> u32 {
    var end = count;
    if HAS_LEFT_PADDING && count > 0u { end += left_padding(s, batch); }
    return end;
}
