// Copies a small tensor, such as temperatures or lengths, into the packed inputs as 32-bit words.
// A thread per element.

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
    let item = (group - params.first_group) * THREADS + thread;
    let place = place_of(item / params.columns);
    let column = item % params.columns;
    if !place.present { return; }
    packed_write(row_start(params.packed, place) + column, tensor_bits(row_start(params.tensor, place) + column * params.tensor.strides.w));
}
