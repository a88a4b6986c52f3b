// Attention's backward pass on cooperative matrices.
//
// A workgroup takes TILE_ROWS queries or keys and loops over the others, as
// `common/backward_passes.wgsl` and `common/matrices.wgsl` describe. It sums one gradient: d_q, d_k
// or (SUMS_VALUE_VECTORS) d_v.
// Summing d_k and d_v together would save one product in eight, and need more registers than a
// thread has.
//
// Gradients may have any size, so the multipliers are brought into f16's range by a power of two.
// The workgroup lowers that, and rescales its sums, only when a multiplier would overflow.

#use backward_passes
#use pair_sums
#use matrix_sums

struct Signals {
    last_visible_turn: atomic<u32>,
    // Of any multiplier so far, biased as in f32.
    highest_exponent: atomic<u32>,
    // Set once a vector to be summed is not finite.
    has_non_finite: atomic<u32>,
}

// The highest such exponent that fits.
var<private> ceiling: u32 = 27u;
const HEADROOM = 6u;

var<private> own_row: Row;
var<private> own_gradient: vec4f;
// What the row's stored `d_out` must be multiplied by.
var<private> d_out_unit: f32;
// The mean of its weights' gradients, and how far rounding alone can take one from that.
var<private> mean: f32;
var<private> slack: f32;
var<private> of_temperature: f32 = 0.0;
#if HAS_PAIR_SUMS
var<private> own_run: Run = Run();
#end

fn open_row(place: Place) {
    own_row = row_if_present(place);
    let at = row_start(params.row_gradients, place) / 4u;
#if HALVES
    own_gradient = bitcast<vec4f>(vec4u(row_gradients_data[at], row_gradients_data[at + 1u]));
    let of_d_out = bitcast<vec4f>(vec4u(row_gradients_data[at + 2u], row_gradients_data[at + 3u]));
#else
    own_gradient = row_gradients_quad(4u * at, 0u);
    let of_d_out = row_gradients_quad(4u * at, 1u);
#end
    d_out_unit = of_d_out.x;
    mean = of_d_out.y;
    slack = of_d_out.z;
#if VALUE_BLOCKS
    // The level has the mean taken off, which is done to each product instead.
    own_gradient.z += mean;
#end
}

// The multipliers are stored times 2 to this power.
fn multiplier_exponent() -> i32 {
    return select(0, 141 - i32(ceiling), HALVES);
}

fn multipliers_of(first_key: u32, thread: u32, i: u32) -> vec4f {
    let scores = pair_scores(thread, i);
    let keys = pair_keys(first_key, thread, i);
    let dropped = is_dropped(own_row.dropping, keys);
    var of_weights = vec4f(0.0);
#if VALUE_BLOCKS
    of_weights = after_dropout(scaled(pair_products(VALUE_PRODUCTS_AT, thread, i), -exponents.z) * d_out_unit, dropped) - mean;
    // So that a row with all its weight on one key cancels exactly.
    of_weights = select(of_weights, vec4f(0.0), abs(of_weights) <= vec4f(slack));
#end
    let pairs = pairs_of(own_row, own_gradient, keys, logits_of(own_row, keys, scores, true), scores, of_weights);
#if HAS_PAIR_SUMS
    own_run = with_pairs(own_run, own_row, keys, pairs);
#end
    if SUMS_VALUE_VECTORS { return weights_after_dropout(pairs, dropped) * d_out_unit; }
    if SUMS_TEMPERATURE { of_temperature += pairs.of_temperature; }
    return pairs.of_scores;
}

fn scale_sums(chunks: u32, factor: f32, thread: u32) {
    for (var chunk = 0u; chunk < chunks; chunk++) {
        take_chunk();
        for (var i = thread % OUTER_LANES; i < TILE_QUADS; i += OUTER_LANES) {
            set_product(chunk_at(thread, i), product_at(chunk_at(thread, i)) * factor);
        }
        return_chunk();
    }
}

#if HAS_PAIR_SUMS
fn add_inner_tile(first_key: u32, is_first: bool, thread: u32) {
    multiply_tile();
    for (var i = 0u; i < LANE_QUADS; i++) { multipliers_of(first_key, thread, i); }
    workgroupBarrier();
}
#else
fn add_inner_tile(first_key: u32, is_first: bool, thread: u32) {
    multiply_tile();
    var multipliers = array<vec4f, LANE_QUADS>();
    // Each exponent plus 1, in the top byte, where that of an infinity or a NaN wraps round to 0.
    var sizes = vec4u(0u);
#unroll i LANE_QUADS
    multipliers[i] = multipliers_of(first_key, thread, i);
    sizes = max(sizes, (bitcast<vec4u>(multipliers[i]) << vec4u(1u)) + 0x1000000u);
    set_multipliers(thread, i, multipliers[i] * power_of_two(multiplier_exponent()));
#end
    let above_own = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)) >> 24u;
    if HALVES && above_own > ceiling + 1u { atomicMax(&memory.signals.highest_exponent, above_own - 1u); }

    let highest = workgroupUniformLoad(&memory.signals.highest_exponent);
    var needs_clearing = !SUMS_VALUE_VECTORS && atomicLoad(&memory.signals.has_non_finite) != 0u;
    while highest > ceiling || needs_clearing {
        if needs_clearing { clear_non_finite(thread); }
        let raised = select(ceiling, highest + HEADROOM, highest > ceiling);
        scale_sums(select(0u, CHUNKS, raised > ceiling && !is_first), power_of_two(max(i32(ceiling) - i32(raised), -127)), thread);
        ceiling = raised;
        needs_clearing = false;
#unroll i LANE_QUADS
        set_multipliers(thread, i, multipliers[i] * power_of_two(multiplier_exponent()));
#end
        workgroupBarrier();
    }
    add_tile();
}
#end

