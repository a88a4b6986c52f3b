// Writes each dot product of `q` and `k` where its weight will go. The softmax kernel then turns
// them into weights in place, so a row sums to 1 however large its logits.
//
// A workgroup of 8 x 8 threads takes 32 rows by 32 keys, each thread 4 by 4. Its "split" is which
// 32 keys.

#use tiles

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    var segment = open_segment(group);
    let work = open_work(segment, group - segment.first_group);
    segment.splits = 1u;
    // The softmax makes nothing of the scores that position or the mask function hides.
    let span = span_of(segment, Work(work.batch, work.kv_head, work.first_row, 0u));
    if !visits(span, work.split) || cover_of(span.mask, work.split * TILE_KEYS, TILE_KEYS) == COVER_EMPTY { return; }

    let keys = work.split * TILE_KEYS + thread % 8u + vec4u(0u, 8u, 16u, 24u);
    let read = min(keys, vec4u(params.keys - 1u));
    let k_rows = key_addresses(params.k, work.batch, work.kv_head, read);

    var places = array<Place, 4>();
#unroll r 4
    places[r] = place_in_tile(work, thread / 8u * 4u + r);
#end
    var scores = array<vec4f, 4>();
    for (var c = 0u; c < KEY_QUADS; c++) {
        let k = mat4x4f(k_quad(k_rows.x, c), k_quad(k_rows.y, c), k_quad(k_rows.z, c), k_quad(k_rows.w, c));
#unroll r 4
        scores[r] += q_quad(row_start(params.q, places[r]), c) * k;
#end
    }

    let has_fault = is_faulty(work.batch);
    let is_written = (keys < vec4u(params.keys)) & (vec4(has_fault) | !lies_elsewhere(work.batch, read));
#unroll r 4
    let start = row_start(params.scores, places[r]);
#unroll j 4
    if places[r].present && is_written[j] {
        scores_write(start + keys[j] * params.scores.strides.w, select(bitcast<u32>(scores[r][j]), NAN_BITS, has_fault));
    }
#end
#end
}
