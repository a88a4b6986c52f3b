// For the backward kernels in which a thread takes four outer items by four inner ones: from their
// products to what multiplies the inner items' vectors.

#use backward_passes
#use pair_sums

// Four rows, and their row gradients.
var<private> rows: array<Row, 4>;
var<private> gradients_of_rows: array<vec4f, 4>;
var<private> of_temperatures: vec4f = vec4f(0.0);
#if HAS_PAIR_SUMS
var<private> runs: array<Run, 4> = array<Run, 4>();

fn add_last_runs() {
#unroll i 4
    add_run(runs[i]);
#end
}
#end

fn open_row(index: u32, place: Place) {
    rows[index] = row_if_present(place);
    gradients_of_rows[index] = row_gradients_quad(row_start(params.row_gradients, place), 0u);
}

#if DKV_PASS
fn outer_qk(start: u32, quad: u32) -> vec4f { return k_quad(start, quad); }
fn inner_qk(start: u32, quad: u32) -> vec4f { return q_quad(start, quad); }
#if VALUE_QUADS
fn outer_value(start: u32, quad: u32) -> vec4f { return v_quad(start, quad); }
fn inner_value(start: u32, quad: u32) -> vec4f { return row_gradients_quad(start, quad); }
#end

fn open_outer(inner_loop: InnerLoop, outer: vec4u) {}

// Readies `rows` for a thread's items, and returns its keys.
fn open_inner_tile(inner_loop: InnerLoop, tile: InnerTile, outer: vec4u, inner: vec4u) -> vec4u {
#unroll i 4
    open_row(i, inner_place(inner_loop, tile, inner[i]));
#end
    return inner_loop.work.first_row + outer;
}

// Between a column for each outer item and a column for each row.
fn by_rows(products: mat4x4f) -> mat4x4f { return transpose(products); }
#else
fn outer_qk(start: u32, quad: u32) -> vec4f { return q_quad(start, quad); }
fn inner_qk(start: u32, quad: u32) -> vec4f { return k_quad(start, quad); }
#if VALUE_QUADS
fn outer_value(start: u32, quad: u32) -> vec4f { return row_gradients_quad(start, quad); }
fn inner_value(start: u32, quad: u32) -> vec4f { return v_quad(start, quad); }
#end

fn open_outer(inner_loop: InnerLoop, outer: vec4u) {
#unroll i 4
    open_row(i, place_in_tile(inner_loop.work, outer[i]));
#end
}

fn open_inner_tile(inner_loop: InnerLoop, tile: InnerTile, outer: vec4u, inner: vec4u) -> vec4u { return tile.first + inner; }

fn by_rows(products: mat4x4f) -> mat4x4f { return products; }
#end

fn any_is_visible(keys: vec4u) -> bool {
    var visible = false;
#unroll i 4
    visible |= sees_any(rows[i], keys);
#end
    return visible;
}

// What multiplies the inner items' qk vectors, and their value vectors. A column for each outer item.
struct Multipliers {
    qk: mat4x4f,
    value: mat4x4f,
}

fn multipliers_of(keys: vec4u, qk_products: mat4x4f, value_products: mat4x4f) -> Multipliers {
    let scores = by_rows(qk_products);
    let of_weights = by_rows(value_products);
    var result = Multipliers();
#unroll i 4
    let dropped = is_dropped(rows[i].dropping, keys);
    let logits = logits_of(rows[i], keys, scores[i], true);
    let pairs = pairs_of(rows[i], gradients_of_rows[i], keys, logits, scores[i], after_dropout(of_weights[i], dropped));
#if HAS_PAIR_SUMS
    runs[i] = with_pairs(runs[i], rows[i], keys, pairs);
#end
    result.qk[i] = pairs.of_scores;
    result.value[i] = weights_after_dropout(pairs, dropped);
    if SUMS_TEMPERATURE { of_temperatures[i] += pairs.of_temperature; }
#end
    return Multipliers(by_rows(result.qk), by_rows(result.value));
}
