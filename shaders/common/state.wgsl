// A row's running state, shared by tiles, key splits and `merge`.
//
// Logits are kept as they are before the temperature divides them. With
// d = (logit - m) * sharpness and sharpness = log2(e) / temperature, a key weighs exp2(d).
// Subtracting first keeps logits of 180,000 accurate.

const LOG2_E = 1.4426950408889634;
const LN_2 = 0.6931471805599453;

// WGSL promises no infinities or NaN, so the two ends of f32 stand for a hidden key and for a NaN
// or +inf logit. A logit of -inf weighs nothing, and so becomes EMPTY too.
const EMPTY = -3.4e38f;
const POISONED = 3.4e38f;

const NAN_BITS = 0x7fc00000u;
const MINUS_INFINITY_BITS = 0xff800000u;

struct State {
    // The largest logit.
    m: f32,
    // The sum of exp2(d).
    l: f32,
    // The sum of exp2(d) * d.
    t: f32,
    // The part of `l` from the first `prefix` keys.
    prefix: f32,
    argmax: u32,
    // Of visible keys.
    count: f32,
}

// How many tokens a streaming cache has dropped before these keys.
var<private> evicted_tokens: u32 = 0u;
// Where the prefix ends among the segment's keys, before any eviction. `row_at` sets it.
var<private> prefix_keys: u32;

fn empty_state() -> State {
    return State(EMPTY, 0.0, 0.0, 0.0, NONE, 0.0);
}

fn largest(x: vec4f) -> f32 {
    return max(max(x.x, x.y), max(x.z, x.w));
}

fn total(x: vec4f) -> f32 {
    return (x.x + x.y) + (x.z + x.w);
}

// These four are for computed values, whose NaN fast math need not keep. They may turn a row to NaN,
// but whatever keeps a hidden key's NaN out of a row tests the bits that were loaded.
fn size_bits(x: vec4f) -> vec4u {
    return bitcast<vec4u>(x) & vec4u(0x7fffffffu);
}

fn is_nan(x: vec4f) -> vec4<bool> {
    return size_bits(x) > vec4u(job.infinity);
}

fn is_not_finite(x: vec4f) -> vec4<bool> {
    return size_bits(x) >= vec4u(job.infinity);
}

fn is_finite(x: vec4f) -> bool {
    return !any(is_not_finite(x));
}

fn loaded_non_finite(loaded: vec4f) -> vec4<bool> {
    return (bitcast<vec4u>(loaded) & vec4u(job.infinity)) == vec4u(job.infinity);
}

// The highest bits among some loaded floats, as signed and as unsigned numbers. That tells whether
// all were finite, at one instruction each and with no arithmetic on what may be NaN.
struct Extremes {
    positive: i32,
    negative: u32,
}

fn extremes_with(before: Extremes, loaded: vec4f) -> Extremes {
    let p = bitcast<vec4i>(loaded);
    let n = bitcast<vec4u>(loaded);
    return Extremes(max(max(max(max(before.positive, p.x), p.y), p.z), p.w), max(max(max(max(before.negative, n.x), n.y), n.z), n.w));
}

fn were_finite(extremes: Extremes) -> bool {
    return (u32(extremes.positive) < job.infinity) & (extremes.negative < (job.infinity | 0x80000000u));
}

// Half of `logits - m`, which cannot overflow even from EMPTY to POISONED.
fn half_gaps(logits: vec4f, m: f32) -> vec4f {
    return fma(logits, vec4f(0.5), vec4f(-0.5 * m));
}

// The half gap at which d is 256 to 288, so that a key weighs 0. It is made from the bits, since
// a quotient by a sharpness near either end of f32 is not to be trusted.
fn widest_half_gap(sharpness: f32) -> f32 {
    return bitcast<f32>(min(0x82800000u - bitcast<u32>(sharpness), 0x7f7fffffu));
}

// Each logit's d. The gaps are limited before they are multiplied, so that nothing overflows.
fn powers(logits: vec4f, m: f32, sharpness: f32) -> vec4f {
    return max(half_gaps(logits, m), vec4f(-widest_half_gap(sharpness))) * (2.0 * sharpness);
}

// The same where `m` is from an earlier pass, so that no weight can exceed 1.
fn powers_again(logits: vec4f, m: f32, sharpness: f32) -> vec4f {
    return clamp(half_gaps(logits, m), vec4f(-widest_half_gap(sharpness)), vec4f(0.0)) * (2.0 * sharpness);
}

fn power(logit: f32, m: f32, sharpness: f32) -> f32 {
    return powers(vec4f(logit), m, sharpness).x;
}

// Makes the state relative to `m`, which is at least its own. Returns the factor that sums of
// weighted values need.
fn raise_state(state: ptr<function, State>, m: f32, sharpness: f32) -> f32 {
    let d = power((*state).m, m, sharpness);
    let factor = exp2(d);
    if ENTROPY { (*state).t = factor * ((*state).t + d * (*state).l); }
    if PREFIX_MASS { (*state).prefix *= factor; }
    if ARGMAX { (*state).argmax = select((*state).argmax, NONE, m > (*state).m); }
    (*state).l *= factor;
    (*state).m = m;
    return factor;
}

// The lowest of four keys that has this logit, counted from the start of the sequence, or NONE.
fn first_key_with(logit: f32, logits: vec4f, keys: vec4u) -> u32 {
    var tokens = keys + seg.first_key;
    if RING {
        // Past what an i32 holds, a token is -2.
        tokens += min(evicted_tokens, 0x80000000u);
        tokens = select(tokens, vec4u(0xfffffffeu), tokens >= vec4u(0x80000000u));
    }
    let found = select(vec4u(NONE), tokens, logits == vec4f(logit));
    return min(min(found.x, found.y), min(found.z, found.w));
}

// Adds four keys to a state that was raised to cover them, and returns their weights.
fn add_keys(state: ptr<function, State>, logits: vec4f, keys: vec4u, sharpness: f32) -> vec4f {
    return add_visible_keys(state, logits, logits != vec4f(EMPTY), keys, sharpness);
}

fn add_visible_keys(state: ptr<function, State>, logits: vec4f, visible: vec4<bool>, keys: vec4u, sharpness: f32) -> vec4f {
    let d = powers(logits, (*state).m, sharpness);
    let p = select(vec4f(0.0), exp2(d), visible);
    (*state).l += total(p);
    if ENTROPY { (*state).t += total(p * d); }
    if PREFIX_MASS { (*state).prefix += total(select(vec4f(0.0), p, keys < vec4u(prefix_keys - min(prefix_keys, evicted_tokens)))); }
    if VISIBLE_KEYS { (*state).count += total(vec4f(visible)); }
    if ARGMAX { (*state).argmax = min((*state).argmax, first_key_with((*state).m, logits, keys)); }
    return p;
}

// Of two states that are relative to the same `m`.
fn sum_states(a: State, b: State) -> State {
    return State(a.m, a.l + b.l, a.t + b.t, a.prefix + b.prefix, min(a.argmax, b.argmax), a.count + b.count);
}

fn merge_states(first: State, second: State, sharpness: f32) -> State {
    var a = first;
    var b = second;
    let m = max(a.m, b.m);
    raise_state(&a, m, sharpness);
    raise_state(&b, m, sharpness);
    return sum_states(a, b);
}
