// Adds a strip of weights to the cells of a picture that its rows fall in.
//
// `lanes` neighbouring threads share a cell, and divide its part of the strip. The strip has a
// column for each of the first `kept_keys` keys, and then for `keys` more from `first_key` on. Its
// rows see no others.

#use lanes

// floor(cell * length / cells), without overflow.
fn edge(cell: u32, cells: u32, length: u32) -> u32 {
    return cell * (length / cells) + cell * (length % cells) / cells;
}

// How many of the strip's columns are for keys before this one.
fn columns_before(key: u32) -> u32 {
    return min(key, params.kept_keys) + clamp(key, params.first_key, params.first_key + params.keys) - params.first_key;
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
    let item = (group - params.first_group) * (THREADS / lanes) + thread / lanes;
    let own_cell = vec2u(item / params.own_cells_across % params.own_cells_down, item % params.own_cells_across);
    let down = params.first_cell_down + own_cell.x;
    let across = params.first_cell_across + own_cell.y;
    let picture = item / params.own_cells_across / params.own_cells_down;
    let heads = params.kv_heads * params.group;
    let present = picture / heads < params.batch;

    let rows = vec2u(edge(down, params.cells_down, params.total_queries), edge(down + 1u, params.cells_down, params.total_queries));
    let in_strip = clamp(rows, vec2u(params.first_query), vec2u(params.first_query + params.queries)) - params.first_query;
    let start = columns_before(edge(across, params.cells_across, params.total_keys));
    let end = columns_before(edge(across + 1u, params.cells_across, params.total_keys));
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
            run += split_nan(strip_bits(start_of(params.strip, picture / heads, picture % heads, in_strip.x + i / width) + left + i % width));
        }
        own += run;
    }
    let sums = sum_lanes(vec4f(own, 0.0, 0.0), thread, lanes);
    if thread % lanes != 0u || !present { return; }

    let to = start_of(params.picture, picture / heads, picture % heads, own_cell.x) + own_cell.y * params.picture.strides.w;
    let before = split_nan(select(0u, picture_bits(to), rows.x < params.first_query));
    let share = select(sums.x, 0.0, is_hidden) / f32(rows.y - rows.x);
    picture_write(to, select(bitcast<u32>(before.x + share), NAN_BITS, before.y + sums.y > 0.0));
}
