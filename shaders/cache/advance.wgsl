// Keeps a cache's books for one step: gives each sequence pages for its new tokens, counts those
// tokens, and frees the pages that the step is the last to read. One workgroup does it all, and its
// threads divide the sequences.
//
// It leaves lengths, starts and a `CacheStep` for each sequence in the packed inputs, where the
// kernels that follow find them. The host keeps the pool from filling. It can be wrong only if an
// encoder that freed pages was dropped late, and the step's sequences are then marked faulty.

#use cache_step
#use page_allocator

// Word `index` of the lengths, or of a packed step's starts and then its sequences.
fn listed(index: u32) -> u32 {
#if HAS_ARRIVALS
    return arrivals_bits(start_of(params.arrivals, index, 0u, 0u));
#else
    return params.chunk_rows;
#end
}

fn in_part(row: u32) -> u32 {
    return min(row - min(row, params.first_row), params.rows);
}

fn set_step(entry: u32, step: CacheStep) {
    let words = array(step.sequence, step.slots, step.arrivals, step.ring_start, step.dropped.x, step.dropped.y, step.copied_page, step.chunk_end);
#unroll i 8
    packed_inputs_write(start_of(params.cache_steps, entry, 0u, 0u) + i, words[i]);
#end
}

fn plan_step(entry: u32) {
    var sequence = entry;
    var rows = vec2u(0u, u32(max(bitcast<i32>(listed(entry)), 0)));
    var end = params.chunk_rows;
    if params.is_packed != 0u {
        sequence = listed(params.sequences + 1u + entry);
        rows = vec2u(listed(entry), listed(entry + 1u));
        end = rows.y;
        packed_inputs_write(params.query_starts + entry, in_part(rows.x));
    } else {
        set_state_word(params.lengths_at + entry, rows.y);
    }
    let queries = in_part(rows.y) - in_part(rows.x);
    packed_inputs_write(params.query_lengths + entry, queries);

    var held = Held();
    if sequence != NONE { held = held_by(sequence); }
    var step = CacheStep(sequence, held.slots, 0u, held.ring_start, held.dropped, NONE, held.slots);
    if params.has_tokens != 0u && queries > 0u {
        step.arrivals = queries;
        step.chunk_end += end - max(rows.x, params.first_row);
        if held.slots % params.page_size != 0u {
            let last = page_at(table_entry(sequence, held.ring_start, held.slots / params.page_size));
            if is_shared(last) { step.copied_page = last; }
        }
    }
    want_pages(pages_for(step.slots + step.arrivals) - pages_for(step.slots) + u32(step.copied_page != NONE));
    set_step(entry, step);
}

fn take_pages(entry: u32, pool_has_room: bool) {
    var step = cache_step_at(start_of(params.cache_steps, entry, 0u, 0u));
    var is_faulty = 0u;
    if step.sequence != NONE {
        var held = held_by(step.sequence);
        let fits = pages_for(step.slots + step.arrivals) <= params.most_pages && (pool_has_room || step.arrivals == 0u);
        is_faulty = held.is_faulty | u32(!fits);
        if !fits {
            held.is_faulty |= params.appends;
            set_held(step.sequence, held);
            step.arrivals = 0u;
            step.copied_page = NONE;
            set_step(entry, step);
        }
        let first = pages_for(step.slots) - u32(step.copied_page != NONE);
        for (var index = first; index < pages_for(step.slots + step.arrivals); index++) {
            take_page(table_entry(step.sequence, step.ring_start, index));
        }
    }
    packed_inputs_write(params.key_lengths + entry, step.slots + step.arrivals);
    packed_inputs_write(start_of(params.faults, entry, 0u, 0u), is_faulty);
}

fn free_pages(step: CacheStep, first: u32, end: u32) {
    for (var index = first; index < end; index++) {
        free_page(page_at(table_entry(step.sequence, step.ring_start, index)));
    }
}

fn end_step(entry: u32) {
    let step = cache_step_at(start_of(params.cache_steps, entry, 0u, 0u));
    if step.arrivals == 0u { return; }
    if step.copied_page != NONE { free_page(step.copied_page); }
    if params.appends == 0u {
        free_pages(step, pages_for(step.slots), pages_for(step.slots + step.arrivals));
        return;
    }

    var held = held_by(step.sequence);
    let slots = step.slots + step.arrivals;
    let evicted = max(held.evicted_slots, slots - min(slots, params.most_held));
    let oldest = params.fixed_slots + evicted;
    let passed = (oldest - min(oldest, params.fixed_pages * params.page_size)) / params.page_size;
    free_pages(step, params.fixed_pages, params.fixed_pages + passed);
    held.slots = slots - passed * params.page_size;
    held.evicted_slots = evicted - passed * params.page_size;
    held.dropped = long_sum(held.dropped, passed * params.page_size);
    held.ring_start = (held.ring_start + passed) % (params.table_width - params.fixed_pages);
    set_held(step.sequence, held);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    // After a lost upload the job may hold anything, and must not bound a loop.
    if job.groups != 1u { return; }
    open_segment(0u);
    if thread == 0u && params.is_packed != 0u {
        let padding = params.query_starts + params.sequences;
        packed_inputs_write(padding, in_part(listed(params.sequences)));
        packed_inputs_write(padding + 1u, params.rows);
        packed_inputs_write(padding + 2u, 0u);
    }
    open_allocator(thread);
    for (var entry = thread; entry < params.sequences; entry += THREADS) { plan_step(entry); }
    let pool_has_room = has_room();
    for (var entry = thread; entry < params.sequences; entry += THREADS) { take_pages(entry, pool_has_room); }
    end_taking(thread);
    for (var entry = thread; entry < params.sequences; entry += THREADS) { end_step(entry); }
}
