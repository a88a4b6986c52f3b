// Writes one bound tensor, whose name replaces the dollar sign, in its own type. Values arrive as
// f32 bits, since WGSL cannot spell a NaN.

#if !$_WORD
fn $_narrow(bits: u32) -> u32 {
#if $_F16
    return f16_bits(bits);
#else
    return bf16_bits(bits);
#end
}
#end

#if $_WIDE
fn $_write_quad(row: u32, quad: u32, bits: vec4u) {
#if $_WORD
#if $_PAIRED
    $_data[(row >> 2u) + quad] = vec2<u64>(bits.xz) | (vec2<u64>(bits.yw) << vec2u(32u));
#else
    $_data[(row >> 2u) + quad] = bits;
#end
#else
    let low = vec2u($_narrow(bits.x), $_narrow(bits.z));
    let high = vec2u($_narrow(bits.y), $_narrow(bits.w));
    $_data[(row >> 2u) + quad] = low | (high << vec2u(16u));
#end
}
#else
fn $_write(index: u32, bits: u32) {
#if $_WORD
    $_data[index] = bits;
#else
    // The word's other half may belong to another thread.
    let shift = (index & 1u) * 16u;
    atomicAnd(&$_data[index >> 1u], ~(0xffffu << shift));
    atomicOr(&$_data[index >> 1u], $_narrow(bits) << shift);
#end
}

#if $_FEATURES
fn $_write_quad(row: u32, quad: u32, bits: vec4u) {
#unroll i 4
    if 4u * quad + i < $_FEATURES {
        $_write(row + (4u * quad + i) * params.$.strides.w, bits[i]);
    }
#end
}
#end
#end
