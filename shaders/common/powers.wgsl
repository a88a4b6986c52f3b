// From logits to the powers of two that weigh their keys.
//
// Logits are kept as they are before the temperature divides them. With `m` as the row's largest and
// sharpness = log2(e) / temperature, a key weighs exp2(d), where d = (logit - m) * sharpness.
// Subtracting first keeps logits of 180,000 accurate.

#use floats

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
