// Adds up the splits' f32 sums, which lie `split_words` apart, and writes the gradient in its own
// type and strides. A thread per four features. No splits give zeros.

#use block

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    open_segment(group);
    const QUADS = (gradient_FEATURES + 3u) / 4u;
    let item = (group - params.first_group) * THREADS + thread;
    let place = place_of(item / QUADS);
    if !place.present { return; }

    let start = row_start(params.sums, place);
    var sum = vec4f(0.0);
    for (var split = 0u; split < params.splits; split++) { sum += sums_quad(start + split * params.split_words, item % QUADS); }
    gradient_write_quad(row_start(params.gradient, place), item % QUADS, bitcast<vec4u>(sum));
}
