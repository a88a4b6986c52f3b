// Fused attention, a thread per row.
//
// Each thread keeps ROWS queries and their sums of values to itself, and walks the keys TILE_KEYS
// at a time. All threads read the same key at once, so nothing is staged and there is no barrier.
// That suits a software driver, which runs threads as SIMD lanes and broadcasts such reads.

#use state
#use row
#use logits
#use tiles
#use results

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    let segment = open_segment(group);
    let work = work_of(segment, group);
    let span = span_of(segment, work);

    var rows = array<Row, ROWS>();
    var states = array<State, ROWS>();
    var q = array<array<vec4f, KEY_QUADS>, ROWS>();
#unroll r ROWS
    let place = place_in_tile(work, r * THREADS + thread);
    rows[r] = row_at(place);
    states[r] = empty_state();
    let q_row = start_of(seg.q, place.batch, place.head, place.query);
#unroll c KEY_QUADS
    q[r][c] = q_quad(q_row, c);
#end
#end
#if VALUE_DIM
    var sums = array<array<vec4f, VALUE_QUADS>, ROWS>();
#end

    for (var visit = span.begin; visit < span.end; visit++) {
        let first_key = first_key_of(span, visit);

        // Scores, then logits, then weights.
        var p = array<array<vec4f, TILE_QUADS>, ROWS>();
#unroll j TILE_KEYS
        let k_row = start_of(seg.k, work.batch, work.kv_head, min(first_key + j, span.last_key));
        var products = array<vec4f, ROWS>();
#unroll c KEY_QUADS
        let k = k_quad(k_row, c);
#unroll r ROWS
        products[r] = fma(q[r][c], k, products[r]);
#end
#end
#unroll r ROWS
        p[r][j / 4u][j % 4u] = total(products[r]);
#end
#end

        var factors = array<f32, ROWS>();
#unroll r ROWS
        var state = states[r];
        var m = state.m;
#unroll j TILE_QUADS
        p[r][j] = logits_of(rows[r], first_key + 4u * j + vec4u(0u, 1u, 2u, 3u), p[r][j], true);
        m = max(m, largest(p[r][j]));
#end
        factors[r] = raise_state(&state, m, rows[r].sharpness);
#unroll j TILE_QUADS
        p[r][j] = add_keys(&state, p[r][j], first_key + 4u * j + vec4u(0u, 1u, 2u, 3u), rows[r].sharpness);
#end
        states[r] = state;
#end

#if VALUE_DIM
        var v_rows = array<u32, TILE_KEYS>();
#unroll j TILE_KEYS
        v_rows[j] = start_of(seg.v, work.batch, work.kv_head, min(first_key + j, span.last_key));
#end
#unroll c VALUE_QUADS
#unroll r ROWS
        sums[r][c] *= factors[r];
#end
#unroll j TILE_KEYS
        let v = v_quad(v_rows[j], c);
#unroll r ROWS
        sums[r][c] = fma(vec4f(p[r][j / 4u][j % 4u]), v, sums[r][c]);
#end
#end
#end
#end
    }

#if VALUE_DIM
    // 0 times a NaN in a hidden key's value is NaN. That is rare, so instead of guarding each
    // product above, sums that came out wrong are made again from the visible keys alone.
    var finite = true;
#unroll r ROWS
#unroll c VALUE_QUADS
    finite &= is_finite(sums[r][c]);
#end
#end
    for (var step = span.begin * TILE_KEYS; step < select(span.end * TILE_KEYS, 0u, finite); step++) {
        let key = first_key_of(span, step / TILE_KEYS) + step % TILE_KEYS;
        let k_row = start_of(seg.k, work.batch, work.kv_head, min(key, span.last_key));
        let v_row = start_of(seg.v, work.batch, work.kv_head, min(key, span.last_key));
#unroll r ROWS
        var products = vec4f(0.0);
#unroll c KEY_QUADS
        products = fma(q[r][c], k_quad(k_row, c), products);
#end
        let logit = logits_of(rows[r], vec4u(key), vec4f(total(products)), true).x;
        let p = exp2(power(logit, states[r].m, rows[r].sharpness));
#unroll c VALUE_QUADS
        let sum = select(sums[r][c], vec4f(0.0), step == span.begin * TILE_KEYS);
        sums[r][c] = select(fma(vec4f(p), v_quad(v_row, c), sum), sum, logit == EMPTY);
#end
#end
    }
#end

#unroll r ROWS
    let place = rows[r].place;
    if place.present {
        let to = destination_of(place, work.split, states[r], temperature_of(place));
        store_state(to);
#if VALUE_DIM
#unroll c VALUE_QUADS
        store_values(to, c, sums[r][c]);
#end
#end
    }
#end
}
