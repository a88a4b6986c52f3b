// Copies the entries in use of a page table to the packed inputs, and after each row whether one of
// them lies outside the pool. A workgroup per sequence.

var<workgroup> is_outside: atomic<u32>;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    open_segment(group);
    let sequence = group - params.first_group;
    if thread == 0u { atomicStore(&is_outside, 0u); }
    workgroupBarrier();

    let length = u32(max(bitcast<i32>(key_lengths_bits(start_of(params.key_lengths, sequence, 0u, 0u))), 0));
    let in_use = min(div_ceil(length - min(length, params.first_key), params.page_size), params.table_width);
    let to = start_of(params.packed, sequence, 0u, 0u);
    for (var index = thread; index < in_use; index += THREADS) {
        let page = page_table_bits(start_of(params.page_table, sequence, 0u, 0u) + index * params.page_table.strides.w);
        packed_write(to + index, page);
        if page >= params.pool_pages { atomicStore(&is_outside, 1u); }
    }
    let fault = workgroupUniformLoad(&is_outside);
    if thread == 0u { packed_write(to + params.table_width, fault); }
}
