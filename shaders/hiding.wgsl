// Finds what `mask` and `bias` imply beyond single pairs: how low a bias must be to hide a key from
// each row, or how many keys of left padding each sequence has. Given scores are bound as `q`.
//
// `lanes` neighbouring threads share a row's split, and each looks at up to THREAD_KEYS of its keys.
// Their findings go to `out` as maxima, so the order does not matter.

#use state
#use row
#use logits

// The `mode`s.
const CLEARS = 0u;
const FINDS_FLOORS = 1u;

const HIDING_GAP = 9000.0;

// The rank of the highest bias that lies HIDING_GAP or more below `bias`.
fn floor_under(bias: f32) -> u32 {
    let rounded = bias - HIDING_GAP;
    let is_too_high = bias - rounded < HIDING_GAP;
    return min(ranks(vec4f(rounded)).x - u32(is_too_high), ranks(vec4f(bias)).x - 1u);
}

#if BIAS
fn floor_of(row: Row, first: u32, lanes: u32) -> u32 {
    let place = row.place;
    // The row's keys are counted without the gap between the kept ones and the window.
    let kept = min(kept_keys, row.window_start);
    let lowest = hiding_value(bias_F16);
    var highest = lowest;
    for (var i = 0u; i < THREAD_KEYS; i += 4u) {
        let counts = first + lanes * (i + vec4u(0u, 1u, 2u, 3u));
        let keys = counts + select(vec4u(row.window_start - kept), vec4u(0u), counts < vec4u(kept));
        if keys.x >= row.end { break; }
        let columns = min(keys, vec4u(row.end - 1u));
        let bias = bias_of(place, columns);
        var counted = !(is_masked(place, columns) | loaded_non_finite(bias)) & (keys < vec4u(row.end));
#if SCORES
        // Few scores need be read, since few keys raise the highest bias.
        if any(counted & (bias > vec4f(highest))) {
            let scores = q_gather(start_of(seg.q, place.batch, place.head, place.query) + columns * seg.q.strides.w);
            counted &= !hides(bitcast<vec4f>(scores), q_F16);
        }
#end
        highest = max(highest, largest(select(vec4f(lowest), bias, counted)));
    }
    return max(floor_under(highest), ranks(vec4f(lowest)).x);
}
#end

// How many keys there are from the first that `mask` and `bias` let the row see, or 0.
fn keys_after_padding(row: Row, first: u32, lanes: u32) -> u32 {
    var found = seg.keys;
    for (var i = 0u; i < THREAD_KEYS && first + lanes * i < found; i += 4u) {
        let keys = min(first + lanes * (i + vec4u(0u, 1u, 2u, 3u)), vec4u(seg.keys - 1u));
        let hidden = is_masked(row.place, keys) | is_too_low(row, bias_of(row.place, keys));
        let visible = select(keys, vec4u(seg.keys), hidden);
        found = min(min(visible.x, visible.y), min(visible.z, visible.w));
    }
    return select(0u, seg.total_keys - seg.first_key - found, found < seg.keys);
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
    let index = group - seg.first_group;
    let place = place_of(index / seg.splits * (THREADS / lanes) + thread / lanes);
    if !place.present { return; }
    let to = start_of(seg.out, place.batch, place.head, place.query);
    if seg.mode == CLEARS {
        atomicStore(&out_data[to], 0u);
        return;
    }

    let row = row_at(place);
    let first = index % seg.splits * lanes * THREAD_KEYS + thread % lanes;
    var found = 0u;
    if seg.mode == FINDS_FLOORS {
#if BIAS
        found = floor_of(row, first, lanes);
#end
    } else if place.query < real_queries(seg, lengths_of(seg, place.batch)) {
        found = keys_after_padding(row, first, lanes);
    }
    if found > atomicLoad(&out_data[to]) { atomicMax(&out_data[to], found); }
}
