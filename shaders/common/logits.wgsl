// From scores to logits, four keys at a time: scale, softcap, bias and ALiBi, and EMPTY for a key that
// is hidden. A score is the dot product of a query and a key, or is given.

#use visibility
#use softmax_options

// What turns one row's scores into logits.
struct Row {
    place: Place,
    visible: Visible,
    // Among the segment's keys.
    position: i32,
    slope: f32,
    temperature: f32,
    sharpness: f32,
}

fn row_at(place: Place) -> Row {
    let lengths = lengths_of(params, place.batch);
    let visible = visible_to(place, lengths);
    var slope = 0.0;
    if HAS_ALIBI { slope = bitcast<f32>(packed_of_head(params.slopes, place.head)); }
    let temperature = temperature_of(place);
    return Row(place, visible, position_of(params, lengths, place.query), slope, temperature, LOG2_E / temperature);
}

// The same, but a spare thread's row sees no key.
fn row_if_present(place: Place) -> Row {
    var row = row_at(place);
    row.visible.end = select(0u, row.visible.end, place.present);
    return row;
}

// cap * tanh(z / cap). Drivers' own `tanh` can be NaN above 44, or good to only three digits.
fn softcap(uncapped: vec4f, cap: f32) -> vec4f {
    // At 16 caps tanh is 1, so this only keeps what follows in range.
    let limit = vec4f(16.0 * min(cap, POISONED / 16.0));
    let z = clamp(uncapped, -limit, limit);
    let x = z / cap;
    let e = exp2(abs(x) * (-2.0 * LOG2_E));
    let far = cap * sign(x) * (1.0 - e) / (1.0 + e);
    let y = x * x;
    let near = z + z * y * (-1.0 / 3.0 + y * (2.0 / 15.0 + y * (-17.0 / 315.0 + y * (62.0 / 2835.0))));
    return select(far, near, abs(x) < vec4f(0.3));
}

// Before any key is hidden, and of any size.
fn raw_logits(row: Row, keys: vec4u, scores: vec4f, bias: vec4f) -> vec4f {
    var z = scores * params.scale;
    if HAS_SOFTCAP { z = select(softcap(z, params.softcap), z, is_nan(z)); }
    if HAS_BIAS { z += bias; }
    if HAS_ALIBI { z -= row.slope * alibi_distances(row.position, keys); }
    return z;
}

// A hidden key gets EMPTY. Where `on_edge` is false, the caller knows that no position rule hides
// any of the keys.
fn logits_of(row: Row, keys: vec4u, scores: vec4f, on_edge: bool) -> vec4f {
    var hidden = vec4(false);
    if on_edge { hidden = is_out_of_reach(row.visible, keys); }

    let columns = min(keys, vec4u(params.keys - 1u));
    let bias = bias_of(row.place, columns);
    if HAS_MASK || HAS_BIAS { hidden |= is_masked(row.place, columns) | is_too_low(row.visible, bias); }
    if POOL_IN_PARTS { hidden |= lies_elsewhere(row.place.batch, columns); }
    let z = raw_logits(row, keys, scores, bias);
    return select(select(clamp(z, vec4f(EMPTY), vec4f(POISONED)), vec4f(POISONED), is_nan(z)), vec4f(EMPTY), hidden);
}

fn sees_any(row: Row, keys: vec4u) -> bool {
    return any(logits_of(row, keys, vec4f(0.0), true) != vec4f(EMPTY));
}
