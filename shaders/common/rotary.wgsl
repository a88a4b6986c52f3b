// Rotary embedding at any place of a stream, and the mixing of quantised keys.

#use cache_state

// Drivers' own sine and cosine may be good to only three digits. A turn is 2^32.
fn cos_sin(turns: u32) -> vec2f {
    let quarter = (turns + 0x20000000u) >> 30u;
    let x = f32(bitcast<i32>(turns - (quarter << 30u))) * 1.4629180792671596e-9;
    let y = x * x;
    let s = x + x * y * (-1.0 / 6.0 + y * (1.0 / 120.0 + y * (-1.0 / 5040.0 + y / 362880.0)));
    let c = 1.0 + y * (-0.5 + y * (1.0 / 24.0 + y * (-1.0 / 720.0 + y * (1.0 / 40320.0 - y / 3628800.0))));
    return select(vec2f(c, s), vec2f(-s, c), (quarter & 1u) != 0u) * select(1.0, -1.0, quarter >= 2u);
}

// The high word of a 64-bit product, short by at most 2.
fn high_product(a: u32, b: u32) -> u32 {
    return (a >> 16u) * (b >> 16u) + (((a & 0xffffu) * (b >> 16u)) >> 16u) + (((a >> 16u) * (b & 0xffffu)) >> 16u);
}

// The feature that this one turns with.
fn partner_of(feature: u32) -> u32 {
    let half_away = select(feature - params.pairs, feature + params.pairs, feature < params.pairs);
    return select(feature, select(half_away, feature ^ 1u, params.adjacent_pairs != 0u), feature < 2u * params.pairs);
}

// `values` are those of the feature and of its partner. The state has each pair's frequency in
// 2^-64 turns, so whole turns drop out exactly at any position.
fn rotated(values: vec2f, feature: u32, position: vec2u, shrinking: f32) -> f32 {
    let partner = partner_of(feature);
    if partner == feature { return values.x * shrinking; }
    let at = params.frequencies_at + 2u * select(min(feature, partner), feature / 2u, params.adjacent_pairs != 0u);
    let frequency = vec2u(state_word(at), state_word(at + 1u));
    let turn = shrinking * cos_sin(position.x * frequency.y + position.y * frequency.x + high_product(position.x, frequency.x));
    return values.x * turn.x + select(values.y, -values.y, feature < partner) * turn.y;
}

// The features that a thread has in hand.
var<private> block: array<vec4f, BLOCK_QUADS>;

// `RowFormat::mix_key`, for a block of 32 features that has been divided by 32.
fn mix_block() {
    for (var quad = 0u; quad < BLOCK_QUADS; quad++) {
        let x = block[quad];
        let y = vec4f(x.x + x.y, x.x - x.y, x.z + x.w, x.z - x.w);
        block[quad] = vec4f(y.xy + y.zw, y.xy - y.zw);
    }
    for (var step = 1u; step < BLOCK_QUADS; step *= 2u) {
        for (var low = 0u; low < BLOCK_QUADS; low++) {
            if (low & step) != 0u { continue; }
            let a = block[low];
            let b = block[low + step];
            block[low] = a + b;
            block[low + step] = a - b;
        }
    }
}
