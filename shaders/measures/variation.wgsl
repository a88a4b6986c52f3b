// The total variation between two strips of weights, row by row. `lanes` neighbouring threads share
// a row. The strips have `keys` columns, for the same keys, and their rows see no others.

#use block
#use lanes

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    let lanes = open_segment(group).lanes;
    let place = place_of((group - params.first_group) * (THREADS / lanes) + thread / lanes);
    let first = row_start(params.first, place);
    let second = row_start(params.second, place);

    var own = vec4f(0.0);
    for (var key = thread % lanes; key < params.keys; key += lanes) {
        let a = split_nan(first_bits(first + key));
        let b = split_nan(second_bits(second + key));
        own += vec4f(abs(a.x - b.x), a.x - b.x, a.y + b.y, 0.0);
    }
    let sums = sum_lanes(own, thread, lanes);
    if thread % lanes != 0u || !place.present { return; }

    // What the keys gain between them, the sink loses.
    let variation = min((sums.x + abs(sums.y)) / 2.0, 1.0);
    distances_write(row_start(params.distances, place), select(bitcast<u32>(variation), NAN_BITS, sums.z > 0.0));
}
