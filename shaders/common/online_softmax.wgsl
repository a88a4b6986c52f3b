// Adds keys to a row's state, four at a time.

#use logits
#use row_state
#use weighted_sums

// `row_at`, for a row that keys will be added to.
fn start_row(place: Place) -> Row {
    open_weighted_sums(place.batch);
    return row_at(place);
}

// The token of the lowest of four keys that has this logit, or NONE.
fn first_token_with(logit: f32, logits: vec4f, keys: vec4u) -> u32 {
    return least(select(vec4u(NONE), tokens_of(keys), logits == vec4f(logit)));
}

// The state must have been raised to cover the keys. Returns their weights.
fn add_keys(state: ptr<function, RowState>, row: Row, keys: vec4u, logits: vec4f) -> vec4f {
    return add_visible_keys(state, row, keys, logits, logits != vec4f(EMPTY));
}

fn add_visible_keys(state: ptr<function, RowState>, row: Row, keys: vec4u, logits: vec4f, visible: vec4<bool>) -> vec4f {
    let d = powers(logits, (*state).m, row.sharpness);
    let p = select(vec4f(0.0), exp2(d), visible);
    (*state).l += total(p);
    if TRACKS_ENTROPY { (*state).t += total(p * d); }
#each WEIGHTED_SUMS
    (*state).$ += total(p * $_terms(row, keys));
#end
    if TRACKS_COUNT { (*state).count += total(vec4f(visible)); }
    if TRACKS_ARGMAX { (*state).argmax = min((*state).argmax, first_token_with((*state).m, logits, keys)); }
    return p;
}

fn unless_faulty(row: Row, state: RowState) -> RowState {
    var checked = state;
    if is_faulty(row.place.batch) { checked.m = POISONED; }
    return checked;
}

// Tiles inside a span are not masked, so a padded row may have gathered anything.
fn without_padding(row: Row, state: RowState) -> RowState {
    var real = state;
    if row.visible.end == 0u { real = empty_state(); }
    return unless_faulty(row, real);
}
