// What every shader starts with. A dispatch covers one or more segments. Each is a box of batch,
// heads, queries and keys, with its own run of workgroups and its own `Params`.
//
// `Params`, `View` and `Job` are written out from Rust, by `src/gpu/shader/params.rs`.

const NONE = 0xffffffffu;

// This workgroup's segment. WGSL counts a private variable as non-uniform, so whatever decides if
// a barrier is reached must use the copy that `open_segment` returns.
var<private> params: Params;

fn group_index(id: vec3u, grid: vec3u) -> u32 {
    return job.begin + id.y * grid.x + id.x;
}

fn open_segment(group: u32) -> Params {
    var index = 0u;
#if BATCHED
    var end = job.count;
    while end - index > 1u {
        let middle = (index + end) / 2u;
        if job.segments[middle].first_group <= group { index = middle; } else { end = middle; }
    }
#end
    params = job.segments[index];
    return job.segments[index];
}

// Where a row of a tensor starts.
fn start_of(view: View, batch: u32, head: u32, row: u32) -> u32 {
    return view.offset + batch * view.strides.x + head * view.strides.y + row * view.strides.z;
}

// Where a statistic lies in a table that has these side by side. Both are bits of `Stats`.
fn column_of(statistics: u32, bit: u32) -> u32 {
    return countOneBits(statistics & (bit - 1u));
}

fn div_ceil(a: u32, b: u32) -> u32 {
    return (a + b - 1u) / b;
}
