// Writes the top keys of a row that several threads share to its record.

#use merge_top_keys
#use results

#if TOP
// All of a row's `lanes` threads call it.
fn store_top_keys(own: TopKeys, place: Place, split: u32, thread: u32, lanes: u32) {
    var list = own;
    for (var rank = 0u; rank < TOP; rank++) {
        let key = take_top_key(&list, thread, lanes);
        if place.present && thread % lanes == 0u { store_top_key(place, split, rank, key); }
    }
}
#end
