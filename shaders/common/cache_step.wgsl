// What `cache/advance.wgsl` leaves in the packed inputs about each sequence of a step, as that stood
// before the step. Keys count in slots, which leave out the pages that were dropped.

#use long_numbers

struct CacheStep {
    // Of the cache.
    sequence: u32,
    slots: u32,
    // How many tokens are appended.
    arrivals: u32,
    ring_start: u32,
    // How many tokens the dropped pages had, low word first.
    dropped: vec2u,
    // The shared page that its last one must become a copy of, or NONE.
    copied_page: u32,
    // The slot after that of the last column of `mask` and `bias`.
    chunk_end: u32,
}

fn cache_step_at(at: u32) -> CacheStep {
    let first = packed_inputs_gather(at + vec4u(0u, 1u, 2u, 3u));
    let second = packed_inputs_gather(at + vec4u(4u, 5u, 6u, 7u));
    return CacheStep(first.x, first.y, first.z, first.w, second.xy, second.z, second.w);
}
