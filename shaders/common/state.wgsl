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

// exp2 of this is 0, and 0 times this is not NaN.
const LOWEST_POWER = -200.0;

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

fn empty_state() -> State {
    return State(EMPTY, 0.0, 0.0, 0.0, NONE, 0.0);
}

fn largest(x: vec4f) -> f32 {
    return max(max(x.x, x.y), max(x.z, x.w));
}

fn total(x: vec4f) -> f32 {
    return (x.x + x.y) + (x.z + x.w);
}

fn is_finite(x: vec4f) -> bool {
    return all((bitcast<vec4u>(x) & vec4u(0x7f800000u)) != vec4u(0x7f800000u));
}

fn power(logit: f32, m: f32, sharpness: f32) -> f32 {
    return max((logit - m) * sharpness, LOWEST_POWER);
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
    let found = select(vec4u(NONE), keys + seg.first_key + select(0u, evicted_tokens & 0x7fffffffu, RING), logits == vec4f(logit));
    return min(min(found.x, found.y), min(found.z, found.w));
}

// Adds four keys to a state that was raised to cover them, and returns their weights.
fn add_keys(state: ptr<function, State>, logits: vec4f, keys: vec4u, sharpness: f32) -> vec4f {
    return add_visible_keys(state, logits, logits != vec4f(EMPTY), keys, sharpness);
}

fn add_visible_keys(state: ptr<function, State>, logits: vec4f, visible: vec4<bool>, keys: vec4u, sharpness: f32) -> vec4f {
    let d = max((logits - (*state).m) * sharpness, vec4f(LOWEST_POWER));
    let p = select(vec4f(0.0), exp2(d), visible);
    (*state).l += total(p);
    if ENTROPY { (*state).t += total(p * d); }
    if PREFIX_MASS { (*state).prefix += total(select(vec4f(0.0), p, keys < vec4u(seg.prefix - min(seg.prefix, evicted_tokens)))); }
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
