// Sequences that lie one after another along the token axis. The call's batch is then 1, and every
// batch stride is 0, so a `batch` index can name a sequence.
//
// A list of starts has one for each sequence, one for the padding after them, which counts as a
// last sequence with nothing real in it, the end of that, and whether the caller's starts were invalid.

#use packed_inputs

fn packed_range(starts: u32, sequence: u32) -> vec2u {
    return vec2u(packed_inputs_bits(starts + sequence), packed_inputs_bits(starts + sequence + 1u));
}

// Some tokens of the token axis, in tiles that each belong to one sequence.
struct Tiling {
    starts: u32,
    sequences: u32,
    first_token: u32,
    tokens: u32,
    rows_a_token: u32,
    tile_rows: u32,
}

// Where a sequence's rows start, among those of the tiling.
fn first_packed_row(tiling: Tiling, sequence: u32) -> u32 {
    let start = packed_inputs_bits(tiling.starts + sequence);
    return min(start - min(start, tiling.first_token), tiling.tokens) * tiling.rows_a_token;
}

// Each sequence is allowed the most rows that its last tile could leave empty. So its first tile
// follows from its start alone, and at worst one tile of each is idle.
fn tiles_before(tiling: Tiling, sequence: u32) -> u32 {
    let spare = tiling.tile_rows - (1u << countTrailingZeros(tiling.rows_a_token | tiling.tile_rows));
    return (first_packed_row(tiling, sequence) + sequence * spare) / tiling.tile_rows;
}

fn all_tiles(tiling: Tiling) -> u32 {
    return tiles_before(tiling, tiling.sequences + 1u);
}

// The tile's sequence, and its first row.
fn find_tile(tiling: Tiling, tile: u32) -> vec2u {
    var sequence = 0u;
    var end = tiling.sequences + 1u;
    while end - sequence > 1u {
        let middle = (sequence + end) / 2u;
        if tiles_before(tiling, middle) <= tile { sequence = middle; } else { end = middle; }
    }
    return vec2u(sequence, first_packed_row(tiling, sequence) + (tile - tiles_before(tiling, sequence)) * tiling.tile_rows);
}

// The segment's queries, with so many rows each.
fn tiling_of_queries(s: Params, rows_a_query: u32, tile_rows: u32) -> Tiling {
    return Tiling(s.query_starts, s.sequences, s.first_query, s.queries, rows_a_query, tile_rows);
}

// A place from `place_of`, with its sequence as its `batch`.
fn in_its_sequence(place: Place) -> Place {
    var found = place;
    if IS_PACKED { found.batch = find_tile(tiling_of_queries(params, 1u, 1u), place.query).x; }
    return found;
}
