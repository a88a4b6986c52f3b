// Rounds the bits of an f32 to those of a 16-bit float, to nearest even. `pack2x16float` leaves
// rounding and overflow to the driver.

fn with_sign_and_nan(bits: u32, rounded: u32) -> u32 {
    return ((bits >> 16u) & 0x8000u) | select(rounded, 0x7fffu, (bits & 0x7fffffffu) > job.infinity);
}

fn f16_bits(bits: u32) -> u32 {
    let size = bits & 0x7fffffffu;
    let normal = (size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u;
    let subnormal = u32(round(bitcast<f32>(min(size, 0x38800000u)) * 16777216.0));
    return with_sign_and_nan(bits, select(min(normal, 0x7c00u), subnormal, size < 0x38800000u));
}

fn bf16_bits(bits: u32) -> u32 {
    let size = bits & 0x7fffffffu;
    return with_sign_and_nan(bits, (size + 0x7fffu + ((size >> 16u) & 1u)) >> 16u);
}
