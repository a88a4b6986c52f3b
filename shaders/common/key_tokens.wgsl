// Which token of its sequence a key is. That is its index, except in a cache, whose keys are its
// slots: first the kept tokens, then the heavy ones in any order, then the recent ones.

#use sequence
#use cache_step

#if IS_CACHE
var<private> own_step: CacheStep;
// Where this KV head has two words for each heavy key: its token, and its `tokens_skipped`.
var<private> heavy_keys_at: u32;

// Before any of what follows.
fn open_key_tokens(batch: u32, kv_head: u32) {
    own_step = cache_step_at(start_of(params.cache_steps, batch, 0u, 0u));
    heavy_keys_at = start_of(params.heavy_keys, batch, kv_head, 0u);
}

fn is_heavy(slots: vec4u) -> vec4<bool> {
    return slots - params.kept_slots < vec4u(params.fixed_slots - params.kept_slots);
}

fn heavy_words(slots: vec4u, word: u32) -> vec4u {
    return packed_inputs_gather(heavy_keys_at + select(vec4u(0u), 2u * (slots - params.kept_slots), is_heavy(slots)) + word);
}

// Past what an i32 holds, that is -2.
fn tokens_of(keys: vec4u) -> vec4u {
    let slots = keys + params.first_key;
    let recent = slots + min(short_token(own_step.dropped), 0x80000000u);
    var tokens = select(select(recent, vec4u(0xfffffffeu), recent >= vec4u(0x80000000u)), slots, slots < vec4u(params.fixed_slots));
    if HAS_HEAVY_KEYS { tokens = select(tokens, heavy_words(slots, 0u), is_heavy(slots)); }
    return tokens;
}

// The `b`, `h` and `i` that functions and dropout are given.
fn row_indices(place: Place, lengths: Lengths) -> vec3i {
    let slot = aligned_index(params, lengths, params.first_query + place.query - lengths.start);
    return bitcast<vec3i>(vec3u(own_step.sequence, params.first_head + place.head, u32(slot) + own_step.dropped.x));
}

// Their `j`. Unlike a token, a recent key's wraps around, so that its distance to a query stays true.
fn key_indices(keys: vec4u) -> vec4i {
    let slots = keys + params.first_key;
    return bitcast<vec4i>(select(slots + own_step.dropped.x, tokens_of(keys), slots < vec4u(params.fixed_slots)));
}

// How many more tokens lie between these keys and the chunk than their slots show.
fn tokens_skipped(keys: vec4u) -> vec4f {
    let slots = keys + params.first_key;
    var skipped = select(vec4f(0.0), vec4f(long_as_float(own_step.dropped)), slots < vec4u(params.fixed_slots));
    if HAS_HEAVY_KEYS { skipped = select(skipped, bitcast<vec4f>(heavy_words(slots, 1u)), is_heavy(slots)); }
    return skipped;
}

// How far apart a query at this position and four keys lie in their stream.
fn token_distances(position: i32, keys: vec4u) -> vec4f {
    return vec4f(abs(position - vec4i(keys))) + tokens_skipped(keys);
}

// Kept tokens lie just before the window, however much was evicted between, unless there are heavy keys.
fn alibi_distances(position: i32, keys: vec4u) -> vec4f {
    if HAS_HEAVY_KEYS { return token_distances(position, keys); }
    let by_slot = min(position, i32(params.last_slot) - i32(params.first_key));
    return vec4f(abs(select(vec4i(position), vec4i(by_slot), keys + params.first_key < vec4u(params.kept_slots)) - vec4i(keys)));
}

// In a mask or bias that has `count` columns for the last tokens of the stream, or else NONE.
fn columns_of(keys: vec4u, count: u32) -> vec4u {
    let after = own_step.chunk_end - 1u - params.first_key - keys + bitcast<vec4u>(vec4i(min(tokens_skipped(keys), vec4f(0x1p30f))));
    return select(vec4u(NONE), count - 1u - after, after < vec4u(count));
}
#else
fn open_key_tokens(batch: u32, kv_head: u32) {}

fn tokens_of(keys: vec4u) -> vec4u {
    return keys + params.first_key;
}

fn row_indices(place: Place, lengths: Lengths) -> vec3i {
    let first = vec3u(params.first_sequence + params.first_batch, params.first_head, params.first_query - lengths.start);
    return vec3i(first + vec3u(place.batch, place.head, place.query));
}

fn key_indices(keys: vec4u) -> vec4i {
    return vec4i(tokens_of(keys));
}

fn token_distances(position: i32, keys: vec4u) -> vec4f {
    return vec4f(abs(position - vec4i(keys)));
}

fn alibi_distances(position: i32, keys: vec4u) -> vec4f {
    return token_distances(position, keys);
}
#end
