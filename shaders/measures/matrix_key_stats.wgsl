// The per-key statistics after `matrix.wgsl`, with the very same logits.
//
// A workgroup takes TILE_ROWS keys of one head, and loops over the queries that position lets see
// them, as `common/matrices.wgsl` describes. A thread sums a few keys over one query of each tile, and at
// the end the threads that share keys add up their sums.

#use matrices
#use key_sums

struct Signals {
    last_visible_turn: atomic<u32>,
}

// The first PAIR_LANES threads get the sum over all threads that have the same keys.
fn sum_over_rows(own: vec4f, thread: u32) -> vec4f {
    workgroupBarrier();
    set_product(thread, own);
    workgroupBarrier();
    var sum = vec4f(0.0);
    for (var other = thread; other < THREADS && thread < PAIR_LANES; other += PAIR_LANES) { sum += product_at(other); }
    return sum;
}

fn fetch_queries(batch: u32, head: u32, first: u32, end: u32, thread: u32) {
    let queries = min(first + fetched_items(thread), vec4u(end - 1u));
    fetch(start_of(params.q, batch, head, 0u) + queries * params.q.strides.z, vec4u(0u), thread);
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
    let tiles = div_ceil(segment.keys, TILE_ROWS);
    let index = group - segment.first_group;
    let batch = index / tiles / (segment.kv_heads * segment.group);
    let head = index / tiles % (segment.kv_heads * segment.group);
    let kv_head = head / segment.group;
    if SCALED && !fits_f16(segment, batch, kv_head) { return; }
    let first_key = index % tiles * TILE_ROWS;
    let viewers = viewers_of(segment, batch, kv_head, first_key, TILE_ROWS);
    let viewing = viewers.queries;

    check_subgroups(subgroups, subgroup_size);
    open_strip(subgroup, segment, batch, kv_head, thread);
    if viewing.x < viewing.y { fetch_queries(batch, head, viewing.x, viewing.y, thread); }
    open_key_tokens(batch, kv_head);
    load_outer(key_addresses(params.k, batch, kv_head, vec4u(min(first_key + thread / OUTER_LANES, params.keys - 1u))).xy, thread);

    var sums = array<KeySums, LANE_QUADS>();
    for (var first = viewing.x; first < viewing.y; first += TILE_KEYS) {
        stage_fetched(thread);
        let query = first + thread / PAIR_LANES;
        let row = row_if_present(Place(query < viewing.y, batch, head, min(query, viewing.y - 1u)));
        let normaliser = normaliser_of(row.place);
        fetch_queries(batch, head, first + TILE_KEYS, viewing.y, thread);
        if is_all_hidden(first, open_mask_tile(viewers.mask, first, TILE_KEYS), row, first_key, thread) { continue; }
        multiply_tile();
#unroll i LANE_QUADS
        let logits = logits_of(row, pair_keys(first_key, thread, i), pair_scores(thread, i), true);
        sums[i] = with_row_added(sums[i], row, normaliser, logits, logits != vec4f(EMPTY));
#end
    }

    for (var i = 0u; i < LANE_QUADS; i++) {
        let own = sums[0];
#unroll j LANE_QUADS
        sums[j] = sums[min(j + 1u, LANE_QUADS - 1u)];
#end
        let summed = KeySums(sum_over_rows(own.mass, thread), sum_over_rows(own.viewers, thread), sum_over_rows(own.poisoned + f32(lacks_subgroups), thread));
        if thread < PAIR_LANES { store_key_sums(batch, head, pair_keys(first_key, thread, i), summed); }
    }
}
