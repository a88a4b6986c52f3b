// How a key's index becomes an address in `k` and `v`, and a token's place in its stream. No other
// shader file knows how keys are stored.
//
// | storage | key `j` lies                                                                     |
// | ------- | -------------------------------------------------------------------------------- |
// | dense   | in row `j`                                                                       |
// | ring    | in a cache's slots: the kept tokens, then a ring of the rest, oldest at `start`  |
//
// A segment of a cache has either the kept tokens or the ring.

#use packed_inputs

// Where a cache's oldest token lies in its ring, and how many came before it, low word first.
struct Ring {
    start: u32,
    evicted: vec2u,
}

fn ring_of(batch: u32) -> Ring {
    let at = start_of(params.rings, batch, 0u, 0u);
    return Ring(packed_inputs_bits(at), vec2u(packed_inputs_bits(at + 1u), packed_inputs_bits(at + 2u)));
}

var<private> ring_start: u32 = 0u;
// How many tokens were dropped before the segment's keys, or at least 2^31.
var<private> evicted_tokens: u32 = 0u;
// How many were dropped between them and the queries.
var<private> evicted_since: f32 = 0.0;

// Before any of what follows.
fn open_key_storage(batch: u32) {
    if !IS_RING { return; }
    let ring = ring_of(batch);
    if params.has_kept_tokens != 0u {
        evicted_since = f32(ring.evicted.x) + f32(ring.evicted.y) * 0x1p32f;
    } else {
        ring_start = ring.start;
        evicted_tokens = ring.evicted.x | select(0u, 0x80000000u, ring.evicted.y != 0u);
    }
}

fn wrapped(slots: vec4u, count: u32) -> vec4u {
    return select(slots, slots - count, slots >= vec4u(count));
}

// Where four of the segment's keys start in `k` or `v`.
fn key_addresses(view: View, batch: u32, kv_head: u32, keys: vec4u) -> vec4u {
    var slots = keys;
    if IS_RING { slots = wrapped(keys + ring_start, params.keys); }
    return start_of(view, batch, kv_head, 0u) + slots * view.strides.z;
}

// For a kernel that binds all of a cache's slots: where the `index`-th token that it holds starts.
fn cached_token_address(view: View, batch: u32, kv_head: u32, ring: Ring, index: u32) -> u32 {
    let in_ring = wrapped(vec4u(index - params.kept_slots + ring.start), params.ring_slots).x;
    return start_of(view, batch, kv_head, select(params.kept_slots + in_ring, index, index < params.kept_slots));
}

// The keys' indices in their whole sequence or stream. Past what an i32 holds, that is -2.
fn tokens_of(keys: vec4u) -> vec4u {
    var tokens = keys + params.first_key;
    if IS_RING {
        tokens += min(evicted_tokens, 0x80000000u);
        tokens = select(tokens, vec4u(0xfffffffeu), tokens >= vec4u(0x80000000u));
    }
    return tokens;
}

// How many of the segment's keys would come before this token.
fn keys_before_token(token: u32) -> u32 {
    let keys = token - min(token, params.first_key);
    return keys - min(keys, evicted_tokens);
}

// How far apart a query at this position and four keys lie in their sequence or stream.
fn token_distances(position: i32, keys: vec4u) -> vec4f {
    return vec4f(abs(position - vec4i(keys))) + evicted_since;
}

// For ALiBi, a cache's kept tokens lie just before the window, however much was evicted between.
fn position_by_slot(position: i32) -> i32 {
    return select(position, min(position, i32(params.last_slot)), IS_RING && params.has_kept_tokens != 0u);
}
