// Whether a KV head's bf16 tensors fit f16 matrices, from the ranges that `bf16_ranges` measured.
// A matrix kernel takes the heads that do, and a portable kernel, in f32, takes the others.

#use packed_inputs

struct Scaling {
    // Powers of two that take the largest of `q`, `k` and `v` to the top of f16's range.
    exponents: vec3i,
    is_exact: bool,
}

fn scaling_of(s: Params, batch: u32, kv_head: u32) -> Scaling {
    let at = start_of(s.bf16_ranges, batch, kv_head, 0u);
    let highest = vec3i(vec3u(packed_inputs_bits(at), packed_inputs_bits(at + 2u), packed_inputs_bits(at + 4u))) - 127;
    let lowest = 127 - vec3i(vec3u(packed_inputs_bits(at + 1u), packed_inputs_bits(at + 3u), packed_inputs_bits(at + 5u)));
    // Limited so that the product of two factors is a normal f32.
    let exponents = clamp(15 - highest, vec3i(-40), vec3i(40));
    let is_in_range = all(highest + exponents <= vec3i(15)) && all(lowest + exponents >= vec3i(-24));
    // A value beyond f16's range would count even with a weight that is too small for f16.
    return Scaling(exponents, is_in_range && exponents.z >= 0);
}

// Without ranges there is no matrix kernel.
fn fits_f16(s: Params, batch: u32, kv_head: u32) -> bool {
    return s.bf16_ranges.offset != NONE && scaling_of(s, batch, kv_head).is_exact;
}
