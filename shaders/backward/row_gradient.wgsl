// Readies attention's rows for the dQ and dK/dV passes, a thread per row. It writes a quad with the
// row gradient, then a quad for the matrix kernels, and then the row's `d_out`. That is in f32 or,
// for f16 matrices, in f16.

#use saved_row
#use bf16_scaling

const D_OUT_QUAD = ROW_GRADIENT_WORDS / 4u;

#if VALUE_QUADS
// With the largest just under 2^15, so that only bits below 2^-38 of it are lost. Returns their unit.
fn store_halves(d_out: u32, to: u32, largest_size: f32) -> f32 {
    let exponent = max(bitcast<u32>(largest_size) >> 23u, 27u);
    let factor = bitcast<f32>((268u - exponent) << 23u);
    for (var quad = 0u; 4u * quad < params.dynamic_value_dim; quad += 2u) {
        let low = made_finite(d_out_quad(d_out, quad)) * factor;
        let high = made_finite(d_out_quad(d_out, min(quad + 1u, VALUE_QUADS - 1u))) * factor;
        row_gradients_write_quad(to, D_OUT_QUAD + quad / 2u, vec4u(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw)));
    }
    return bitcast<f32>((exponent - 14u) << 23u);
}
#end

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    open_segment(group);
    let place = place_of((group - params.first_group) * THREADS + thread);
    if !place.present { return; }
    let finished = saved_row(place);
    let to = row_start(params.row_gradients, place);

    // Summed as the portable kernels sum, so that a row with all its weight on one key cancels exactly.
    var mean = 0.0;
#if VALUE_QUADS
    let d_out = row_start(params.d_out, place);
    let values = row_start(params.saved, place) + RECORD_WORDS;
    let as_halves = HALVES && (!SCALED || fits_f16(params, place.batch, place.head / params.group));
    var largest_size = 0.0;
    var size_of_terms = 0.0;
    for (var quad = 0u; 4u * quad < params.dynamic_value_dim; quad++) {
        let features = min(4u * quad + vec4u(0u, 1u, 2u, 3u), vec4u(params.dynamic_value_dim - 1u));
        let gradient = d_out_quad(d_out, quad);
        let value = bitcast<vec4f>(saved_gather(values + features));
        mean = add_dot(mean, gradient, value);
        size_of_terms = add_dot(size_of_terms, abs(gradient), abs(value));
        largest_size = max(largest_size, largest(abs(made_finite(gradient))));
        if !as_halves { row_gradients_write_quad(to, D_OUT_QUAD + quad, bitcast<vec4u>(made_finite(gradient))); }
    }
    var unit = 1.0;
    if as_halves { unit = store_halves(d_out, to, largest_size); }
    // Matrices sum in an order of their own, so there the same sum may differ by a few roundings.
    let slack = size_of_terms * finished.factor * 0x1p-22f;
    row_gradients_write_quad(to, 1u, bitcast<vec4u>(vec4f(unit, mean * finished.factor, slack, 0.0)));
#end
    let row = whole_row_of(place, finished, mean * finished.factor);
    row_gradients_write_quad(to, 0u, row.row_gradient);
    store_contributions(place, row);
}
