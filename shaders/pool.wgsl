// Adds a strip of weights, bound as `q`, to the cells of a picture that its rows fall in.
//
// `lanes` neighbouring threads share a cell, and divide its part of the strip. The strip has a
// column for each of the first `kept_keys` keys, and then for `keys` more from `first_key` on. Its
// rows see no others.

#use state
#use lane_sums

// floor(cell * length / cells), without overflow.
fn edge(cell: u32, cells: u32, length: u32) -> u32 {
    return cell * (length / cells) + cell * (length % cells) / cells;
}

// How many of the strip's columns are for keys before this one.
fn columns_before(key: u32) -> u32 {
    return min(key, seg.kept_keys) + clamp(key, seg.first_key, seg.first_key + seg.keys) - seg.first_key;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    let lanes = open_segment(group).lanes;
    let item = (group - seg.first_group) * (THREADS / lanes) + thread / lanes;
    let own_cell = vec2u(item / seg.own_cells_across % seg.own_cells_down, item % seg.own_cells_across);
    let down = seg.first_cell_down + own_cell.x;
    let across = seg.first_cell_across + own_cell.y;
    let picture = item / seg.own_cells_across / seg.own_cells_down;
    let heads = seg.kv_heads * seg.group;
    let present = picture / heads < seg.batch;

    let rows = vec2u(edge(down, seg.cells_down, seg.total_queries), edge(down + 1u, seg.cells_down, seg.total_queries));
    let in_strip = clamp(rows, vec2u(seg.first_query), vec2u(seg.first_query + seg.queries)) - seg.first_query;
    let start = columns_before(edge(across, seg.cells_across, seg.total_keys));
    let end = columns_before(edge(across + 1u, seg.cells_across, seg.total_keys));
    // A row that is NaN is so at hidden keys too, so a cell with no columns looks at the first.
    let is_hidden = start == end;
    let left = select(start, 0u, is_hidden);
    let width = max(end - start, 1u);
    let count = select(0u, (in_strip.y - in_strip.x) * width, present);

    var own = vec2f(0.0);
    for (var first = thread % lanes; first < count; first += 64u * lanes) {
        // Summed in runs, since a cell may hold millions of nearly equal weights.
        var run = vec2f(0.0);
        for (var i = first; i < min(count, first + 64u * lanes); i += lanes) {
            run += split_nan(q_bits(start_of(seg.q, picture / heads, picture % heads, in_strip.x + i / width) + left + i % width));
        }
        own += run;
    }
    let sums = sum_lanes(vec4f(own, 0.0, 0.0), thread, lanes);
    if thread % lanes != 0u || !present { return; }

    let to = start_of(seg.out, picture / heads, picture % heads, own_cell.x) + own_cell.y * seg.out.strides.w;
    let before = split_nan(select(0u, out_bits(to), rows.x < seg.first_query));
    let share = select(sums.x, 0.0, is_hidden) / f32(rows.y - rows.x);
    out_write(to, select(bitcast<u32>(before.x + share), NAN_BITS, before.y + sums.y > 0.0));
}
