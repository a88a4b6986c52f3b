// The total variation between two strips of weights, bound as `q` and `k`, row by row. `lanes`
// neighbouring threads share a row. The strips have `keys` columns, for the same keys, and their
// rows see no others.

#use state
#use row
#use lane_sums

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    let lanes = open_segment(group).lanes;
    let place = place_of((group - seg.first_group) * (THREADS / lanes) + thread / lanes);
    let first = start_of(seg.q, place.batch, place.head, place.query);
    let second = start_of(seg.k, place.batch, place.head, place.query);

    var own = vec4f(0.0);
    for (var key = thread % lanes; key < seg.keys; key += lanes) {
        let a = split_nan(q_bits(first + key));
        let b = split_nan(k_bits(second + key));
        own += vec4f(abs(a.x - b.x), a.x - b.x, a.y + b.y, 0.0);
    }
    let sums = sum_lanes(own, thread, lanes);
    if thread % lanes != 0u || !place.present { return; }

    // What the keys gain between them, the sink loses.
    let variation = min((sums.x + abs(sums.y)) / 2.0, 1.0);
    out_write(start_of(seg.out, place.batch, place.head, place.query), select(bitcast<u32>(variation), NAN_BITS, sums.z > 0.0));
}
