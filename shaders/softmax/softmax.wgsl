// Fused masked softmax of given scores, with one read and one write.
//
// `lanes` neighbouring threads share a row, and each holds up to HELD_QUADS * 4 of its logits in
// registers, so a workgroup takes many short rows or one long one. A row too long to hold is
// split and read twice: once to leave records for `merge`, and once to normalise. Without
// `scores` it works in place, on the dot products that the kernel `scores` left in `weights`.

#use online_softmax
#use merge_lanes
#use results
#use store_top_keys

// Whether a thread loads all its scores before it uses any. Loaded singly, 64 and their addresses
// would take too many registers.
const AHEAD = LOADS_AHEAD && (weights_WIDE || HELD_QUADS <= 8u);

#if !HAS_SCORES
const HAS_F16 = false;
#else
const HAS_F16 = scores_F16;
#end

// The scores of `keys + offset`. Those past `last` are not read, and come out as anything. The offset
// is added last, or a compiler would keep all the keys in registers for later.
fn scores_at(start: u32, keys: vec4u, offset: u32, last: u32) -> vec4f {
#if weights_WIDE
    let quad = min(keys.x / 4u + offset / 4u, last / 4u);
#if !HAS_SCORES
    return weights_quad(start, quad);
#else
    return scores_quad(start, quad);
#end
#else
    let stride = select(params.scores.strides.w, params.weights.strides.w, !HAS_SCORES);
    let at = start + min(keys * stride + offset * stride, vec4u(last * stride));
#if !HAS_SCORES
    return bitcast<vec4f>(weights_gather(at));
#else
    return bitcast<vec4f>(scores_gather(at));
#end
#end
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
#if SUBGROUPS
    // Not in a struct, for which naga writes HLSL that DXC rejects.
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_invocation_id) in_subgroup: u32,
    @builtin(subgroup_size) subgroup_size: u32,
#end
    @builtin(local_invocation_index) local_index: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
#if SUBGROUPS
    let thread = open_subgroups(local_index, subgroup, subgroups, in_subgroup, subgroup_size);
#else
    let thread = local_index;
#end
    let segment = open_segment(group);
    let lanes = segment.lanes;
    let index = group - params.first_group;
    let split = index % params.splits;
    let place = place_of(index / params.splits * (THREADS / lanes) + thread / lanes);
    let row = start_row(place);
    let lane = thread & (lanes - 1u);
    // Each NEIGHBOURS threads go through one run of memory together.
    let near = min(lanes, NEIGHBOURS);
    let first_key = (split * lanes + (lane & ~(near - 1u))) * HELD_QUADS * 4u;
    let own_keys = lane & (near - 1u);
    let keys = first_key + select(own_keys + near * vec4u(0u, 1u, 2u, 3u), 4u * own_keys + vec4u(0u, 1u, 2u, 3u), weights_WIDE);
    let step = 4u * near;

#if !HAS_SCORES
    let start = row_start(params.weights, place);
#else
    let start = row_start(params.scores, place);
#end

    // Scores, then logits, then weights relative to this thread's own maximum.
    var held = array<vec4f, HELD_QUADS>();
    let last = max(row.visible.end, 1u) - 1u;
    // In place, the scores are dot products, which hide nothing however low.
    var may_hide = HAS_SCORES;
    if AHEAD {
        // With no branch between the loads, a thread waits for memory once. Testing them all here
        // also keeps a compiler from moving each down to its use. As bits, the scores that hide a key
        // lie above all other numbers.
        var highest = 0u;
#unroll i HELD_QUADS
        held[i] = scores_at(start, keys, i * step, last);
        let bits = bitcast<vec4u>(held[i]);
        highest = max(max(max(highest, bits.x), max(bits.y, bits.z)), bits.w);
#end
        may_hide &= highest >= bitcast<u32>(hiding_value(HAS_F16));
        if may_hide {
#unroll i HELD_QUADS
            held[i] = select(held[i], vec4f(EMPTY), hides(held[i], HAS_F16));
#end
        }
    }
    var own = empty_state();
#unroll i HELD_QUADS
    if first_key + i * step < params.keys {
        if !AHEAD { held[i] = scores_at(start, keys, i * step, last); }
        let hidden = select(hides(held[i], HAS_F16), bitcast<vec4u>(held[i]) == vec4u(bitcast<u32>(EMPTY)), AHEAD);
        held[i] = logits_of(row, keys + i * step, held[i], true);
        if may_hide { held[i] = select(held[i], vec4f(EMPTY), hidden); }
        own.m = max(own.m, largest(held[i]));
    }
#end
#if TOP
    if segment.mode == MODE_RECORD {
        var top = no_top_keys();
#unroll i HELD_QUADS
        if first_key + i * step < params.keys { top = with_top_keys(top, held[i], tokens_of(keys + i * step)); }
#end
        store_top_keys(top, place, split, thread, lanes);
    }
#end
#unroll i HELD_QUADS
    if first_key + i * step < params.keys { held[i] = add_keys(&own, row, keys + i * step, held[i]); }
#end

    var state = merge_lanes(own, row.sharpness, thread, lanes);
    if !place.present { return; }
    if params.mode == MODE_WEIGHTS {
        let record = row_start(params.row_results, place);
        state.m = bitcast<f32>(row_results_bits(record + RECORD_M));
        state.l = bitcast<f32>(row_results_bits(record + RECORD_L));
    }
    let to = destination_of(place, split, state, row.temperature);
    if lane == 0u && params.mode != MODE_WEIGHTS { store_state(to); }
    if params.mode == MODE_RECORD { return; }

    let to_weights = row_start(params.weights, place);
    let factor = exp2(power(own.m, state.m, row.sharpness));
#unroll i HELD_QUADS
    if first_key + i * step < params.keys {
        let bits = normalise(to.finished, held[i] * factor);
#if weights_WIDE
        if keys.x + i * step < params.keys { weights_write_quad(to_weights, (keys.x + i * step) / 4u, bits); }
#else
#unroll j 4
        let key = keys[j] + i * step;
        if key < params.keys { weights_write(to_weights + key * params.weights.strides.w, bits[j]); }
#end
#end
    }
#end
}
