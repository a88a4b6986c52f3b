// For the backward kernels in which a thread takes four held items by four walked ones: from their
// products to what multiplies the walked items' vectors.

// Four rows, and their terms.
var<private> rows: array<Row, 4>;
var<private> row_terms: array<vec4f, 4>;
var<private> of_temperatures: vec4f = vec4f(0.0);

fn open_row(index: u32, place: Place) {
    rows[index] = row_at(place);
    rows[index].end = select(0u, rows[index].end, place.present);
    row_terms[index] = stats_quad(start_of(seg.stats, place.batch, place.head, place.query), 0u);
}

#if BY_KEY
fn held_first(start: u32, quad: u32) -> vec4f { return k_quad(start, quad); }
fn walked_first(start: u32, quad: u32) -> vec4f { return q_quad(start, quad); }
#if SECOND_QUADS
fn held_second(start: u32, quad: u32) -> vec4f { return v_quad(start, quad); }
fn walked_second(start: u32, quad: u32) -> vec4f { return stats_quad(start, quad); }
#end

fn open_held(walk: Walk, held: vec4u) {}

// Readies `rows` for a thread's items, and returns its keys.
fn open_stop(walk: Walk, stop: Stop, held: vec4u, walked: vec4u) -> vec4u {
#unroll i 4
    open_row(i, walked_place(walk, stop, walked[i]));
#end
    return walk.work.first_row + held;
}

// Between a column for each held item and a column for each row.
fn by_rows(products: mat4x4f) -> mat4x4f { return transpose(products); }
#else
fn held_first(start: u32, quad: u32) -> vec4f { return q_quad(start, quad); }
fn walked_first(start: u32, quad: u32) -> vec4f { return k_quad(start, quad); }
#if SECOND_QUADS
fn held_second(start: u32, quad: u32) -> vec4f { return stats_quad(start, quad); }
fn walked_second(start: u32, quad: u32) -> vec4f { return v_quad(start, quad); }
#end

fn open_held(walk: Walk, held: vec4u) {
#unroll i 4
    open_row(i, place_in_tile(walk.work, held[i]));
#end
}

fn open_stop(walk: Walk, stop: Stop, held: vec4u, walked: vec4u) -> vec4u { return stop.first + walked; }

fn by_rows(products: mat4x4f) -> mat4x4f { return products; }
#end

fn any_is_visible(keys: vec4u) -> bool {
    var visible = false;
#unroll i 4
    visible |= sees_any(rows[i], keys);
#end
    return visible;
}

// What multiplies the walked items' first vectors, and their second. A column for each held item.
struct Multipliers {
    first: mat4x4f,
    second: mat4x4f,
}

fn multipliers_of(keys: vec4u, first_products: mat4x4f, second_products: mat4x4f) -> Multipliers {
    let scores = by_rows(first_products);
    let of_weights = by_rows(second_products);
    var result = Multipliers();
#unroll i 4
    let pairs = pairs_of(rows[i], row_terms[i], logits_of(rows[i], keys, scores[i], true), scores[i], of_weights[i]);
    result.first[i] = pairs.of_scores;
    result.second[i] = pairs.weights;
    if SUMS_TEMPERATURE { of_temperatures[i] += pairs.of_temperature; }
#end
    return Multipliers(by_rows(result.first), by_rows(result.second));
}
