// A dispatch's run-time values. It covers one or more segments: boxes of batch, heads, queries and
// keys, each with its own tensors and its own run of workgroups. `src/gpu/segment.rs` is the
// host's side, and says what each field means.

const NONE = 0xffffffffu;

const MODE_FINAL = 0u;
const MODE_PARTIAL = 1u;
const MODE_NORMALISE = 2u;
const MODE_TOTALS = 3u;

struct View {
    // Of batch, head, row and column, in elements.
    strides: vec4u,
    offset: u32,
}

struct Segment {
    q: View,
    k: View,
    v: View,
    mask: View,
    bias: View,
    out: View,
    stats: View,
    temperatures: View,
    d_entropy: View,
    d_lse: View,
    ranges: View,
    floors: View,
    keys_after_padding: View,
    first_group: u32,
    batch: u32,
    kv_heads: u32,
    group: u32,
    queries: u32,
    keys: u32,
    first_query: u32,
    first_key: u32,
    total_queries: u32,
    total_keys: u32,
    splits: u32,
    lanes: u32,
    mode: u32,
    stat_bits: u32,
    key_lengths: u32,
    query_lengths: u32,
    sinks: u32,
    slopes: u32,
    bottom_right: u32,
    query_offset: i32,
    ahead: i32,
    behind: i32,
    keep_first: u32,
    prefix: u32,
    scale: f32,
    softcap: f32,
    temperature: f32,
    sink: f32,
    slack: f32,
    head_dim: u32,
    value_dim: u32,
    accumulates: u32,
    cells_down: u32,
    cells_across: u32,
    first_cell_down: u32,
    first_cell_across: u32,
    own_cells_down: u32,
    own_cells_across: u32,
    kept_keys: u32,
    target_entropy: f32,
    rings: u32,
    arrivals: u32,
    ring_slots: u32,
    last_slot: u32,
}

struct Job {
    count: u32,
    // This dispatch takes the workgroups from `begin` up to `groups`. Others may take the rest.
    groups: u32,
    begin: u32,
    // The bits of +inf. A compiler with fast math, such as Metal's, takes every float to be finite,
    // and may fold away a test against this constant. It cannot if it does not know the value.
    infinity: u32,
    segments: array<Segment, SEGMENTS>,
}

@group(0) @binding(0) var<uniform> job: Job;

// This workgroup's segment. WGSL counts a private variable as non-uniform, so whatever decides if
// a barrier is reached must use the copy that `open_segment` returns.
var<private> seg: Segment;

fn group_index(id: vec3u, grid: vec3u) -> u32 {
    return job.begin + id.y * grid.x + id.x;
}

fn open_segment(group: u32) -> Segment {
    var index = 0u;
#if BATCHED
    var end = job.count;
    while end - index > 1u {
        let middle = (index + end) / 2u;
        if job.segments[middle].first_group <= group { index = middle; } else { end = middle; }
    }
#end
    seg = job.segments[index];
    return job.segments[index];
}

// Where a row of a tensor starts.
fn start_of(view: View, batch: u32, head: u32, row: u32) -> u32 {
    return view.offset + batch * view.strides.x + head * view.strides.y + row * view.strides.z;
}

fn div_ceil(a: u32, b: u32) -> u32 {
    return (a + b - 1u) / b;
}
