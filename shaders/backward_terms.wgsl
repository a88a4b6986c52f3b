// Readies attention's rows for the backward kernels, a thread per row: it writes each one's terms
// to `out`, and after them its `d_out`, which is bound as `v`, in f32.

#use state
#use row
#use logits
#use results
#use terms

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

    // Summed as the kernels sum, so that a row with all its weight on one key cancels exactly.
    var mean = 0.0;
#if SECOND_QUADS
    let d_out = start_of(seg.v, place.batch, place.head, place.query);
    let values = start_of(seg.k, place.batch, place.head, place.query) + RECORD_WORDS;
    for (var quad = 0u; 4u * quad < seg.value_dim; quad++) {
        let features = min(4u * quad + vec4u(0u, 1u, 2u, 3u), vec4u(seg.value_dim - 1u));
        let gradient = v_quad(d_out, quad);
        mean = add_dot(mean, gradient, bitcast<vec4f>(k_gather(values + features)));
        out_write_quad(to, 1u + quad, bitcast<vec4u>(tamed(gradient)));
    }
#end
    let row = terms_of(place, ending, mean * ending.factor);
    out_write_quad(to, 0u, row.terms);
    store_shares(place, row);
}
