// Copies words to a cache's larger memory, unless an earlier encoder has done so. A thread per word.

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    open_segment(group);
    let item = (group - params.first_group) * THREADS + thread;
    let row = item / params.row_words;
    let word = item % params.row_words;
    if row >= params.rows || is_due_bits(params.is_due.offset) == 0u { return; }
    larger_write(start_of(params.larger, 0u, row, 0u) + word, smaller_bits(start_of(params.smaller, 0u, row, 0u) + word));
}
