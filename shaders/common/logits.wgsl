// From scores to logits, four keys at a time: scale, softcap, bias, ALiBi and every mask.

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
fn tamed(x: vec4f) -> vec4f {
    return bitcast<vec4f>(min(bitcast<vec4u>(min(bitcast<vec4i>(x), vec4i(0x7f7fffff))), vec4u(0xff7fffffu)));
}

// Floats in order as unsigned numbers, from 0 for -inf. Every NaN ranks above +inf.
fn ranks(x: vec4f) -> vec4u {
    let flips = bitcast<vec4u>(bitcast<vec4i>(x) >> vec4u(31u)) | vec4u(0x80000000u);
    return (bitcast<vec4u>(x) ^ flips) - 0x007fffffu;
}

// A bias or a given score at or below this hides its key, whatever the others are.
fn hiding_value(is_f16: bool) -> f32 {
    return select(-1e8f, -65504.0, is_f16);
}

// Whether given scores hide their keys. A NaN does not.
fn hides(x: vec4f, is_f16: bool) -> vec4<bool> {
    return (job.infinity | 0x80000000u) - bitcast<vec4u>(x) <= vec4u(MINUS_INFINITY_BITS - bitcast<u32>(hiding_value(is_f16)));
}

fn is_masked(place: Place, keys: vec4u) -> vec4<bool> {
#if MASK
    return mask_gather(start_of(seg.mask, place.batch, place.head, place.query) + keys * seg.mask.strides.w) == vec4u(0u);
#else
    return vec4(false);
#end
}

fn bias_of(place: Place, keys: vec4u) -> vec4f {
#if BIAS
    return bitcast<vec4f>(bias_gather(start_of(seg.bias, place.batch, place.head, place.query) + keys * seg.bias.strides.w));
#else
    return vec4f(0.0);
#end
}

fn is_too_low(row: Row, bias: vec4f) -> vec4<bool> {
    return vec4(BIAS) & (ranks(bias) <= vec4u(row.floor));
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

// Before any key is hidden, and of any size.
fn raw_logits(row: Row, keys: vec4u, scores: vec4f, bias: vec4f) -> vec4f {
    var z = scores * seg.scale;
    if SOFTCAP { z = select(softcap(z, seg.softcap), z, is_nan(z)); }
    if BIAS { z += bias; }
    if ALIBI { z -= row.slope * vec4f(abs(row.position - vec4i(keys))); }
    return z;
}

// A hidden key gets EMPTY. Where `on_edge` is false, the caller knows that no position rule hides
// any of the keys.
fn logits_of(row: Row, keys: vec4u, scores: vec4f, on_edge: bool) -> vec4f {
    var hidden = vec4(false);
    if on_edge {
        hidden = (keys >= vec4u(row.end)) | ((keys < vec4u(row.window_start)) & (keys >= vec4u(kept_keys)));
    }

    let columns = min(keys, vec4u(seg.keys - 1u));
    let bias = bias_of(row.place, columns);
    if MASK || BIAS { hidden |= is_masked(row.place, columns) | is_too_low(row, bias); }
    let z = raw_logits(row, keys, scores, bias);
    return select(select(clamp(z, vec4f(EMPTY), vec4f(POISONED)), vec4f(POISONED), is_nan(z)), vec4f(EMPTY), hidden);
}

fn sees_any(row: Row, keys: vec4u) -> bool {
    return any(logits_of(row, keys, vec4f(0.0), true) != vec4f(EMPTY));
}
