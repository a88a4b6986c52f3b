// Combines each row's records, one per key split, into its results or into one record.
//
// `lanes` threads share four features of a row. Each merges every `lanes`-th record, and then
// they merge with each other.

#use state
#use row
#use lanes
#use results

var<workgroup> lane_sums: array<vec4f, THREADS>;

const QUADS = max(VALUE_QUADS, 1u);

fn record_floats(first: u32, last: u32) -> vec4f {
    return bitcast<vec4f>(q_gather(min(first + vec4u(0u, 1u, 2u, 3u), vec4u(last))));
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
    let lane = thread % lanes;
    let item = (group - seg.first_group) * (THREADS / lanes) + thread / lanes;
    let quad = item % QUADS;
    let place = place_of(item / QUADS);

    // The records are bound as `q`.
    let records = start_of(seg.q, place.batch, place.head, place.query);
    let temperature = bitcast<f32>(q_bits(records + 4u));
    let sharpness = LOG2_E / temperature;

    var own = empty_state();
    var sums = vec4f(0.0);
    for (var split = lane; split < seg.splits; split += lanes) {
        let record = records + split * (RECORD_WORDS + seg.value_dim);
        let last = record + RECORD_WORDS + VALUE_DIM - 1u;
        let words = record_floats(record, last);
        var other = State(words.x, words.y, words.z, bitcast<f32>(q_bits(record + 6u)), q_bits(record + 3u), bitcast<f32>(q_bits(record + 5u)));
        let m = max(own.m, other.m);
        let values = record_floats(record + RECORD_WORDS + 4u * quad, last);
        sums = sums * raise_state(&own, m, sharpness) + values * raise_state(&other, m, sharpness);
        own = sum_states(own, other);
    }

    let state = merge_lanes(own, sharpness, thread, lanes);
    lane_sums[thread] = sums * raise_state(&own, state.m, sharpness);
    workgroupBarrier();
    if lane != 0u || !place.present { return; }

    let to = destination_of(place, 0u, state, temperature);
    if quad == 0u { store_state(to); }
#if VALUE_DIM
    sums = vec4f(0.0);
    for (var other = 0u; other < lanes; other++) { sums += lane_sums[thread + other]; }
    store_values(to, quad, sums);
#end
}
