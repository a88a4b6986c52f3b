// The per-key statistics, from weights that are made again from each row's largest logit and
// factor, which an earlier pass left in `stats`.

struct KeySums {
    mass: vec4f,
    viewers: vec4f,
    // Viewers whose row is NaN.
    poisoned: vec4f,
}

fn totals_of(place: Place) -> vec2f {
    let at = start_of(seg.stats, place.batch, place.head, place.query);
    return bitcast<vec2f>(vec2u(stats_data[at], stats_data[at + 1u]));
}

// Adds one row to the sums of four keys.
fn with_row_added(sums: KeySums, row: Row, totals: vec2f, logits: vec4f, visible: vec4<bool>) -> KeySums {
    let p = exp2(powers_again(logits, totals.x, row.sharpness)) * totals.y;
    return KeySums(sums.mass + select(vec4f(0.0), p, visible), sums.viewers + vec4f(visible), sums.poisoned + vec4f(visible & vec4(totals.x == POISONED)));
}

fn add_to_out(index: u32, value: f32, is_poisoned: bool) {
    let before = select(0u, out_bits(index), seg.accumulates != 0u);
    let was_poisoned = is_nan(vec4f(bitcast<f32>(before))).x;
    out_write(index, select(bitcast<u32>(bitcast<f32>(before) + value), NAN_BITS, is_poisoned || was_poisoned));
}

fn store_key_sums(batch: u32, head: u32, keys: vec4u, sums: KeySums) {
#unroll j 4
    if keys[j] < seg.keys {
        let to = start_of(seg.out, batch, head, keys[j]);
        if (seg.stat_bits & 1u) != 0u { add_to_out(to, sums.mass[j], sums.poisoned[j] > 0.0); }
        if (seg.stat_bits & 2u) != 0u { add_to_out(to + (seg.stat_bits & 1u) * seg.out.strides.w, sums.viewers[j], false); }
    }
#end
}
