// The per-key statistics: each key's weight summed over queries, and how many queries see it.
//
// A workgroup takes 4 * KEY_LANES keys of one head, and walks the queries that position lets see
// them. A thread takes four keys by four queries at a time. The weights are made again from each
// row's largest logit and factor, which an earlier pass left in `stats`.

#use state
#use row
#use logits
#use lane_sums

const ROW_LANES = THREADS / KEY_LANES;

#if HOLDS_KEYS
var<private> held: array<array<vec4f, KEY_QUADS>, 4>;
#end

// A column for each query.
fn scores_of(q_rows: vec4u, k_rows: vec4u, keys: vec4u) -> mat4x4f {
    var scores = mat4x4f();
#if HOLDS_KEYS
#unroll c KEY_QUADS
#unroll i 4
    let q = q_quad(q_rows[i], c);
#unroll j 4
    scores[i][j] = add_dot(scores[i][j], q, held[j][c]);
#end
#end
#end
#else
#if KEY_QUADS
    for (var c = 0u; c < KEY_QUADS; c++) {
        let k = mat4x4f(k_quad(k_rows.x, c), k_quad(k_rows.y, c), k_quad(k_rows.z, c), k_quad(k_rows.w, c));
#unroll i 4
        let q = q_quad(q_rows[i], c);
#unroll j 4
        scores[i][j] = add_dot(scores[i][j], q, k[j]);
#end
#end
    }
#else
#unroll i 4
    scores[i] = bitcast<vec4f>(q_gather(q_rows[i] + keys * seg.q.strides.w));
#end
#end
#end
    return scores;
}

fn add_to_out(index: u32, value: f32, is_nan: bool) {
    let before = select(0u, out_bits(index), seg.accumulates != 0u);
    out_write(index, select(bitcast<u32>(bitcast<f32>(before) + value), NAN_BITS, is_nan || is_nan_bits(before)));
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    open_segment(group);
    let tiles = div_ceil(seg.keys, 4u * KEY_LANES);
    let index = group - seg.first_group;
    let batch = index / tiles / (seg.kv_heads * seg.group);
    let head = index / tiles % (seg.kv_heads * seg.group);
    let first_key = index % tiles * 4u * KEY_LANES;
    let keys = first_key + thread / ROW_LANES + KEY_LANES * vec4u(0u, 1u, 2u, 3u);
    let read = min(keys, vec4u(seg.keys - 1u));
    let k_rows = start_of(seg.k, batch, head / seg.group, 0u) + read * seg.k.strides.z;
#if HOLDS_KEYS
    // Shifting the keys along keeps this a loop, which compiles much faster.
    for (var quad = 0u; 4u * quad < seg.head_dim; quad++) {
#unroll j 4
#unroll c KEY_QUADS
        held[j][c] = held[j][min(c + 1u, KEY_QUADS - 1u)];
#end
        held[j][KEY_QUADS - 1u] = k_quad(k_rows[j], quad);
#end
    }
#end

    let viewing = queries_that_see(seg, lengths_of(seg, batch), first_key, 4u * KEY_LANES);
    let begin = viewing.x;
    let end = viewing.y;

    var mass = vec4f(0.0);
    var viewers = vec4f(0.0);
    var poisoned = vec4f(0.0);
    for (var first = begin + thread % ROW_LANES * 4u; first < end; first += 4u * ROW_LANES) {
        let queries = min(first + vec4u(0u, 1u, 2u, 3u), vec4u(end - 1u));
        let scores = scores_of(start_of(seg.q, batch, head, 0u) + queries * seg.q.strides.z, k_rows, read);
        var fresh = vec4f(0.0);
#unroll i 4
        let row = row_at(Place(true, batch, head, queries[i]));
        let logits = logits_of(row, keys, scores[i], true);
        var visible = (logits != vec4f(EMPTY)) & vec4(first + i < end);
        if KEY_QUADS == 0u { visible &= !hides(scores[i]); }
        let totals = start_of(seg.stats, batch, head, queries[i]);
        let m = bitcast<f32>(stats_data[totals]);
        let p = exp2(clamp((logits - m) * row.sharpness, vec4f(LOWEST_POWER), vec4f(0.0)));
        fresh += select(vec4f(0.0), p * bitcast<f32>(stats_data[totals + 1u]), visible);
        viewers += vec4f(visible);
        poisoned += vec4f(visible & vec4(m == POISONED));
#end
        mass += fresh;
    }

    mass = sum_lanes(mass, thread, ROW_LANES);
    viewers = sum_lanes(viewers, thread, ROW_LANES);
    poisoned = sum_lanes(poisoned, thread, ROW_LANES);
#unroll j 4
    if thread % ROW_LANES == 0u && keys[j] < seg.keys {
        let to = start_of(seg.out, batch, head, keys[j]);
        if (seg.stat_bits & 1u) != 0u { add_to_out(to, mass[j], poisoned[j] > 0.0); }
        if (seg.stat_bits & 2u) != 0u { add_to_out(to + (seg.stat_bits & 1u) * seg.out.strides.w, viewers[j], false); }
    }
#end
}
