// Which row a thread works on. A row is one query of one head. Indices count from the segment's own
// start, which `first_batch`, `first_head` and `first_query` place in the whole call. Scores of
// rank 5 and up make a call for each index of their outer batch axes.

struct Place {
    // False for a spare thread, which is given a real place so that its reads are in bounds.
    present: bool,
    batch: u32,
    head: u32,
    query: u32,
}

// The segment's rows in order: batch, then head, then query.
fn place_of(index: u32) -> Place {
    let heads = params.kv_heads * params.group;
    let rows = params.batch * heads * params.queries;
    let row = min(index, rows - 1u);
    return Place(index < rows, row / (heads * params.queries), row / params.queries % heads, row % params.queries);
}

// Where a row starts in a tensor that has one for each query.
fn row_start(view: View, place: Place) -> u32 {
    return start_of(view, place.batch, place.head, place.query);
}
