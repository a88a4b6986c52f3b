// Arithmetic and tests on floats that give the same answer on every driver. A quad is four
// neighbouring elements, held as one `vec4`.

const LOG2_E = 1.4426950408889634;
const LN_2 = 0.6931471805599453;

// WGSL promises no infinities or NaN, so the two ends of f32 stand for a hidden key and for a NaN
// or +inf logit. A logit of -inf weighs nothing, and so becomes EMPTY too.
const EMPTY = -3.4e38f;
const POISONED = 3.4e38f;

const NAN_BITS = 0x7fc00000u;
const MINUS_INFINITY_BITS = 0xff800000u;

fn largest(x: vec4f) -> f32 {
    return max(max(x.x, x.y), max(x.z, x.w));
}

fn least(x: vec4u) -> u32 {
    return min(min(x.x, x.y), min(x.z, x.w));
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

// cap * tanh(z / cap). Drivers' own `tanh` can be NaN above 44, or good to only three digits.
fn softcap(uncapped: vec4f, cap: f32) -> vec4f {
    // At 16 caps tanh is 1, so this only keeps what follows in range.
    let limit = vec4f(16.0 * min(cap, POISONED / 16.0));
    let z = clamp(uncapped, -limit, limit);
    let x = z / cap;
    let e = exp2(abs(x) * (-2.0 * LOG2_E));
    let far = cap * sign(x) * (1.0 - e) / (1.0 + e);
    let y = x * x;
    let near = z + z * y * (-1.0 / 3.0 + y * (2.0 / 15.0 + y * (-17.0 / 315.0 + y * (62.0 / 2835.0))));
    return select(far, near, abs(x) < vec4f(0.3));
}

// In one fixed order, so that a second pass gets the very same logits.
fn add_dot(sum: f32, a: vec4f, b: vec4f) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

// `sum + columns * p`, in the same order.
fn add_columns(sum: vec4f, p: vec4f, columns: mat4x4f) -> vec4f {
    return fma(vec4f(p.w), columns[3], fma(vec4f(p.z), columns[2], fma(vec4f(p.y), columns[1], fma(vec4f(p.x), columns[0], sum))));
}

// With any NaN or infinity made finite, so that 0 times it is 0. Where it is not hidden, it has
// already made what multiplies it NaN.
fn made_finite(x: vec4f) -> vec4f {
    return bitcast<vec4f>(min(bitcast<vec4u>(min(bitcast<vec4i>(x), vec4i(0x7f7fffff))), vec4u(0xff7fffffu)));
}

// Floats in order as unsigned numbers, from 0 for -inf. Every NaN ranks above +inf.
fn ranks(x: vec4f) -> vec4u {
    let flips = bitcast<vec4u>(bitcast<vec4i>(x) >> vec4u(31u)) | vec4u(0x80000000u);
    return (bitcast<vec4u>(x) ^ flips) - 0x007fffffu;
}

// A value, and 1 in place of a NaN, so that sums can count those.
fn split_nan(bits: u32) -> vec2f {
    return select(vec2f(bitcast<f32>(bits), 0.0), vec2f(0.0, 1.0), (bits & 0x7fffffffu) > job.infinity);
}
