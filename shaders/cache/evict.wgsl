// Eviction by attention (H2O). A workgroup takes one KV head of one sequence.
//
// It adds the step's weights to each key's history. The candidates are the heavy keys and those
// that leave the window, and each thread has a run of them. The workgroup finds the lowest rank that
// may stay, a bit at a time. The r-th newcomer that stays then takes the r-th slot that was lost.

#use floats
#use cache_step

var<workgroup> staying: atomic<u32>;
// Of each thread's run: the heavy keys that lose their slots, and the others that win one.
var<workgroup> changes: array<vec2u, THREADS>;

struct Head {
    batch: u32,
    kv_head: u32,
    // The first of the recent keys that the step saw.
    first_recent: u32,
}

fn pool_row(head: Head, slot: u32) -> u32 {
    let page = packed_inputs_bits(start_of(params.page_table, head.batch, 0u, 0u) + slot / params.page_size);
    return min(page, params.pool_pages - 1u) * params.page_size + slot % params.page_size;
}

// The heavy keys count first, and then the recent ones.
fn slot_of(head: Head, candidate: u32) -> u32 {
    return select(head.first_recent + candidate - params.heavy_slots, params.kept_slots + candidate, candidate < params.heavy_slots);
}

fn history_of(head: Head, slot: u32) -> u32 {
    return start_of(params.key_pool, 0u, head.kv_head, pool_row(head, slot)) + params.history;
}

fn add_weights(head: Head, slot: u32) {
    let at = history_of(head, slot) + 2u;
    var sum = split_nan(key_pool_bits(at));
    for (var member = 0u; member < params.group; member++) {
        sum += split_nan(key_sums_bits(start_of(params.key_sums, head.batch, head.kv_head * params.group + member, slot)));
    }
    key_pool_write(at, select(bitcast<u32>(sum.x), NAN_BITS, sum.y > 0.0));
}

// The weight, and then the token, high word first. No two are equal.
fn rank_of(head: Head, candidate: u32) -> vec3u {
    let at = history_of(head, slot_of(head, candidate));
    return vec3u(key_pool_bits(at + 2u) & 0x7fffffffu, key_pool_bits(at + 1u), key_pool_bits(at));
}

fn reaches(rank: vec3u, least: vec3u) -> bool {
    return rank.x > least.x || (rank.x == least.x && (rank.y > least.y || (rank.y == least.y && rank.z >= least.z)));
}

fn least_that_stays(head: Head, run: vec2u, heavy_slots: u32, thread: u32) -> vec3u {
    var least = vec3u(0u);
    var count = NONE;
    for (var bit = 1u; bit < 96u && count != heavy_slots; bit++) {
        let trial = least | select(vec3u(0u), vec3u(0x80000000u >> (bit % 32u)), vec3u(0u, 1u, 2u) == vec3u(bit / 32u));
        if thread == 0u { atomicStore(&staying, 0u); }
        workgroupBarrier();
        var own = 0u;
        for (var candidate = run.x; candidate < run.y; candidate++) { own += u32(reaches(rank_of(head, candidate), trial)); }
        atomicAdd(&staying, own);
        count = workgroupUniformLoad(&staying);
        if count >= heavy_slots { least = trial; }
    }
    return least;
}

fn move_rows(head: Head, source_slot: u32, slot: u32) {
    let source = pool_row(head, source_slot);
    let copy = pool_row(head, slot);
    for (var word = 0u; word < params.key_pool.strides.z; word++) {
        key_pool_write(start_of(params.key_pool, 0u, head.kv_head, copy) + word, key_pool_bits(start_of(params.key_pool, 0u, head.kv_head, source) + word));
    }
    for (var word = 0u; word < params.value_pool.strides.z; word++) {
        value_pool_write(start_of(params.value_pool, 0u, head.kv_head, copy) + word, value_pool_bits(start_of(params.value_pool, 0u, head.kv_head, source) + word));
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    let s = open_segment(group);
    let batch = (group - s.first_group) / s.kv_heads;
    let step = cache_step_at(start_of(s.cache_steps, batch, 0u, 0u));
    let fixed_slots = s.kept_slots + s.heavy_slots;
    let end = step.slots + step.arrivals;
    let head = Head(batch, (group - s.first_group) % s.kv_heads, max(step.slots, fixed_slots + s.recent) - s.recent);
    let leaving = max(end, fixed_slots + s.recent) - s.recent - head.first_recent;

    let seen = select(0u, s.heavy_slots + s.recent + step.arrivals, step.arrivals > 0u);
    for (var candidate = thread; candidate < seen; candidate += THREADS) {
        if slot_of(head, candidate) < end { add_weights(head, slot_of(head, candidate)); }
    }
    if leaving == 0u { return; }
    storageBarrier();

    let candidates = s.heavy_slots + leaving;
    let run = min(div_ceil(candidates, THREADS) * vec2u(thread, thread + 1u), vec2u(candidates));
    let least = least_that_stays(head, run, s.heavy_slots, thread);
    var own = vec2u(0u);
    for (var candidate = run.x; candidate < run.y; candidate++) {
        let stays = reaches(rank_of(head, candidate), least);
        own += vec2u(u32(candidate < s.heavy_slots && !stays), u32(candidate >= s.heavy_slots && stays));
    }
    changes[thread] = own;
    workgroupBarrier();
    var before = vec2u(0u);
    var lost = 0u;
    for (var other = 0u; other < THREADS; other++) {
        before += select(vec2u(0u), changes[other], other < thread);
        lost += changes[other].x;
    }

    let lost_slots = start_of(params.lost_slots, batch, head.kv_head, 0u);
    for (var candidate = run.x; candidate < min(run.y, s.heavy_slots); candidate++) {
        if reaches(rank_of(head, candidate), least) { continue; }
        lost_slots_write(lost_slots + before.x, slot_of(head, candidate));
        before.x++;
    }
    storageBarrier();
    for (var candidate = max(run.x, s.heavy_slots); candidate < run.y && before.y < lost; candidate++) {
        if !reaches(rank_of(head, candidate), least) { continue; }
        move_rows(head, slot_of(head, candidate), lost_slots_bits(lost_slots + before.y));
        before.y++;
    }
}
