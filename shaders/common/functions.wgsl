// What the WGSL of a score or mask function calls. `src/gpu/kernels/common/function_text.rs` writes
// that WGSL. Each value in it is a quad, with a component for each of four keys.

#use floats
#use packed_inputs

#if HAS_FUNCTIONS
fn infinity() -> vec4f {
    return bitcast<vec4f>(vec4u(job.infinity));
}

fn with_bits(x: vec4f, bits: u32, is_replaced: vec4<bool>) -> vec4f {
    return bitcast<vec4f>(select(bitcast<vec4u>(x), vec4u(job.infinity | bits), is_replaced));
}

// Drivers need not give these outside their domains, so that is done by hand.
fn real_log(x: vec4f) -> vec4f {
    let at_ends = with_bits(with_bits(log(x), 0u, x == infinity()), MINUS_INFINITY_BITS, x == vec4f(0.0));
    return with_bits(at_ends, NAN_BITS, (x < vec4f(0.0)) | is_nan(x));
}

fn real_sqrt(x: vec4f) -> vec4f {
    return with_bits(sqrt(x), NAN_BITS, (x < vec4f(0.0)) | is_nan(x));
}

fn real_exp(x: vec4f) -> vec4f {
    return with_bits(with_bits(exp(x), 0u, x > vec4f(88.72284)), NAN_BITS, is_nan(x));
}

fn real_tanh(x: vec4f) -> vec4f {
    return with_bits(softcap(x, 1.0), NAN_BITS, is_nan(x));
}

fn whole_part(x: vec4f) -> vec4i {
    return select(vec4i(clamp(x, vec4f(-2147483648.0), vec4f(2147483520.0))), vec4i(0), is_nan(x));
}

fn floor_quotient(a: vec4i, b: vec4i) -> vec4i {
    // By 0 or -1 the quotient is the product, and a driver's division may trap.
    let is_special = (b == vec4i(0)) | (b == vec4i(-1));
    let quotient = a / select(b, vec4i(1), is_special);
    let rest = a - quotient * b;
    return select(quotient - vec4i((rest != vec4i(0)) & ((rest ^ b) < vec4i(0))), a * b, is_special);
}

fn floor_remainder(a: vec4i, b: vec4i) -> vec4i {
    return select(a - floor_quotient(a, b) * b, vec4i(0), b == vec4i(0));
}
#end
