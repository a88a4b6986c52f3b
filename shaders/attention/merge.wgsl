// Combines each row's records, one per key split, into its results or into one record.
//
// `lanes` threads share four features of a row. Each merges every `lanes`-th record, and then
// they merge with each other.

#use merge_lanes
#use results

var<workgroup> lane_sums: array<vec4f, THREADS>;

const QUADS = max(VALUE_QUADS, 1u);

fn record_float(at: u32) -> f32 {
    return bitcast<f32>(records_bits(at));
}

fn state_in(record: u32) -> RowState {
    return RowState(
        record_float(record + RECORD_M),
        record_float(record + RECORD_L),
        record_float(record + RECORD_T),
        record_float(record + RECORD_COUNT),
        records_bits(record + RECORD_ARGMAX),
#each WEIGHTED_SUMS
        record_float(record + $_WORD),
#end
    );
}

// Past the last value, this repeats the record's last word.
fn values_in(record: u32, quad: u32) -> vec4f {
    let words = min(RECORD_WORDS + 4u * quad + vec4u(0u, 1u, 2u, 3u), vec4u(RECORD_WORDS + VALUE_DIM - 1u));
    return bitcast<vec4f>(records_gather(record + words));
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
    let item = (group - params.first_group) * (THREADS / lanes) + thread / lanes;
    let quad = item % QUADS;
    let place = place_of(item / QUADS);

    let records = row_start(params.records, place);
    let temperature = record_float(records + RECORD_TEMPERATURE);
    let sharpness = LOG2_E / temperature;

    var own = empty_state();
    var sums = vec4f(0.0);
    for (var split = lane; split < params.splits; split += lanes) {
        let record = records + split * params.record_words;
        var other = state_in(record);
        let m = max(own.m, other.m);
        sums = sums * raise_state(&own, m, sharpness) + values_in(record, quad) * raise_state(&other, m, sharpness);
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
