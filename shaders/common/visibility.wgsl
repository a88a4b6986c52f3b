// Which keys a query sees. This is the only shader file that has the rules: those of position
// (lookahead, window, kept keys and lengths), the mask, the mask function, and biases and scores that are
// too low.

#use key_storage
#use key_tokens
#use functions
#use mask_tiles

// Whether a key may be hidden anywhere, and not only at the edges that position sets.
const HIDES_ANY_KEY = HAS_MASK || HAS_BIAS || POOL_IN_PARTS;

#if !HAS_MASK_FUNCTION
alias MaskTerms = u32;
fn mask_terms(indices: vec3i) -> MaskTerms { return 0u; }
fn mask_function(terms: MaskTerms, j: vec4i) -> vec4<bool> { return vec4(true); }
#end

// Whether only the pairs themselves can tell if a tile with this cover has any that is visible.
fn needs_a_look(cover: u32) -> bool {
    return select(HIDES_ANY_KEY && cover == COVER_FULL, true, cover == COVER_MIXED);
}

// Where a query's window starts, and where its keys end. Padding sees none.
fn key_bounds(s: Params, lengths: Lengths, query: u32) -> vec2u {
    let index = s.first_query + query - lengths.start;
    let keys = select(0u, lengths.keys, index < lengths.queries);
    // Beside heavy keys, the window moves only between chunks.
    let aligned = vec2i(aligned_index(s, lengths, select(index, 0u, HAS_HEAVY_KEYS)), aligned_index(s, lengths, index));
    let whole = clamp(aligned + vec2i(s.behind, s.ahead), vec2i(0), vec2i(i32(keys)));
    return vec2u(clamp(whole - i32(s.first_key), vec2i(0), vec2i(i32(s.keys))));
}

// The first of these queries whose window starts (bound 0), or whose keys end (bound 1), past `key`.
fn first_query_past(s: Params, lengths: Lengths, queries: vec2u, bound: u32, key: u32) -> u32 {
    var low = queries.x;
    var high = queries.y;
    while low < high {
        let middle = (low + high) / 2u;
        if key_bounds(s, lengths, middle)[bound] > key { high = middle; } else { low = middle + 1u; }
    }
    return low;
}

// Where the keys that are exempt from the window end, among the segment's.
fn end_of_kept(s: Params, batch: u32) -> u32 {
    let end = end_of_first(s, batch, s.keep_first);
    return end - min(end, s.first_key);
}

// The queries that may see any of some keys.
struct Viewers {
    queries: vec2u,
    mask: MaskBand,
}

fn viewers_of(s: Params, batch: u32, kv_head: u32, first_key: u32, count: u32) -> Viewers {
    let lengths = lengths_of(s, batch);
    let mask = mask_band(s, lengths, batch, kv_head, s.first_key + first_key + vec2u(0u, count - 1u), true);
    var real = real_queries(s, lengths);
    if HAS_MASK_TILES { real = min(max(mask.reach, real.xx), real.yy); }
    let begin = first_query_past(s, lengths, real, 1u, first_key);
    let end = select(first_query_past(s, lengths, real, 0u, first_key + count - 1u), real.y, first_key < end_of_kept(s, batch));
    return Viewers(vec2u(begin, max(begin, end)), mask);
}

// What the rules need of one row.
struct Visible {
    window_start: u32,
    end: u32,
    // The rank of the highest bias that hides a key. `mask_scan` finds it.
    bias_cutoff: u32,
    terms: MaskTerms,
}

// The `end_of_kept` of this thread's sequence. `visible_to` sets it.
var<private> kept_keys: u32;

fn visible_to(place: Place, lengths: Lengths) -> Visible {
    let bounds = key_bounds(params, lengths, place.query);
    var cutoff = 0u;
    if HAS_BIAS && params.bias_cutoffs.offset != NONE { cutoff = packed_of_row(params.bias_cutoffs, place); }
    kept_keys = end_of_kept(params, place.batch);
    return Visible(bounds.x, bounds.y, cutoff, mask_terms(row_indices(place, lengths)));
}

fn is_out_of_reach(visible: Visible, keys: vec4u) -> vec4<bool> {
    return (keys >= vec4u(visible.end)) | ((keys < vec4u(visible.window_start)) & (keys >= vec4u(kept_keys)));
}

// The keys must be among the segment's, here and in `bias_of`. A cache's keys may have no column.
fn is_masked(place: Place, keys: vec4u) -> vec4<bool> {
#if !HAS_MASK
    return vec4(false);
#else
#if IS_CACHE
    let columns = columns_of(keys, params.mask_columns);
    let words = mask_gather(row_start(params.mask, place) + min(columns, vec4u(params.mask_columns - 1u)) * params.mask.strides.w);
    return (words == vec4u(0u)) & (columns != vec4u(NONE));
#else
    return mask_gather(row_start(params.mask, place) + keys * params.mask.strides.w) == vec4u(0u);
#end
#end
}

fn bias_of(place: Place, keys: vec4u) -> vec4f {
#if !HAS_BIAS
    return vec4f(0.0);
#else
#if IS_CACHE
    let columns = columns_of(keys, params.bias_columns);
    let words = bias_gather(row_start(params.bias, place) + min(columns, vec4u(params.bias_columns - 1u)) * params.bias.strides.w);
    return bitcast<vec4f>(select(words, vec4u(0u), columns == vec4u(NONE)));
#else
    return bitcast<vec4f>(bias_gather(row_start(params.bias, place) + keys * params.bias.strides.w));
#end
#end
}

fn is_too_low(visible: Visible, bias: vec4f) -> vec4<bool> {
    return vec4(HAS_BIAS) & (ranks(bias) <= vec4u(visible.bias_cutoff));
}

// A bias or a given score at or below this hides its key, whatever the others are.
fn hiding_value(is_f16: bool) -> f32 {
    return select(-1e8f, -65504.0, is_f16);
}

// Whether given scores hide their keys. A NaN does not.
fn hides(x: vec4f, is_f16: bool) -> vec4<bool> {
    return (job.infinity | 0x80000000u) - bitcast<vec4u>(x) <= vec4u(MINUS_INFINITY_BITS - bitcast<u32>(hiding_value(is_f16)));
}
