// Combines the top keys in each row's records, one per key split, into one record's, or into the
// row's `top_keys` or `top_weights`.
//
// `lanes` threads share a row. Each merges every `lanes`-th record, and then they merge with each other.

#use merge_lanes
#use merge_top_keys
#use statistics

fn record_float(at: u32) -> f32 {
    return bitcast<f32>(records_bits(at));
}

fn store(to: u32, rank: u32, key: TopKey, finished: FinishedRow, sharpness: f32) {
    let m = finished.state.m;
    let is_key = key.logit != EMPTY && m != POISONED;
    let at = to + rank * params.listed.strides.w;
    if params.listing == LISTING_RECORD {
        listed_write(at, bitcast<u32>(key.logit));
        listed_write(at + TOP, key.token);
    } else if params.listing == LISTING_KEYS {
        listed_write(at, select(NONE, key.token, is_key));
    } else {
        let weight = exp2(power(key.logit, m, sharpness)) * finished.factor;
        listed_write(at, select(select(0u, NAN_BITS, m == POISONED), bitcast<u32>(weight), is_key));
    }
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
    let place = place_of((group - params.first_group) * (THREADS / lanes) + thread / lanes);
    let records = row_start(params.records, place);
    let temperature = record_float(records + RECORD_TEMPERATURE);
    let sharpness = LOG2_E / temperature;

    var own = empty_state();
    var list = no_top_keys();
    for (var split = lane; split < params.splits; split += lanes) {
        let record = records + split * params.record_words;
        var other = empty_state();
        other.m = record_float(record + RECORD_M);
        other.l = record_float(record + RECORD_L);
        own = merge_states(own, other, sharpness);
        // A padded row's list may have anything in it.
        let logits = record + params.record_words - 2u * TOP;
        for (var rank = 0u; rank < TOP && other.m != EMPTY; rank++) {
            let key = TopKey(record_float(logits + rank), records_bits(logits + TOP + rank));
            if !outranks(key, list[TOP - 1u]) { break; }
            list = with_top_key(list, key);
        }
    }

    let finished = finish_row(place, merge_lanes(own, sharpness, thread, lanes), temperature);
    workgroupBarrier();
    for (var rank = 0u; rank < TOP; rank++) {
        let key = take_top_key(&list, thread, lanes);
        if lane == 0u && place.present { store(row_start(params.listed, place), rank, key, finished, sharpness); }
    }
}
