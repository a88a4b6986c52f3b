// Merges the lists of top keys of the threads that share a row.
//
// The kernel defines `share_top_key(thread, key)` and `shared_top_key(thread)`, which pass a key
// through its workgroup memory.

#use top_keys

#if TOP
// Takes the best key of a row from whichever of its `lanes` neighbouring threads has it.
fn take_top_key(list: ptr<function, TopKeys>, thread: u32, lanes: u32) -> TopKey {
    var best = (*list)[0];
    for (var bit = 1u; bit < lanes; bit *= 2u) {
        share_top_key(thread, best);
        workgroupBarrier();
        let other = shared_top_key(thread ^ bit);
        best = either(best, other, outranks(other, best));
        workgroupBarrier();
    }
    let is_own = !outranks(best, (*list)[0]);
#unroll rank TOP
    let next = either((*list)[min(rank + 1u, TOP - 1u)], NO_KEY, rank + 1u == TOP);
    (*list)[rank] = either((*list)[rank], next, is_own);
#end
    return best;
}
#end
