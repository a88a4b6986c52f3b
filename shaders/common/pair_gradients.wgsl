// The backward pass of one row and four keys.
//
// With d = (logit - m) * sharpness, a key weighs p = exp2(d) * factor, and the gradient of its
// logit is p * (the gradient of its weight + level + slope * d). Those four numbers (m, factor,
// level and slope) are the row gradient, which `saved_row.wgsl` makes.

#use logits
#use powers

struct Pairs {
    weights: vec4f,
    of_scores: vec4f,
    // What the row's temperature gets from these keys.
    of_temperature: f32,
    // For `pair_sums.wgsl`: of the logits before the temperature, and of the score function's leaf.
    of_logits: vec4f,
    of_leaf: vec4f,
    places: vec4u,
}

// A hidden key gets 0, whatever NaN the rest holds.
fn pairs_of(row: Row, row_gradient: vec4f, keys: vec4u, logits: vec4f, scores: vec4f, of_weights: vec4f) -> Pairs {
    let visible = logits != vec4f(EMPTY);
    let d = powers_again(logits, row_gradient.x, row.sharpness);
    let p = exp2(d) * row_gradient.y;
    let of_logits = p * (fma(vec4f(row_gradient.w), d, vec4f(row_gradient.z)) + of_weights) * (row.sharpness * LN_2);
    let score = scored(row, keys, scores);
    var slopes = score.slope;
    if HAS_SOFTCAP {
        let squeezed = softcap(select(scores * (params.scale / params.softcap), score.value / params.softcap, HAS_SCORE_FUNCTION), 1.0);
        slopes *= 1.0 - squeezed * squeezed;
    }
    let none = vec4f(0.0);
    return Pairs(
        select(none, p, visible),
        select(none, of_logits * params.scale * slopes, visible),
        -LN_2 * total(select(none, of_logits * d, visible)),
        select(none, of_logits, visible),
        select(none, of_logits * slopes, visible),
        score.places,
    );
}

// The weights that reached `out`. Those of a NaN row stay NaN.
fn weights_after_dropout(pairs: Pairs, dropped: vec4<bool>) -> vec4f {
    return pairs.weights * select(vec4f(dropout_gain()), vec4f(0.0), dropped);
}
