// Finds what `mask` and `bias` imply beyond single pairs: each row's bias cutoff, at or under which
// a bias hides its key, or how many keys of left padding each sequence has.
//
// `lanes` neighbouring threads share a row's split, and each looks at up to THREAD_KEYS of its keys.
// Their findings are stored as maxima, so the order does not matter.

#use visibility

// The rank of the highest bias that lies HIDING_GAP or more below `bias`.
fn cutoff_under(bias: f32) -> u32 {
    let rounded = bias - HIDING_GAP;
    let is_too_high = bias - rounded < HIDING_GAP;
    return min(ranks(vec4f(rounded)).x - u32(is_too_high), ranks(vec4f(bias)).x - 1u);
}

#if HAS_BIAS
fn bias_cutoff(place: Place, lengths: Lengths, visible: Visible, first: u32, lanes: u32) -> u32 {
    // The row's keys are counted without the gap between the kept ones and the window.
    let kept = min(kept_keys, visible.window_start);
    let lowest = hiding_value(bias_F16);
    var highest = lowest;
#if HAS_SCORE_FUNCTION
    let terms = bias_terms(row_indices(place, lengths));
#end
    for (var i = 0u; i < THREAD_KEYS; i += 4u) {
        let counts = first + lanes * (i + vec4u(0u, 1u, 2u, 3u));
        let keys = counts + select(vec4u(visible.window_start - kept), vec4u(0u), counts < vec4u(kept));
        if keys.x >= visible.end { break; }
        let columns = min(keys, vec4u(visible.end - 1u));
        let bias = bias_of(place, columns);
        var counted = !(is_masked(place, columns) | loaded_non_finite(bias)) & (keys < vec4u(visible.end));
        counted &= mask_function(visible.terms, key_indices(columns));
        // The rest is seldom needed, since few keys raise the highest bias.
#if HAS_SCORE_FUNCTION
        if any(counted & (bias > vec4f(highest))) { counted &= counts_bias(terms, key_indices(columns)); }
#end
#if HAS_SCORES
        if any(counted & (bias > vec4f(highest))) {
            let scores = scores_gather(row_start(params.scores, place) + columns * params.scores.strides.w);
            counted &= !hides(bitcast<vec4f>(scores), scores_F16);
        }
#end
        highest = max(highest, largest(select(vec4f(lowest), bias, counted)));
    }
    return max(cutoff_under(highest), ranks(vec4f(lowest)).x);
}
#end

// How many keys there are from the first that `mask` and `bias` let the row see, or 0.
fn keys_after_padding(place: Place, visible: Visible, first: u32, lanes: u32) -> u32 {
    var found = params.keys;
    for (var i = 0u; i < THREAD_KEYS && first + lanes * i < found; i += 4u) {
        let keys = min(first + lanes * (i + vec4u(0u, 1u, 2u, 3u)), vec4u(params.keys - 1u));
        let hidden = is_masked(place, keys) | is_too_low(visible, bias_of(place, keys));
        found = least(select(keys, vec4u(params.keys), hidden));
    }
    return select(0u, params.total_keys - params.first_key - found, found < params.keys);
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
    let index = group - params.first_group;
    var place = place_of(index / params.splits * (THREADS / lanes) + thread / lanes);
    if !place.present { return; }
    let to = row_start(params.findings, place);
    if params.scan == SCAN_CLEAR {
        atomicStore(&findings_data[to], 0u);
        return;
    }

    place = in_its_sequence(place);
    open_key_tokens(place.batch, place.head / params.group);
    let lengths = lengths_of(params, place.batch);
    let visible = visible_to(place, lengths);
    let first = index % params.splits * lanes * THREAD_KEYS + thread % lanes;
    var found = 0u;
    if params.scan == SCAN_CUTOFFS {
#if HAS_BIAS
        found = bias_cutoff(place, lengths, visible, first, lanes);
#end
    } else if place.query < real_queries(params, lengths).y {
        found = keys_after_padding(place, visible, first, lanes);
    }
    if found > atomicLoad(&findings_data[to]) { atomicMax(&findings_data[to], found); }
}
