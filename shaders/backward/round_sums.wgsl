// Clears the exact sums that `common/pair_sums.wgsl` describes, or rounds them into a gradient. A thread
// per element. They stand for some of the gradient's elements, from `first` on in row-major order.

#use floats

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    open_segment(group);
    let element = (group - params.first_group) * THREADS + thread;
    if element >= params.count { return; }
    let start = params.sums.offset + element * (SUM_DIGITS + 1u);
    if params.clears != 0u {
        for (var word = 0u; word <= SUM_DIGITS; word++) { sums_write(start + word, 0u); }
        return;
    }

    // The sum, and a count of NaNs.
    var sum = vec2f(0.0, f32(sums_bits(start + SUM_DIGITS)));
    for (var digit = 0u; digit < SUM_DIGITS; digit++) {
        // The unit is 2^(32 * digit - 149). It comes in two factors, since the lowest is not a normal f32.
        let root = bitcast<f32>((16u * digit + 53u) << 23u);
        sum.x += f32(bitcast<i32>(sums_bits(start + digit))) * (0.5 * root) * root;
    }
    let flat = params.first + element;
    let row = flat / params.columns;
    let to = start_of(params.gradient, row / params.rows / params.heads, row / params.rows % params.heads, row % params.rows)
        + flat % params.columns * params.gradient.strides.w;
    if params.accumulates != 0u { sum += split_nan(gradient_bits(to)); }
    gradient_write(to, select(bitcast<u32>(sum.x), NAN_BITS, sum.y > 0.0));
}
