// Takes and frees a pool's pages, in a dispatch of one workgroup. A freed page goes on a stack, and
// pages that were never used are taken once that is empty.
//
// The threads say how many pages they want, and then all ask `has_room`, take them, and call
// `end_taking`. Pages may be freed before the first of those or after the last.

#use cache_state

// Of the state's first two words.
const FREE_COUNT = 0u;
const FIRST_UNUSED = 1u;

var<workgroup> pages_wanted: atomic<u32>;
var<workgroup> pages_taken: atomic<u32>;

fn wait_for_all() {
    storageBarrier();
    workgroupBarrier();
}

fn set_state_word(at: u32, word: u32) {
    atomicStore(&state_data[state_index(at)], word);
}

fn set_held(sequence: u32, held: Held) {
    let words = array(held.slots, held.evicted_slots, held.dropped.x, held.dropped.y, held.ring_start, held.is_faulty);
#unroll i SEQUENCE_WORDS
    set_state_word(params.sequences_at + sequence * SEQUENCE_WORDS + i, words[i]);
#end
}

fn open_allocator(thread: u32) {
    if thread == 0u {
        atomicStore(&pages_wanted, 0u);
        atomicStore(&pages_taken, 0u);
    }
    wait_for_all();
}

fn want_pages(count: u32) {
    atomicAdd(&pages_wanted, count);
}

fn has_room() -> bool {
    wait_for_all();
    return atomicLoad(&pages_wanted) <= state_word(FREE_COUNT) + params.pool_pages - state_word(FIRST_UNUSED);
}

fn take_page(entry: u32) {
    let index = atomicAdd(&pages_taken, 1u);
    let free = state_word(FREE_COUNT);
    var page = state_word(FIRST_UNUSED) + index - free;
    if index < free { page = state_word(params.free_at + free - 1u - index); }
    set_state_word(params.owners_at + page, 1u);
    set_state_word(entry, page);
}

fn end_taking(thread: u32) {
    wait_for_all();
    if thread == 0u {
        let taken = atomicLoad(&pages_taken);
        let free = state_word(FREE_COUNT);
        set_state_word(FREE_COUNT, free - min(free, taken));
        set_state_word(FIRST_UNUSED, state_word(FIRST_UNUSED) + taken - min(free, taken));
    }
    wait_for_all();
}

fn is_shared(page: u32) -> bool {
    return state_word(params.owners_at + page) > 1u;
}

fn share_page(page: u32) {
    atomicAdd(&state_data[state_index(params.owners_at + page)], 1u);
}

// The page keeps its contents, and its table entry, until a later dispatch takes pages.
fn free_page(page: u32) {
    if atomicSub(&state_data[state_index(params.owners_at + page)], 1u) == 1u {
        set_state_word(params.free_at + atomicAdd(&state_data[state_index(FREE_COUNT)], 1u), page);
    }
}
