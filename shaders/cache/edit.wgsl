// Truncates one sequence of a cache, or replaces it. One workgroup does it, and its threads divide
// the pages. Where the sequence gets new pages, `transfer` then fills them.

#use page_allocator

fn truncated(held: Held, tokens: vec2u) -> Held {
    if all(tokens == vec2u(0u)) { return Held(); }
    let taken_back = long_difference(long_sum(held.dropped, held.slots), tokens);
    if bitcast<i32>(taken_back.y) < 0 { return held; }
    if tokens.y == 0u && tokens.x <= params.kept_slots { return Held(tokens.x, 0u, vec2u(0u), 0u, held.is_faulty); }

    let has_evicted = held.evicted_slots > 0u || any(held.dropped != vec2u(0u));
    let fewest_slots = select(0u, held.evicted_slots + params.most_seen, has_evicted);
    var shorter = held;
    if taken_back.y == 0u && taken_back.x <= held.slots - min(held.slots, fewest_slots) {
        shorter.slots -= taken_back.x;
    } else {
        // The host could not tell, since it had only a guess at the length.
        shorter.is_faulty = 1u;
    }
    return shorter;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    // After a lost upload the job may hold anything, and must not bound a loop.
    if job.groups != 1u { return; }
    open_segment(0u);
    let sequence = params.sequence;
    let before = held_by(sequence);
    let tokens = vec2u(params.tokens_low, params.tokens_high);
    var after = Held(params.slots, params.evicted_slots, tokens, 0u, 0u);
    var kept_pages = 0u;
    if params.edit == EDIT_TRUNCATE {
        after = truncated(before, tokens);
        kept_pages = pages_for(after.slots);
    } else if params.edit != EDIT_RESUME {
        after = held_by(params.source);
    }
    let pages = pages_for(after.slots);

    open_allocator(thread);
    for (var index = kept_pages + thread; index < pages_for(before.slots); index += THREADS) {
        free_page(page_at(table_entry(sequence, before.ring_start, index)));
    }
    if thread == 0u && params.edit != EDIT_SHARE { want_pages(pages - kept_pages); }
    let fits = has_room();
    for (var index = kept_pages + thread; index < pages && fits; index += THREADS) {
        let entry = table_entry(sequence, after.ring_start, index);
        if params.edit == EDIT_SHARE {
            let page = page_at(table_entry(params.source, after.ring_start, index));
            share_page(page);
            set_state_word(entry, page);
        } else {
            take_page(entry);
        }
    }
    end_taking(thread);
    if !fits { after = Held(0u, 0u, vec2u(0u), 0u, 1u); }
    if thread == 0u { set_held(sequence, after); }
}
