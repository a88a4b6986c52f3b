// Attention's backward pass on cooperative matrices.
//
// A workgroup holds TILE_ROWS queries or keys and walks the other side, as `common/sides.wgsl` and
// `common/matrices.wgsl` describe. It sums one gradient: d_q, d_k or (SUMS_SECOND_VECTORS) d_v.
// Summing d_k and d_v together would save one product in eight, and need more registers than a
// thread has.
//
// Gradients may have any size, so the multipliers are brought into f16's range by a power of two.
// The workgroup lowers that, and rescales its sums, only when a multiplier would overflow.

#use state
#use row
#use logits
#use tiles
#use pairs
#use sides
#use ranges
#use matrices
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
var<private> own_terms: vec4f;
// What the row's stored `d_out` must be multiplied by.
var<private> d_out_unit: f32;
// The mean of its weights' gradients, and how far rounding alone can take one from that.
var<private> mean: f32;
var<private> slack: f32;
var<private> of_temperature: f32 = 0.0;

fn open_row(place: Place) {
    own_row = row_at(place);
    own_row.end = select(0u, own_row.end, place.present);
    let at = start_of(seg.stats, place.batch, place.head, place.query) / 4u;
#if HALVES
    own_terms = bitcast<vec4f>(vec4u(stats_data[at], stats_data[at + 1u]));
    let of_d_out = bitcast<vec4f>(vec4u(stats_data[at + 2u], stats_data[at + 3u]));
#else
    own_terms = stats_quad(4u * at, 0u);
    let of_d_out = stats_quad(4u * at, 1u);
#end
    d_out_unit = of_d_out.x;
    mean = of_d_out.y;
    slack = of_d_out.z;
#if SECOND_BLOCKS
    // The level has the mean taken off, which is done to each product instead.
    own_terms.z += mean;
#end
}

// The multipliers are stored times 2 to this power.
fn multiplier_exponent() -> i32 {
    return select(0, 141 - i32(ceiling), HALVES);
}

fn multipliers_of(first_key: u32, thread: u32, i: u32) -> vec4f {
    let scores = pair_scores(thread, i);
    var of_weights = vec4f(0.0);
#if SECOND_BLOCKS
    of_weights = scaled(pair_products(SECOND_PRODUCTS_AT, thread, i), -exponents.z) * d_out_unit - mean;
    // So that a row with all its weight on one key cancels exactly.
    of_weights = select(of_weights, vec4f(0.0), abs(of_weights) <= vec4f(slack));
#end
    let pairs = pairs_of(own_row, own_terms, logits_of(own_row, pair_keys(first_key, thread, i), scores, true), scores, of_weights);
    if SUMS_SECOND_VECTORS { return pairs.weights * d_out_unit; }
    if SUMS_TEMPERATURE { of_temperature += pairs.of_temperature; }
    return pairs.of_scores;
}

fn scale_sums(chunks: u32, factor: f32, thread: u32) {
    for (var chunk = 0u; chunk < chunks; chunk++) {
        take_chunk();
        for (var i = thread % HELD_LANES; i < TILE_QUADS; i += HELD_LANES) {
            set_product(chunk_at(thread, i), product_at(chunk_at(thread, i)) * factor);
        }
        return_chunk();
    }
}

fn add_stop(first_key: u32, is_first: bool, thread: u32) {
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
    var needs_clearing = !SUMS_SECOND_VECTORS && atomicLoad(&memory.signals.has_non_finite) != 0u;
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

fn fetch_stop(walk: Walk, stop: Stop, thread: u32) {
    var first_starts = vec4u(0u);
    var second_starts = vec4u(0u);
#unroll j 4
    let starts = walked_starts(walk, stop, fetched_items(thread)[j]);
    first_starts[j] = starts.x;
    second_starts[j] = starts.y;
#end
    fetch(first_starts, second_starts, thread);
}

fn unless_lacking(sum: vec4f) -> vec4f {
    return bitcast<vec4f>(select(bitcast<vec4u>(sum), vec4u(job.infinity | NAN_BITS), lacks_subgroups));
}

fn store_gradients(walk: Walk, thread: u32) {
    let start = sums_start(walk, thread / HELD_LANES);
    let quads = select(KEY_QUADS, SECOND_QUADS, SUMS_SECOND_VECTORS);
    let vector_exponent = select(select(exponents.y, exponents.x, BY_KEY), 0, SUMS_SECOND_VECTORS);
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        take_chunk();
        for (var i = thread % HELD_LANES; i < TILE_QUADS; i += HELD_LANES) {
            let quad = chunk * TILE_QUADS + i;
            let sum = scaled(product_at(chunk_at(thread, i)), -vector_exponent) * power_of_two(-multiplier_exponent());
            if quad < quads { store_sums(walk, start, select(0u, KEY_QUADS, SUMS_SECOND_VECTORS) + quad, unless_lacking(sum)); }
        }
        workgroupBarrier();
    }
    if !SUMS_TEMPERATURE { return; }
    set_product(thread, vec4f(of_temperature));
    workgroupBarrier();
    if thread % HELD_LANES != 0u { return; }
    var sum = vec4f(0.0);
    for (var lane = 0u; lane < HELD_LANES; lane++) { sum += product_at(thread + lane); }
    store_sums(walk, start, KEY_QUADS, sum);
}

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
    let walk = walk_of(segment, group - segment.first_group);
    let work = walk.work;
    if SCALED && !fits_f16(segment, work.batch, work.kv_head) { return; }
    if walk.begin == walk.end && segment.accumulates != 0u { return; }

    if thread == 0u {
        atomicStore(&memory.signals.highest_exponent, 0u);
        atomicStore(&memory.signals.has_non_finite, 0u);
    }
    check_subgroups(subgroups, subgroup_size);
    open_strip(subgroup, segment, work.batch, work.kv_head, thread);
    var next = first_stop(walk);
    if walk.begin < walk.end { fetch_stop(walk, next, thread); }
    hold(held_starts(walk, thread / HELD_LANES), thread);
    clear_sums();
#if !BY_KEY
    open_row(place_in_tile(work, thread / PAIR_LANES));
#end

    for (var turn = walk.begin; turn < walk.end; turn++) {
        let stop = next;
        // The last stop fetches itself again, since nothing lies beyond it.
        if turn + 1u < walk.end { next = next_stop(walk, stop); }
#if BY_KEY
        open_row(walked_place(walk, stop, thread / PAIR_LANES));
        let first_key = work.first_row;
#else
        let first_key = stop.first;
#end
        if !SUMS_SECOND_VECTORS && !fetched_first_are_finite() { atomicStore(&memory.signals.has_non_finite, 1u); }
        stage_fetched(thread);
        fetch_stop(walk, next, thread);
        if is_all_hidden(turn, own_row, first_key, thread) { continue; }
        add_stop(first_key, turn == walk.begin, thread);
    }
    store_gradients(walk, thread);
}
