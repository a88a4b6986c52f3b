// Reads the small tensors, such as lengths and temperatures, which `pack` has copied into one buffer
// so that they take one binding. The offset of one that is absent is NONE.

#use block

fn packed_of_row(view: View, place: Place) -> u32 {
    return packed_inputs_bits(row_start(view, place));
}

// Of a list with a word for each sequence of the whole call.
fn packed_of_sequence(s: Params, list: u32, batch: u32) -> u32 {
    return packed_inputs_bits(list + s.first_batch + batch);
}

// Of a list with a word for each of its heads.
fn packed_of_head(list: u32, head: u32) -> u32 {
    return packed_inputs_bits(list + params.first_head + head);
}
