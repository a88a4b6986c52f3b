// Fused masked softmax of given scores, with one read and one write.
//
// `lanes` neighbouring threads share a row, and each holds up to HELD_QUADS * 4 of its logits in
// registers, so a workgroup takes many short rows or one long one. A row too long to hold is
// split and read twice: once to leave records for `merge`, and once to normalise.

#use state
#use row
#use logits
#use lanes
#use results

// Whether a thread loads all its scores before it uses any. Loaded singly, 64 and their addresses
// would take too many registers.
const AHEAD = LOADS_AHEAD && (out_WIDE || HELD_QUADS <= 8u);

#if IN_PLACE
const HAS_F16 = false;
#else
const HAS_F16 = q_F16;
#end

// The scores of `keys + offset`. Those past `last` are not read, and come out as anything. The offset
// is added last, or a compiler would keep all the keys in registers for later.
fn scores_at(start: u32, keys: vec4u, offset: u32, last: u32) -> vec4f {
#if out_WIDE
    let quad = min(keys.x / 4u + offset / 4u, last / 4u);
#if IN_PLACE
    return out_quad(start, quad);
#else
    return q_quad(start, quad);
#end
#else
    let stride = select(seg.q.strides.w, seg.out.strides.w, IN_PLACE);
    let at = start + min(keys * stride + offset * stride, vec4u(last * stride));
#if IN_PLACE
    return bitcast<vec4f>(out_gather(at));
#else
    return bitcast<vec4f>(q_gather(at));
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
    let lanes = open_segment(group).lanes;
    let index = group - seg.first_group;
    let split = index % seg.splits;
    let place = place_of(index / seg.splits * (THREADS / lanes) + thread / lanes);
    let row = row_at(place);
    let lane = thread & (lanes - 1u);
    // Each NEIGHBOURS threads go through one run of memory together.
    let near = min(lanes, NEIGHBOURS);
    let first_key = (split * lanes + (lane & ~(near - 1u))) * HELD_QUADS * 4u;
    let own_keys = lane & (near - 1u);
    let keys = first_key + select(own_keys + near * vec4u(0u, 1u, 2u, 3u), 4u * own_keys + vec4u(0u, 1u, 2u, 3u), out_WIDE);
    let step = 4u * near;

#if IN_PLACE
    let start = start_of(seg.out, place.batch, place.head, place.query);
#else
    let start = start_of(seg.q, place.batch, place.head, place.query);
#end

    // Scores, then logits, then weights relative to this thread's own maximum.
    var held = array<vec4f, HELD_QUADS>();
    let last = max(row.end, 1u) - 1u;
    // In place, the scores are dot products, which hide nothing however low.
    var may_hide = !IN_PLACE;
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
    if first_key + i * step < seg.keys {
        if !AHEAD { held[i] = scores_at(start, keys, i * step, last); }
        let hidden = select(hides(held[i], HAS_F16), bitcast<vec4u>(held[i]) == vec4u(bitcast<u32>(EMPTY)), AHEAD);
        held[i] = logits_of(row, keys + i * step, held[i], true);
        if may_hide { held[i] = select(held[i], vec4f(EMPTY), hidden); }
        own.m = max(own.m, largest(held[i]));
    }
#end
#unroll i HELD_QUADS
    if first_key + i * step < seg.keys { held[i] = add_keys(&own, held[i], keys + i * step, row.sharpness); }
#end

    var state = merge_lanes(own, row.sharpness, thread, lanes);
    if !place.present { return; }
    if seg.mode == MODE_NORMALISE {
        let record = start_of(seg.stats, place.batch, place.head, place.query);
        state.m = bitcast<f32>(stats_data[record]);
        state.l = bitcast<f32>(stats_data[record + 1u]);
    }
    let to = destination_of(place, split, state, row.temperature);
    if lane == 0u && seg.mode != MODE_NORMALISE { store_state(to); }
    if seg.mode == MODE_PARTIAL { return; }

    let factor = exp2(power(own.m, state.m, row.sharpness));
#unroll i HELD_QUADS
    if first_key + i * step < seg.keys {
        let bits = normalise(to.ending, held[i] * factor);
#if out_WIDE
        if keys.x + i * step < seg.keys { out_write_quad(to.out, (keys.x + i * step) / 4u, bits); }
#else
#unroll j 4
        let key = keys[j] + i * step;
        if key < seg.keys { out_write(to.out + key * seg.out.strides.w, bits[j]); }
#end
#end
    }
#end
}
