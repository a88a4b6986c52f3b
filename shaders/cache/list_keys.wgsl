// Lists the keys that a step saw, with their tokens and their per-key statistics: the fixed slots,
// and then the recent ones, with no gap. A thread per head and column.

#use sequence
#use key_tokens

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
    let kv_head = place.head / params.group;
    open_key_tokens(place.batch, kv_head);

    let column = params.first_query + place.query;
    let first_recent = max(own_step.slots, params.fixed_slots + params.recent) - params.recent;
    let slot = select(first_recent + column - params.fixed_slots, column, column < params.fixed_slots);
    let is_key = slot < min(own_step.slots + own_step.arrivals, params.keys);
    if (params.first_head + place.head) % params.whole_group == 0u {
        key_tokens_write(start_of(params.key_tokens, place.batch, kv_head, place.query), select(NONE, tokens_of(vec4u(slot)).x, is_key));
    }
    for (var statistic = 0u; statistic < params.statistics; statistic++) {
        var bits = 0u;
        if is_key && params.has_sums != 0u { bits = key_sums_bits(start_of(params.key_sums, place.batch, place.head, slot) + statistic); }
        key_stats_write(row_start(params.key_stats, place) + statistic * params.key_stats.strides.w, bits);
    }
}
