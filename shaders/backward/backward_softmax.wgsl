// The standalone softmax's backward pass.
//
// `lanes` neighbouring threads share a row and go through it twice: first for the mean of the
// weights' gradients, then to write the scores', or with HAS_PAIR_SUMS to add to those instead.

#use lanes
#use pair_sums
#use saved_row

struct Keys {
    pairs: Pairs,
    of_weights: vec4f,
}

fn keys_at(row: Row, row_gradient: vec4f, keys: vec4u) -> Keys {
    let place = row.place;
    let read = min(keys, vec4u(params.keys - 1u));
    let scores = bitcast<vec4f>(scores_gather(row_start(params.scores, place) + read * params.scores.strides.w));
    let logits = select(logits_of(row, keys, scores, true), vec4f(EMPTY), hides(scores, scores_F16));
    var of_weights = vec4f(0.0);
#if HAS_D_WEIGHTS
    let bits = d_weights_gather(row_start(params.d_weights, place) + read * params.d_weights.strides.w);
    of_weights = select(bitcast<vec4f>(bits), of_weights, logits == vec4f(EMPTY));
#end
    return Keys(pairs_of(row, row_gradient, keys, logits, scores, of_weights), of_weights);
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
    let place = place_of((group - params.first_group) * (THREADS / lanes) + thread / lanes);
    let row = row_at(place);
    let finished = saved_row(place);
    let own_keys = lane + lanes * vec4u(0u, 1u, 2u, 3u);

    var sums = vec4f(0.0);
    for (var first = 0u; HAS_D_WEIGHTS && first < row.visible.end; first += 4u * lanes) {
        let at = keys_at(row, vec4f(finished.state.m, finished.factor, 0.0, 0.0), first + own_keys);
        sums = fma(at.pairs.weights, at.of_weights, sums);
    }
    means[thread] = total(sum_lanes(sums, thread, lanes));
    workgroupBarrier();
    let whole = whole_row_of(place, finished, means[thread - lane]);

#if HAS_PAIR_SUMS
    var run = Run();
    for (var first = 0u; place.present && first < row.visible.end; first += 4u * lanes) {
        let keys = first + own_keys;
        run = with_pairs(run, row, keys, keys_at(row, bitcast<vec4f>(whole.row_gradient), keys).pairs);
    }
    add_run(run);
#else
    let to = row_start(params.d_scores, place);
    var of_temperature = 0.0;
    for (var first = 0u; place.present && first < params.keys; first += 4u * lanes) {
        let keys = first + own_keys;
        let pairs = keys_at(row, bitcast<vec4f>(whole.row_gradient), keys).pairs;
        of_temperature += pairs.of_temperature;
#unroll j 4
        if keys[j] < params.keys { d_scores_write(to + keys[j] * params.d_scores.strides.w, bitcast<u32>(pairs.of_scores[j])); }
#end
    }
    of_temperature = sum_lanes(vec4f(of_temperature), thread, lanes).x;
    if place.present && lane == 0u { contributions_data[store_contributions(place, whole)] = bitcast<u32>(of_temperature); }
#end
}
