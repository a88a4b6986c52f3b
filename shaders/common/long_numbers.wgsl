// 64-bit counts of tokens, low word first.

fn long_sum(long: vec2u, short: u32) -> vec2u {
    return vec2u(long.x + short, long.y + u32(long.x + short < short));
}

fn long_difference(a: vec2u, b: vec2u) -> vec2u {
    return vec2u(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}

// It may be negative.
fn long_as_float(long: vec2u) -> f32 {
    let is_short = bitcast<i32>(long.y) == bitcast<i32>(long.x) >> 31u;
    return select(f32(long.x) + f32(bitcast<i32>(long.y)) * 0x1p32f, f32(bitcast<i32>(long.x)), is_short);
}

// A token's place in its stream as an i32's bits, which are -2 if it does not fit.
fn short_token(token: vec2u) -> u32 {
    return select(token.x, 0xfffffffeu, token.y != 0u || token.x >= 0x80000000u);
}
