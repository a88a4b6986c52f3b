// Reads the table of a mask function's empty, full and mixed tiles, which `src/functions/tiles.rs`
// describes. Without a table every tile counts as mixed.

#use sequence

const COVER_FULL = 1u;
const COVER_EMPTY = 2u;
const COVER_MIXED = 3u;

// Whether the mask function must be evaluated for the pairs at hand. `open_mask_tile` sets it.
var<private> mask_is_mixed: bool = true;

// The table's tiles that a workgroup's own queries or keys lie in. It loops over the other kind, its
// items, which count from the segment's start.
struct MaskBand {
    // It has all the items that the mask function allows.
    reach: vec2u,
#if HAS_MASK_TILES
    start: u32,
    own_tiles: u32,
    own_stride: u32,
    item_stride: u32,
    last_tile: u32,
    // Turns an item into its index in its sequence. It may wrap around.
    to_index: u32,
    shift: u32,
#end
}

#if HAS_MASK_TILES
// `own` has the indices of the first and the last query or, with `owns_keys`, key.
fn mask_band(s: Params, lengths: Lengths, batch: u32, kv_head: u32, own: vec2u, owns_keys: bool) -> MaskBand {
    let counts = vec2u(s.mask_tile_rows, s.mask_tile_columns);
    let tiles = select(counts, counts.yx, owns_keys);
    let strides = select(s.mask_tiles.strides.zw, s.mask_tiles.strides.wz, owns_keys);
    let ends = min(own >> vec2u(s.mask_tile_shift), vec2u(tiles.x - 1u));
    let start = start_of(s.mask_tiles, min(batch, s.sequences - 1u), kv_head, 0u) + ends.x * strides.x;
    let own_tiles = max(ends.y, ends.x) - ends.x + 1u;

    var extent = vec2u(tiles.y, 0u);
    for (var tile = 0u; tile < own_tiles; tile++) {
        let at = start + tile * strides.x + tiles.y * strides.y;
        let found = vec2u(packed_inputs_bits(at), packed_inputs_bits(at + strides.y));
        extent = select(extent, vec2u(min(extent.x, found.x), max(extent.y, found.y)), found.x < found.y);
    }
    let origin = select(0u, lengths.start, owns_keys);
    let first = select(s.first_key, s.first_query, owns_keys);
    let reach = max((min(extent, extent.yy) << vec2u(s.mask_tile_shift)) + origin, vec2u(first)) - first;
    return MaskBand(reach, start, own_tiles, strides.x, strides.y, tiles.y - 1u, first - origin, s.mask_tile_shift);
}

fn tiles_of_items(band: MaskBand, first: u32, count: u32) -> vec2u {
    return min((first + band.to_index + vec2u(0u, count - 1u)) >> vec2u(band.shift), vec2u(band.last_tile));
}

fn cover_of(band: MaskBand, first: u32, count: u32) -> u32 {
    let tiles = tiles_of_items(band, first, count);
    var cover = 0u;
    for (var tile = tiles.x; tile <= tiles.y; tile++) {
        for (var own = 0u; own < band.own_tiles; own++) {
            cover |= packed_inputs_bits(band.start + own * band.own_stride + tile * band.item_stride);
        }
    }
    return cover;
}

var<private> followed_tiles: vec2u = vec2u(NONE);
var<private> followed_cover: u32;

// `open_mask_tile` for a kernel that has no barrier, and takes four items at a time.
fn follow_mask_tiles(band: MaskBand, first: u32) -> u32 {
    let tiles = tiles_of_items(band, first, 4u);
    if any(tiles != followed_tiles) {
        followed_tiles = tiles;
        followed_cover = open_mask_tile(band, first, 4u);
    }
    return followed_cover;
}
#else
fn mask_band(s: Params, lengths: Lengths, batch: u32, kv_head: u32, own: vec2u, owns_keys: bool) -> MaskBand {
    return MaskBand(vec2u(0u, NONE));
}

fn cover_of(band: MaskBand, first: u32, count: u32) -> u32 {
    return select(COVER_FULL, COVER_MIXED, HAS_MASK_FUNCTION);
}

fn follow_mask_tiles(band: MaskBand, first: u32) -> u32 {
    return cover_of(band, first, 4u);
}
#end

// Returns the cover of `count` items.
fn open_mask_tile(band: MaskBand, first: u32, count: u32) -> u32 {
    let cover = cover_of(band, first, count);
    if HAS_MASK_TILES { mask_is_mixed = cover != COVER_FULL; }
    return cover;
}
