// The standalone softmax's backward pass. The scores are bound as `q`, and `d_weights` as `v`.
//
// `lanes` neighbouring threads share a row and go through it twice: first for the mean of the
// weights' gradients, then to write the scores'.

#use state
#use row
#use logits
#use lane_sums
#use results
#use pairs
#use terms

struct Keys {
    pairs: Pairs,
    of_weights: vec4f,
}

fn keys_at(row: Row, terms: vec4f, keys: vec4u) -> Keys {
    let place = row.place;
    let read = min(keys, vec4u(seg.keys - 1u));
    let scores = bitcast<vec4f>(q_gather(start_of(seg.q, place.batch, place.head, place.query) + read * seg.q.strides.w));
    let logits = select(logits_of(row, keys, scores, true), vec4f(EMPTY), hides(scores, q_F16));
    var of_weights = vec4f(0.0);
#if D_WEIGHTS
    let bits = v_gather(start_of(seg.v, place.batch, place.head, place.query) + read * seg.v.strides.w);
    of_weights = select(bitcast<vec4f>(bits), of_weights, logits == vec4f(EMPTY));
#end
    return Keys(pairs_of(row, terms, logits, scores, of_weights), of_weights);
}

var<workgroup> means: array<f32, THREADS>;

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
    let place = place_of((group - seg.first_group) * (THREADS / lanes) + thread / lanes);
    let row = row_at(place);
    let ending = saved_ending(place);
    let own_keys = lane + lanes * vec4u(0u, 1u, 2u, 3u);

    var sums = vec4f(0.0);
    for (var first = 0u; D_WEIGHTS && first < row.end; first += 4u * lanes) {
        let at = keys_at(row, vec4f(ending.state.m, ending.factor, 0.0, 0.0), first + own_keys);
        sums = fma(at.pairs.weights, at.of_weights, sums);
    }
    means[thread] = total(sum_lanes(sums, thread, lanes));
    workgroupBarrier();
    let whole = terms_of(place, ending, means[thread - lane]);

    let to = start_of(seg.out, place.batch, place.head, place.query);
    var of_temperature = 0.0;
    for (var first = 0u; place.present && first < seg.keys; first += 4u * lanes) {
        let keys = first + own_keys;
        let pairs = keys_at(row, bitcast<vec4f>(whole.terms), keys).pairs;
        of_temperature += pairs.of_temperature;
#unroll j 4
        if keys[j] < seg.keys { out_write(to + keys[j] * seg.out.strides.w, bitcast<u32>(pairs.of_scores[j])); }
#end
    }
    of_temperature = sum_lanes(vec4f(of_temperature), thread, lanes).x;
    if place.present && lane == 0u { stats_data[store_shares(place, whole)] = bitcast<u32>(of_temperature); }
}
