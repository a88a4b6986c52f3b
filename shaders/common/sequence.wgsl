// A sequence's lengths and padding, and where its queries stand among its keys.
//
// FXC takes the result of a function with an early return to differ between threads, and then
// rejects any barrier in a loop that depends on it. So the functions that bound loops have one return.

#use packed_inputs

// Of the whole sequence, of which the segment may have a part.
struct Lengths {
    queries: u32,
    keys: u32,
    // What the default alignment adds to a query's index.
    shift: i32,
}

fn length_at(s: Params, list: u32, batch: u32, most: u32) -> u32 {
    var length = most;
    if list != NONE { length = u32(clamp(bitcast<i32>(packed_of_sequence(s, list, batch)), 0, i32(most))); }
    return length;
}

fn lengths_of(s: Params, batch: u32) -> Lengths {
    let queries = length_at(s, s.query_lengths, batch, s.total_queries);
    let keys = length_at(s, s.key_lengths, batch, s.total_keys);
    return Lengths(queries, keys, select(0, i32(keys) - i32(queries), s.bottom_right != 0u));
}

// How many of the segment's queries are not padding.
fn real_queries(s: Params, lengths: Lengths) -> u32 {
    return min(s.queries, lengths.queries - min(lengths.queries, s.first_query));
}

// Where a query stands among the segment's keys.
fn position_of(s: Params, lengths: Lengths, query: u32) -> i32 {
    return i32(s.first_query + query) + lengths.shift + s.query_offset - i32(s.first_key);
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
