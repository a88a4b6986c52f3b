// Adds up the splits' f32 sums, bound as `q` and `value_dim` words apart, and writes the gradient
// in its own type and strides. A thread per four features. No splits give zeros.

#use state
#use row

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    open_segment(group);
    const QUADS = (out_FEATURES + 3u) / 4u;
    let item = (group - seg.first_group) * THREADS + thread;
    let place = place_of(item / QUADS);
    if !place.present { return; }

    let start = start_of(seg.q, place.batch, place.head, place.query);
    var sum = vec4f(0.0);
    for (var split = 0u; split < seg.splits; split++) { sum += q_quad(start + split * seg.value_dim, item % QUADS); }
    out_write_quad(start_of(seg.out, place.batch, place.head, place.query), item % QUADS, bitcast<vec4u>(sum));
}
