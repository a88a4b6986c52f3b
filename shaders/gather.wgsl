// Copies a small input (temperatures, sinks, slopes or lengths) into the buffer that they share,
// as packed 32-bit words. A thread per element.

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    open_segment(group);
    let index = (group - seg.first_group) * THREADS + thread;
    let batch = index / (seg.kv_heads * seg.queries);
    if batch < seg.batch {
        let source = start_of(seg.q, batch, index / seg.queries % seg.kv_heads, index % seg.queries);
        out_write(seg.out.offset + index, q_bits(source));
    }
}
