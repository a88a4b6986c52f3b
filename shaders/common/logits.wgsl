// From scores to logits, four keys at a time: scale, score function, softcap, bias and ALiBi, and EMPTY
// for a key that is hidden. A score is the dot product of a query and a key, or is given.

#use visibility
#use softmax_options
#use dropout

// What a score function gives. The last two are for a backward pass.
struct Scored {
    value: vec4f,
    // The derivative by the score, or by one read of a table.
    slope: vec4f,
    // The elements that such a read takes.
    places: vec4u,
}

#if !HAS_SCORE_FUNCTION
alias ScoreTerms = u32;
fn score_terms(indices: vec3i) -> ScoreTerms { return 0u; }
fn score_function(terms: ScoreTerms, score: vec4f, j: vec4i) -> Scored { return Scored(score, vec4f(1.0), vec4u(0u)); }
#end

// What turns one row's scores into logits.
struct Row {
    place: Place,
    visible: Visible,
    // Among the segment's keys.
    position: i32,
    slope: f32,
    temperature: f32,
    sharpness: f32,
    terms: ScoreTerms,
    dropping: vec3u,
}

fn row_at(place: Place) -> Row {
    let lengths = lengths_of(params, place.batch);
    let visible = visible_to(place, lengths);
    var slope = 0.0;
    if HAS_ALIBI { slope = bitcast<f32>(packed_of_head(params.slopes, place.head)); }
    let temperature = temperature_of(place);
    let indices = row_indices(place, lengths);
    let position = position_of(params, lengths, place.query);
    return Row(place, visible, position, slope, temperature, LOG2_E / temperature, score_terms(indices), dropping_of(indices));
}

// The same, but a spare thread's row sees no key.
fn row_if_present(place: Place) -> Row {
    var row = row_at(place);
    row.visible.end = select(0u, row.visible.end, place.present);
    return row;
}

fn scored(row: Row, keys: vec4u, scores: vec4f) -> Scored {
    return score_function(row.terms, scores * params.scale, key_indices(keys));
}

// Of any size, and before any key is hidden but by the score function.
fn raw_logits(row: Row, keys: vec4u, scores: vec4f, bias: vec4f) -> vec4f {
    let score = scored(row, keys, scores).value;
    var z = score;
    if HAS_SOFTCAP { z = select(softcap(z, params.softcap), z, is_nan(z)); }
    if HAS_BIAS { z += bias; }
    if HAS_ALIBI { z -= row.slope * alibi_distances(row.position, keys); }
    if HAS_SCORE_FUNCTION { z = select(z, vec4f(EMPTY), bitcast<vec4u>(score) == vec4u(job.infinity | 0x80000000u)); }
    return z;
}

// By the rules that need no score. Where `on_edge` is false, the caller knows that no position rule
// hides any of the keys.
fn hidden_by_rules(row: Row, keys: vec4u, bias: vec4f, on_edge: bool) -> vec4<bool> {
    var hidden = vec4(false);
    if on_edge { hidden = is_out_of_reach(row.visible, keys); }
    let columns = min(keys, vec4u(params.keys - 1u));
    if HAS_MASK || HAS_BIAS { hidden |= is_masked(row.place, columns) | is_too_low(row.visible, bias); }
    if POOL_IN_PARTS { hidden |= lies_elsewhere(row.place.batch, columns); }
    if HAS_MASK_FUNCTION && mask_is_mixed { hidden |= !mask_function(row.visible.terms, key_indices(keys)); }
    return hidden;
}

fn bias_in_segment(row: Row, keys: vec4u) -> vec4f {
    return bias_of(row.place, min(keys, vec4u(params.keys - 1u)));
}

// A hidden key gets EMPTY.
fn logits_of(row: Row, keys: vec4u, scores: vec4f, on_edge: bool) -> vec4f {
    let bias = bias_in_segment(row, keys);
    let hidden = hidden_by_rules(row, keys, bias, on_edge);
    let z = raw_logits(row, keys, scores, bias);
    return select(select(clamp(z, vec4f(EMPTY), vec4f(POISONED)), vec4f(POISONED), is_nan(z)), vec4f(EMPTY), hidden);
}

fn may_see(row: Row, keys: vec4u) -> vec4<bool> {
    return !hidden_by_rules(row, keys, bias_in_segment(row, keys), true);
}

fn sees_any(row: Row, keys: vec4u) -> bool {
    return any(may_see(row, keys));
}
