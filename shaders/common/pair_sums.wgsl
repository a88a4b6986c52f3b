// Adds up the gradient of a tensor that many pairs share: `bias`, `alibi` or a table.
//
// Any thread may add to any element, in any order. So that results still repeat bit for bit, each
// element is an exact sum: SUM_DIGITS signed 32-bit digits, lowest first, in units of 2^-149, and then a
// word that is set once it is not finite. A thread first sums a run of terms of one element on its own.

#use pair_gradients

#if HAS_PAIR_SUMS
struct Run {
    element: u32,
    sum: f32,
}

fn add_run(run: Run) {
    let bits = bitcast<u32>(run.sum);
    let exponent = (bits >> 23u) & 0xffu;
    if exponent == 0u { return; }
    let start = params.pair_sums.offset + run.element * (SUM_DIGITS + 1u);
    let size = i32((bits & 0x7fffffu) | 0x800000u);
    let mantissa = select(size, -size, bits >= 0x80000000u);
    let shift = (exponent - 1u) % 32u;
    var digit = select((exponent - 1u) / 32u, SUM_DIGITS, exponent == 0xffu);
    var added = bitcast<i32>(bitcast<u32>(mantissa) << shift);
    var carry = ((mantissa >> 1u) >> (31u - shift)) + i32(added < 0);
    for (; digit < SUM_DIGITS && (added | carry) != 0; digit++) {
        let before = atomicAdd(&pair_sums_data[start + digit], bitcast<u32>(added));
        let has_risen = bitcast<i32>(before + bitcast<u32>(added)) > bitcast<i32>(before);
        added = carry + i32(added > 0 && !has_risen) - i32(added < 0 && has_risen);
        carry = 0;
    }
    if (added | carry) != 0 { atomicStore(&pair_sums_data[start + SUM_DIGITS], 1u); }
}

// Adds one row's terms for four keys. `add_run` must get the last run in the end.
fn with_pairs(before: Run, row: Row, keys: vec4u, pairs: Pairs) -> Run {
    var terms = pairs.of_logits;
    var columns = (keys + params.first_key) * params.follows_keys;
    if SUMS_ALIBI { terms *= -alibi_distances(row.position, keys); }
    if SUMS_TABLE {
        terms = pairs.of_leaf;
        columns = pairs.places;
    }
    columns -= params.first_column;
    let counts = (size_bits(terms) != vec4u(0u)) & (columns < vec4u(params.columns));
    var elements = select(vec4u(NONE), row_start(params.elements, row.place) + columns, counts);

    var run = before;
    loop {
        let is_own = elements == vec4u(run.element);
        run.sum += total(select(vec4f(0.0), terms, is_own));
        elements = select(elements, vec4u(NONE), is_own);
        if least(elements) == NONE { break; }
        add_run(run);
        run = Run(least(elements), 0.0);
    }
    return run;
}
#end
