// Which pairs dropout drops. `docs/semantics.md` defines it: one counter gives 16 bits to each of four
// neighbouring keys.

#use key_tokens

#if HAS_DROPOUT
// Threefry-2x32 with 13 rounds (Salmon et al., 2011).
fn threefry(key: vec2u, counter: vec2u) -> vec2u {
    let third = key.x ^ key.y ^ 0x1bd11bdau;
    var x = four_rounds(counter + key, vec4u(13u, 15u, 26u, 6u));
    x = four_rounds(x + vec2u(key.y, third + 1u), vec4u(17u, 29u, 16u, 24u));
    x = four_rounds(x + vec2u(third, key.x + 2u), vec4u(13u, 15u, 26u, 6u));
    return one_round(x + vec2u(key.x, key.y + 3u), 17u);
}

fn four_rounds(x: vec2u, rotations: vec4u) -> vec2u {
    return one_round(one_round(one_round(one_round(x, rotations.x), rotations.y), rotations.z), rotations.w);
}

fn one_round(x: vec2u, rotation: u32) -> vec2u {
    return vec2u(x.x + x.y, ((x.y << rotation) | (x.y >> (32u - rotation))) ^ (x.x + x.y));
}

// The head's key, and the query's index.
fn dropping_of(indices: vec3i) -> vec3u {
    var seed = vec2u(params.seed_low, params.seed_high);
    if params.seed != NONE { seed = vec2u(packed_inputs_bits(params.seed), packed_inputs_bits(params.seed + 1u)); }
    let words = bitcast<vec3u>(indices);
    return vec3u(threefry(seed, words.xy), words.z);
}

// The bits of each of these keys, were it one of this counter's.
fn bits_of_counter(dropping: vec3u, counter: u32, j: vec4u) -> vec4u {
    let words = threefry(dropping.xy, vec2u(dropping.z, counter));
    let own = select(vec4u(words.x), vec4u(words.y), (j & vec4u(2u)) != vec4u(0u));
    return select(own & vec4u(0xffffu), own >> vec4u(16u), (j & vec4u(1u)) != vec4u(0u));
}

fn is_dropped(dropping: vec3u, keys: vec4u) -> vec4<bool> {
    let j = bitcast<vec4u>(key_indices(keys));
    var bits = bits_of_counter(dropping, j.x / 4u, j);
    // Usually the keys share one counter.
    var others = select(j / 4u, vec4u(NONE), j / 4u == vec4u(j.x / 4u));
    if any(others != vec4u(NONE)) {
        for (var counter = least(others); counter != NONE; counter = least(others)) {
            bits = select(bits, bits_of_counter(dropping, counter, j), others == vec4u(counter));
            others = select(others, vec4u(NONE), others == vec4u(counter));
        }
    }
    return bits < vec4u(params.dropout_threshold);
}
#else
fn dropping_of(indices: vec3i) -> vec3u { return vec3u(0u); }
fn is_dropped(dropping: vec3u, keys: vec4u) -> vec4<bool> { return vec4(false); }
#end

// What multiplies a weight that is kept.
fn dropout_gain() -> f32 {
#if HAS_DROPOUT
    return params.dropout_gain;
#else
    return 1.0;
#end
}

// A dropped key's share is 0, even of a NaN.
fn after_dropout(x: vec4f, dropped: vec4<bool>) -> vec4f {
    return select(x * dropout_gain(), vec4f(0.0), dropped);
}
