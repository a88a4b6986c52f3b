// Checks the starts of packed sequences, and writes the list that `common/packing.wgsl` describes.
// One workgroup does it all. If they are invalid, every token becomes padding, and every row NaN.

var<workgroup> is_invalid: atomic<u32>;

fn start_at(index: u32) -> u32 {
    return starts_bits(start_of(params.starts, index, 0u, 0u));
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    open_segment(group);
    if thread == 0u { atomicStore(&is_invalid, u32(start_at(0u) != 0u)); }
    workgroupBarrier();
    // A negative start counts as a very large one.
    for (var index = thread; index < params.sequences; index += THREADS) {
        let end = start_at(index + 1u);
        if end > params.tokens || end < start_at(index) || end - start_at(index) > params.longest { atomicStore(&is_invalid, 1u); }
    }
    let fault = workgroupUniformLoad(&is_invalid);
    for (var index = thread; index <= params.sequences; index += THREADS) {
        checked_write(params.checked.offset + index, select(start_at(index), 0u, fault != 0u));
    }
    if thread == 0u {
        checked_write(params.checked.offset + params.sequences + 1u, params.tokens);
        checked_write(params.checked.offset + params.sequences + 2u, fault);
    }
}
