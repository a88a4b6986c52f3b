// Sums the rows' shares, bound as `q` with `splits` columns, into the gradient of a tensor that was
// broadcast over rows. `stat_bits` names the axes that it has, of batch, heads and queries. `lanes`
// neighbouring threads share one of its elements.

#use state
#use row
#use lane_sums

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
    let sizes = vec3u(seg.batch, seg.kv_heads * seg.group, seg.queries);
    let is_kept = (vec3u(seg.stat_bits) & vec3u(1u, 2u, 4u)) != vec3u(0u);
    let kept = select(vec3u(1u), sizes, is_kept);
    let summed = select(sizes, vec3u(1u), is_kept);
    let element = unravel((group - seg.first_group) * (THREADS / lanes) + thread / lanes, kept);
    let present = element.x < kept.x;

    // The sum, and a count of NaNs.
    var sum = vec2f(0.0);
    for (var i = thread % lanes; present && i < summed.x * summed.y * summed.z; i += lanes) {
        let at = element + unravel(i, summed);
        let start = start_of(seg.q, at.x, at.y, at.z);
        sum += split_nan(q_bits(start));
        if seg.splits > 1u { sum += split_nan(q_bits(start + 1u)); }
    }
    sum = sum_lanes(sum.xyxy, thread, lanes).xy;
    if !present || thread % lanes != 0u { return; }
    let to = start_of(seg.out, element.x, element.y, element.z);
    if seg.accumulates != 0u { sum += split_nan(out_bits(to)); }
    out_write(to, select(bitcast<u32>(sum.x), NAN_BITS, sum.y > 0.0));
}
