// How attention kernels divide a segment: a workgroup takes TILE_ROWS rows of one KV head and one
// split of their keys, TILE_KEYS at a time. The query heads of a group are interleaved as rows, so
// that they share every read of K and V.

#use visibility

struct Work {
    batch: u32,
    kv_head: u32,
    first_row: u32,
    split: u32,
}

// `index` counts the segment's workgroups.
fn open_work(s: Params, index: u32) -> Work {
    let packed = tiling_of_queries(s, s.group, TILE_ROWS);
    var tiles = div_ceil(s.queries * s.group, TILE_ROWS);
    if IS_PACKED { tiles = all_tiles(packed); }
    let head = index / (tiles * s.splits);
    // Late rows see the most keys under a causal mask, so they start first.
    let tile = tiles - 1u - index % tiles;
    var batch_and_row = vec2u(head / s.kv_heads, tile * TILE_ROWS);
    if IS_PACKED { batch_and_row = find_tile(packed, tile); }
    open_key_tokens(batch_and_row.x, head % s.kv_heads);
    return Work(batch_and_row.x, head % s.kv_heads, batch_and_row.y, index / tiles % s.splits);
}

// Where the rows of the work's sequence end.
fn end_of_rows(s: Params, work: Work) -> u32 {
    var end = s.queries * s.group;
    if IS_PACKED { end = first_packed_row(tiling_of_queries(s, s.group, TILE_ROWS), work.batch + 1u); }
    return end;
}

fn is_idle(s: Params, work: Work) -> bool {
    return IS_PACKED && work.first_row >= end_of_rows(s, work);
}

fn place_in_tile(work: Work, index: u32) -> Place {
    let rows = end_of_rows(params, work);
    let row = min(work.first_row + index, rows - 1u);
    let head = work.kv_head * params.group + row % params.group;
    return Place(work.first_row + index < rows, work.batch, head, row / params.group);
}

// The key tiles that a workgroup visits: the kept ones, then the window's. It skips the rest.
struct Span {
    // Its share of the visits.
    begin: u32,
    end: u32,
    kept: u32,
    skipped: u32,
    // The keys that every real row sees, and those before the window that all keep.
    common_start: u32,
    common_end: u32,
    keep_first: u32,
    // Reads stop at this key, so padding is never touched.
    last_key: u32,
    mask: MaskBand,
}

fn span_of(s: Params, work: Work) -> Span {
    let lengths = lengths_of(s, work.batch);
    let first_query = work.first_row / s.group;
    let last_query = min((work.first_row + TILE_ROWS - 1u) / s.group, max(real_queries(s, lengths).y, 1u) - 1u);
    let first = key_bounds(s, lengths, first_query);
    let last = key_bounds(s, lengths, max(first_query, last_query));

    let indices = s.first_query + vec2u(first_query, last_query) - lengths.start;
    let mask = mask_band(s, lengths, work.batch, work.kv_head, indices, false);
    let end_of_keys = min(last.y, mask.reach.y);

    let end_of_kept_keys = end_of_kept(s, work.batch);
    let kept = div_ceil(min(end_of_kept_keys, end_of_keys), TILE_KEYS);
    let end = div_ceil(end_of_keys, TILE_KEYS);
    let skipped = clamp(max(first.x, mask.reach.x) / TILE_KEYS, kept, end) - kept;
    let visits = end - skipped;
    let share = div_ceil(visits, s.splits);
    let begin = min(work.split * share, visits);
    return Span(begin, min(begin + share, visits), kept, skipped, last.x, first.y, end_of_kept_keys, max(last.y, 1u) - 1u, mask);
}

fn first_key_of(span: Span, visit: u32) -> u32 {
    return (visit + select(span.skipped, 0u, visit < span.kept)) * TILE_KEYS;
}

fn visits(span: Span, tile: u32) -> bool {
    return tile < span.kept || (tile >= span.kept + span.skipped && tile < span.end + span.skipped);
}

// Where four keys' rows of K or V start. Those past the span's last read that one instead.
fn key_rows(view: View, work: Work, span: Span, keys: vec4u) -> vec4u {
    return key_addresses(view, work.batch, work.kv_head, min(keys, vec4u(span.last_key)));
}

fn key_row(view: View, work: Work, span: Span, key: u32) -> u32 {
    return key_rows(view, work, span, vec4u(key)).x;
}

// Whether a position rule may hide a key of this tile from a real row.
fn is_on_edge(span: Span, first_key: u32) -> bool {
    let end = first_key + TILE_KEYS;
    return end > span.common_end || (first_key < span.common_start && end > span.keep_first);
}
