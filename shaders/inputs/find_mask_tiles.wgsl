// Makes the table of a mask function's tiles, which `src/functions/tiles.rs` describes, where only the
// device knows the tables that the function reads.
//
// A thread takes one query and a run of keys, and its neighbours take the next queries. Their findings
// are joined by atomics, so the order does not matter. A first dispatch clears the table, a thread per word.

#use functions

fn clear(word: u32) {
    let stride = params.columns + 2u;
    let is_first_of_extent = word % stride == params.columns || word / stride % (params.rows + 2u) == params.rows;
    if word < params.words { atomicStore(&covers_data[params.covers.offset + word], select(0u, NONE, is_first_of_extent)); }
}

fn extend(first: u32, step: u32, tile: u32) {
    atomicMin(&covers_data[first], tile);
    atomicMax(&covers_data[first + step], tile + 1u);
}

fn add_cover(start: u32, tile: vec2u, cover: u32) {
    let stride = params.columns + 2u;
    let at = start + tile.x * stride + tile.y;
    if (cover & ~atomicLoad(&covers_data[at])) == 0u { return; }
    atomicOr(&covers_data[at], cover);
    if (cover & 1u) != 0u {
        extend(start + tile.x * stride + params.columns, 1u, tile.y);
        extend(start + params.rows * stride + tile.y, stride, tile.x);
    }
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
    let index = group - params.first_group;
    if params.clears != 0u {
        clear(index * THREADS + thread);
        return;
    }
    let runs = div_ceil(params.keys, RUN_KEYS);
    let place = place_of(index / runs * THREADS + thread);
    if !place.present { return; }

    let terms = mask_terms(vec3i(vec3u(params.first_sequence + place.batch, place.head, place.query)));
    let start = start_of(params.covers, place.batch, place.head / params.group, 0u);
    let end = min((index % runs + 1u) * RUN_KEYS, params.keys);
    for (var first = index % runs * RUN_KEYS; first < end; first += SMALLEST_TILE) {
        var some = false;
        var every = true;
        for (var key = first; key < first + SMALLEST_TILE; key += 4u) {
            let visible = mask_function(terms, vec4i(min(key + vec4u(0u, 1u, 2u, 3u), vec4u(end - 1u))));
            some |= any(visible);
            every &= all(visible);
        }
        add_cover(start, vec2u(place.query, first) >> vec2u(params.shift), u32(some) | (u32(!every) << 1u));
    }
}
