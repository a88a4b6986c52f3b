// Readies attention's rows for the backward kernels, a thread per row: it writes each one's terms
// to `out`, then a quad for the matrix kernels, and then its `d_out`, which is bound as `v`. That is
// in f32 or, for f16 matrices, in f16.

#use state
#use row
#use logits
#use results
#use terms
#use ranges

#if SECOND_QUADS
// With the largest just under 2^15, so that only bits below 2^-38 of it are lost. Returns their unit.
fn store_halves(d_out: u32, to: u32, largest_size: f32) -> f32 {
    let exponent = max(bitcast<u32>(largest_size) >> 23u, 27u);
    let factor = bitcast<f32>((268u - exponent) << 23u);
    for (var quad = 0u; 4u * quad < seg.value_dim; quad += 2u) {
        let low = tamed(v_quad(d_out, quad)) * factor;
        let high = tamed(v_quad(d_out, min(quad + 1u, SECOND_QUADS - 1u))) * factor;
        out_write_quad(to, 2u + quad / 2u, vec4u(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw)));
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
    let place = place_of((group - seg.first_group) * THREADS + thread);
    if !place.present { return; }
    let ending = saved_ending(place);
    let to = start_of(seg.out, place.batch, place.head, place.query);

    // Summed as the portable kernels sum, so that a row with all its weight on one key cancels exactly.
    var mean = 0.0;
#if SECOND_QUADS
    let d_out = start_of(seg.v, place.batch, place.head, place.query);
    let values = start_of(seg.k, place.batch, place.head, place.query) + RECORD_WORDS;
    let as_halves = HALVES && (!SCALED || fits_f16(seg, place.batch, place.head / seg.group));
    var largest_size = 0.0;
    var size_of_terms = 0.0;
    for (var quad = 0u; 4u * quad < seg.value_dim; quad++) {
        let features = min(4u * quad + vec4u(0u, 1u, 2u, 3u), vec4u(seg.value_dim - 1u));
        let gradient = v_quad(d_out, quad);
        let value = bitcast<vec4f>(k_gather(values + features));
        mean = add_dot(mean, gradient, value);
        size_of_terms = add_dot(size_of_terms, abs(gradient), abs(value));
        largest_size = max(largest_size, largest(abs(tamed(gradient))));
        if !as_halves { out_write_quad(to, 2u + quad, bitcast<vec4u>(tamed(gradient))); }
    }
    var unit = 1.0;
    if as_halves { unit = store_halves(d_out, to, largest_size); }
    // Matrices sum in an order of their own, so there the same sum may differ by a few roundings.
    let slack = size_of_terms * ending.factor * 0x1p-22f;
    out_write_quad(to, 1u, bitcast<vec4u>(vec4f(unit, mean * ending.factor, slack, 0.0)));
#end
    let row = terms_of(place, ending, mean * ending.factor);
    out_write_quad(to, 0u, row.terms);
    store_shares(place, row);
}
