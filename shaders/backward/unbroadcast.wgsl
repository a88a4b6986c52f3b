// Sums the rows' contributions, one or two each, into the gradient of a tensor that was broadcast over
// rows. `lanes` neighbouring threads share one of its elements.

#use lanes

fn unravel(index: u32, sizes: vec3u) -> vec3u {
    return vec3u(index / (sizes.y * sizes.z), index / sizes.z % sizes.y, index % sizes.z);
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    let lanes = open_segment(group).lanes;
    let sizes = vec3u(params.batch, params.kv_heads * params.group, params.queries);
    let kept = vec3u(params.own_batch, params.own_heads, params.own_queries);
    let summed = select(vec3u(1u), sizes, kept == vec3u(1u));
    let element = unravel((group - params.first_group) * (THREADS / lanes) + thread / lanes, kept);
    let present = element.x < kept.x;

    // The sum, and a count of NaNs.
    var sum = vec2f(0.0);
    for (var i = thread % lanes; present && i < summed.x * summed.y * summed.z; i += lanes) {
        let at = element + unravel(i, summed);
        let start = start_of(params.contributions, at.x, at.y, at.z);
        sum += split_nan(contributions_bits(start));
        if params.columns > 1u { sum += split_nan(contributions_bits(start + 1u)); }
    }
    sum = sum_lanes(sum.xyxy, thread, lanes).xy;
    if !present || thread % lanes != 0u { return; }
    let to = start_of(params.gradient, element.x, element.y, element.z);
    if params.accumulates != 0u { sum += split_nan(gradient_bits(to)); }
    gradient_write(to, select(bitcast<u32>(sum.x), NAN_BITS, sum.y > 0.0));
}
