// Reduces the per-row statistics to a summary of each head, or to the mean width at each of its
// positions. `lanes` neighbouring threads share one of those, and divide its rows.

#use lanes
#use sequence
#use softmax_options

fn statistic(row: u32, bit: u32) -> u32 {
    return statistics_bits(row + column_of(params.computed, bit) * params.statistics.strides.w);
}

fn sees_no_key(batch: u32, head: u32, query: u32) -> bool {
    return statistic(start_of(params.statistics, batch, head, query), visible_keys_BIT) == 0u;
}

// Queries that stand in the left padding, and see no key, take no position.
fn first_position(batch: u32, head: u32) -> u32 {
    let lengths = lengths_of(params, batch);
    let padding = left_padding(params, batch);
    let in_padding = u32(clamp(i32(padding) - lengths.shift - params.query_offset, 0, i32(lengths.queries)));
    var first = 0u;
    if padding > 0u && in_padding > 0u && sees_no_key(batch, head, in_padding - 1u) { first = in_padding; }
    return first;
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
    let positions = select(1u, params.queries, BY_POSITION);
    let queries = select(params.queries, 1u, BY_POSITION);
    let sequences = select(params.batch, params.sequences, IS_PACKED && BY_POSITION);
    let item = (group - params.first_group) * (THREADS / lanes) + thread / lanes;
    let head = item / positions;
    let present = head < params.kv_heads * params.group;

    // Of rows, of NaN rows, of widths and of entropies.
    var sums = vec4f(0.0);
    // Of rows that have a share, of shares, of sink mass and of prefix mass.
    var more_sums = vec4f(0.0);
    // Of minus the entropy, and of the logit.
    var maxima = vec4f(EMPTY);
    for (var i = thread % lanes; i < select(0u, sequences * queries, present); i += lanes) {
        var place = Place(true, i / queries, head, item % positions + i % queries);
        if BY_POSITION && IS_PACKED {
            let lengths = lengths_of(params, place.batch);
            if place.query >= lengths.queries { continue; }
            place.query += lengths.start;
        } else if BY_POSITION {
            place.query += first_position(place.batch, head);
        }
        if place.query >= params.queries || sees_no_key(place.batch, head, place.query) { continue; }
        let row = start_of(params.statistics, place.batch, head, place.query);
        let entropy = split_nan(statistic(row, entropy_BIT));
        sums += vec4f(1.0, entropy.y, exp2(entropy.x * LOG2_E), entropy.x);
        if BY_POSITION || entropy.y > 0.0 { continue; }

        let keys = bitcast<f32>(statistic(row, visible_keys_BIT));
        let outcomes = max(keys, 2.0) + f32(bitcast<u32>(sink_of(place)) != MINUS_INFINITY_BITS);
        let share = select(vec2f(0.0), vec2f(1.0, max(entropy.x / (log2(outcomes) * LN_2), LEAST_SHARE)), keys >= 2.0);
        more_sums += vec4f(share, bitcast<f32>(statistic(row, sink_mass_BIT)), bitcast<f32>(statistic(row, prefix_mass_BIT)));
        let logit = statistic(row, max_logit_BIT);
        maxima = max(maxima, vec4f(-entropy.x, select(bitcast<f32>(logit), EMPTY, logit == MINUS_INFINITY_BITS), 0.0, 0.0));
    }
    sums = sum_lanes(sums, thread, lanes);
    if !BY_POSITION {
        more_sums = sum_lanes(more_sums, thread, lanes);
        maxima = combine_lanes(maxima, vec4(false), thread, lanes);
    }
    if thread % lanes != 0u || !present { return; }

    let means = vec4f(sums.zw, more_sums.zw) / max(sums.x, 1.0);
    let to = start_of(params.summary, 0u, 0u, head);
    if BY_POSITION {
        summary_write(to + item % positions * params.summary.strides.w, select(bitcast<u32>(means.x), NAN_BITS, sums.y > 0.0));
        return;
    }
    // In the order of the fields of `HeadSummary`.
    let fields = array(
        bitcast<u32>(means.y),
        bitcast<u32>(-maxima.x),
        bitcast<u32>(more_sums.y / max(more_sums.x, 1.0)),
        bitcast<u32>(means.x),
        select(bitcast<u32>(maxima.y), MINUS_INFINITY_BITS, maxima.y == EMPTY),
        bitcast<u32>(means.z),
        bitcast<u32>(means.w),
    );
    summary_write(to, bitcast<u32>(sums.x));
#unroll i 7
    summary_write(to + (i + 1u) * params.summary.strides.w, select(select(fields[i], NAN_BITS, sums.y > 0.0), 0u, sums.x == 0.0));
#end
}