fn fetch_inner_tile(inner_loop: InnerLoop, tile: InnerTile, thread: u32) {
    var qk_starts = vec4u(0u);
    var value_starts = vec4u(0u);
#unroll j 4
    let starts = inner_starts(inner_loop, tile, fetched_items(thread)[j]);
    qk_starts[j] = starts.x;
    value_starts[j] = starts.y;
#end
    fetch(qk_starts, value_starts, thread);
}

fn unless_lacking(sum: vec4f) -> vec4f {
    return bitcast<vec4f>(select(bitcast<vec4u>(sum), vec4u(job.infinity | NAN_BITS), lacks_subgroups));
}

#if HAS_PAIR_SUMS
fn store_gradients(inner_loop: InnerLoop, thread: u32) { add_run(own_run); }
#else
fn store_gradients(inner_loop: InnerLoop, thread: u32) {
    let start = sums_start(inner_loop, thread / OUTER_LANES);
    let quads = select(KEY_QUADS, VALUE_QUADS, SUMS_VALUE_VECTORS);
    let vector_exponent = select(select(exponents.y, exponents.x, DKV_PASS), 0, SUMS_VALUE_VECTORS);
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        take_chunk();
        for (var i = thread % OUTER_LANES; i < TILE_QUADS; i += OUTER_LANES) {
            let quad = chunk * TILE_QUADS + i;
            let sum = scaled(product_at(chunk_at(thread, i)), -vector_exponent) * power_of_two(-multiplier_exponent());
            if quad < quads { store_sums(inner_loop, start, select(0u, KEY_QUADS, SUMS_VALUE_VECTORS) + quad, unless_lacking(sum)); }
        }
        workgroupBarrier();
    }
    if !SUMS_TEMPERATURE { return; }
    set_product(thread, vec4f(of_temperature));
    workgroupBarrier();
    if thread % OUTER_LANES != 0u { return; }
    var sum = vec4f(0.0);
    for (var lane = 0u; lane < OUTER_LANES; lane++) { sum += product_at(thread + lane); }
    store_sums(inner_loop, start, KEY_QUADS, sum);
}
#end

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_size) subgroup_size: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    let segment = open_segment(group);
    let inner_loop = inner_loop_of(segment, group - segment.first_group);
    let work = inner_loop.work;
    if SCALED && !fits_f16(segment, work.batch, work.kv_head) { return; }
    if has_nothing_to_do(segment, inner_loop) { return; }

    if thread == 0u {
        atomicStore(&memory.signals.highest_exponent, 0u);
        atomicStore(&memory.signals.has_non_finite, 0u);
    }
    check_subgroups(subgroups, subgroup_size);
    open_strip(subgroup, segment, work.batch, work.kv_head, thread);
    var next = first_inner_tile(segment, inner_loop);
    if inner_loop.begin < inner_loop.end { fetch_inner_tile(inner_loop, next, thread); }
    load_outer(outer_starts(inner_loop, thread / OUTER_LANES), thread);
    clear_sums();
#if !DKV_PASS
    open_row(place_in_tile(work, thread / PAIR_LANES));
#end

    for (var turn = inner_loop.begin; turn < inner_loop.end; turn++) {
        let tile = next;
        // The last tile fetches itself again, since nothing lies beyond it.
        if turn + 1u < inner_loop.end { next = next_inner_tile(inner_loop, tile); }
#if DKV_PASS
        open_row(inner_place(inner_loop, tile, thread / PAIR_LANES));
        let first_key = work.first_row;
#else
        let first_key = tile.first;
#end
        if !SUMS_VALUE_VECTORS && !fetched_qk_are_finite() { atomicStore(&memory.signals.has_non_finite, 1u); }
        stage_fetched(thread);
        fetch_inner_tile(inner_loop, next, thread);
        if is_all_hidden(turn, open_mask_tile(inner_loop.mask, tile.first, INNER), own_row, first_key, thread) { continue; }
        add_inner_tile(first_key, turn == inner_loop.begin, thread);
    }
    store_gradients(inner_loop, thread);
}
