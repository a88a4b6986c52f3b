// The books that a cache keeps on the device, so that they follow whichever encoders run. They are
// those of `src/paging/table.rs`, and `StateLayout` says where each part lies.
//
// A sequence's table has its fixed pages, and then a ring of the rest.

#use long_numbers

struct Held {
    // The slot that the next token gets.
    slots: u32,
    // How many slots after the fixed ones hold evicted tokens.
    evicted_slots: u32,
    // How many tokens the dropped pages had, low word first.
    dropped: vec2u,
    ring_start: u32,
    // Set by a change that could not be made, until the sequence is reset.
    is_faulty: u32,
}

// After a lost job the books may hold anything, so every index and count that comes from them is limited.
fn state_index(at: u32) -> u32 {
    return params.state.offset + min(at, params.state_words - 1u);
}

fn state_word(at: u32) -> u32 {
#if CHANGES_STATE
    return atomicLoad(&state_data[state_index(at)]);
#else
    return state_data[state_index(at)];
#end
}

fn held_by(sequence: u32) -> Held {
    let at = params.sequences_at + sequence * SEQUENCE_WORDS;
    let dropped = vec2u(state_word(at + 2u), state_word(at + 3u));
    let slots = min(state_word(at), params.table_width * params.page_size);
    return Held(slots, min(state_word(at + 1u), slots), dropped, state_word(at + 4u), state_word(at + 5u));
}

fn pages_for(slots: u32) -> u32 {
    return div_ceil(slots, params.page_size);
}

// Where a sequence's `index`-th page is listed.
fn table_entry(sequence: u32, ring_start: u32, index: u32) -> u32 {
    let in_ring = (ring_start + index - params.fixed_pages) % (params.table_width - params.fixed_pages);
    return params.tables_at + sequence * params.table_width + select(params.fixed_pages + in_ring, index, index < params.fixed_pages);
}

fn page_at(entry: u32) -> u32 {
    return min(state_word(entry), params.pool_pages - 1u);
}

// Which of a head's rows in the pool is this slot of a sequence.
fn pool_row(sequence: u32, ring_start: u32, slot: u32) -> u32 {
    return page_at(table_entry(sequence, ring_start, slot / params.page_size)) * params.page_size + slot % params.page_size;
}
