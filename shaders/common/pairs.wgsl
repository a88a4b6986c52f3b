// The backward pass of one row and four keys.
//
// With d = (logit - m) * sharpness, a key weighs p = exp2(d) * factor, and the gradient of its
// logit is p * (the gradient of its weight + level + slope * d). `terms.wgsl` makes those four
// numbers for each row.

struct Pairs {
    weights: vec4f,
    of_scores: vec4f,
    // What the row's temperature gets from these keys.
    of_temperature: f32,
}

// `terms` are m, factor, level and slope. A hidden key gets 0, whatever NaN the rest holds.
fn pairs_of(row: Row, terms: vec4f, logits: vec4f, scores: vec4f, of_weights: vec4f) -> Pairs {
    let visible = logits != vec4f(EMPTY);
    let d = powers_again(logits, terms.x, row.sharpness);
    let p = exp2(d) * terms.y;
    let of_logits = p * (fma(vec4f(terms.w), d, vec4f(terms.z)) + of_weights) * (row.sharpness * LN_2);
    var of_scores = of_logits * seg.scale;
    if SOFTCAP {
        let squeezed = softcap(scores * (seg.scale / seg.softcap), 1.0);
        of_scores *= 1.0 - squeezed * squeezed;
    }
    let none = vec4f(0.0);
    return Pairs(select(none, p, visible), select(none, of_scores, visible), -LN_2 * total(select(none, of_logits * d, visible)));
}
