// The per-key statistics, from weights that are made again from each row's normaliser: its
// largest logit and that key's weight, which the forward pass left behind.

#use logits
#use powers

struct KeySums {
    mass: vec4f,
    viewers: vec4f,
    // Viewers whose row is NaN.
    poisoned: vec4f,
}

fn normaliser_of(place: Place) -> vec2f {
    let at = row_start(params.normalisers, place);
    return bitcast<vec2f>(vec2u(normalisers_bits(at), normalisers_bits(at + 1u)));
}

// Adds one row to the sums of four keys.
fn with_row_added(sums: KeySums, row: Row, normaliser: vec2f, logits: vec4f, visible: vec4<bool>) -> KeySums {
    let p = exp2(powers_again(logits, normaliser.x, row.sharpness)) * normaliser.y;
    return KeySums(sums.mass + select(vec4f(0.0), p, visible), sums.viewers + vec4f(visible), sums.poisoned + vec4f(visible & vec4(normaliser.x == POISONED)));
}

fn add_to_statistic(start: u32, bit: u32, value: f32, is_poisoned: bool) {
    if (params.wanted & bit) == 0u { return; }
    let index = start + column_of(params.wanted, bit) * params.key_stats.strides.w;
    let before = select(0u, key_stats_bits(index), params.accumulates != 0u);
    let was_poisoned = is_nan(vec4f(bitcast<f32>(before))).x;
    key_stats_write(index, select(bitcast<u32>(bitcast<f32>(before) + value), NAN_BITS, is_poisoned || was_poisoned));
}

fn store_key_sums(batch: u32, head: u32, keys: vec4u, sums: KeySums) {
    var rows = vec2u(0u, params.keys);
    if HAS_PACKED_KEYS { rows = packed_range(params.key_starts, batch); }
#unroll j 4
    if rows.x + keys[j] < rows.y {
        let to = start_of(params.key_stats, batch, head, rows.x + keys[j]);
        add_to_statistic(to, key_mass_BIT, sums.mass[j], sums.poisoned[j] > 0.0);
        add_to_statistic(to, visible_queries_BIT, sums.viewers[j], false);
    }
#end
}
