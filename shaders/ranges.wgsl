// Measures the range of each KV head of a bf16 tensor, bound as `q`, for `common/ranges.wgsl`.
//
// `splits` workgroups share a head, each taking ROWS of its rows, and add to the KV head's two words
// in `out`: 127 plus the exponent of the highest bit in any element, and 127 minus that of the
// lowest. Both only grow, so the order does not matter. Zeros, infinities and NaN fit any range.
// Without `accumulates` it clears the words instead, a workgroup for each.

const QUADS = (q_FEATURES + 3u) / 4u;

var<workgroup> found: array<atomic<u32>, 2>;

fn range_of(x: vec4f) -> vec2u {
    let size = bitcast<vec4u>(x) & vec4u(0x7fffffffu);
    let counts = (size != vec4u(0u)) & (size < vec4u(job.infinity));
    let exponent = size >> vec4u(23u);
    let high = select(vec4u(0u), exponent, counts);
    let low = select(vec4u(0u), 277u - exponent - countTrailingZeros(size | vec4u(0x800000u)), counts);
    return vec2u(max(max(high.x, high.y), max(high.z, high.w)), max(max(low.x, low.y), max(low.z, low.w)));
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
    let heads = seg.kv_heads * seg.group;
    let index = group - seg.first_group;
    let batch = index / seg.splits / heads;
    let head = index / seg.splits % heads;
    let first_row = index % seg.splits * ROWS;
    if thread < 2u { atomicStore(&found[thread], 0u); }
    workgroupBarrier();

    var range = vec2u(0u);
    let count = min(ROWS, seg.queries - first_row) * QUADS;
    for (var first = thread; first < count; first += 4u * THREADS) {
#unroll i 4
        let at = min(first + i * THREADS, count - 1u);
        range = max(range, range_of(q_quad(start_of(seg.q, batch, head, first_row + at / QUADS), at % QUADS)));
#end
    }
    atomicMax(&found[0], range.x);
    atomicMax(&found[1], range.y);
    workgroupBarrier();

    if thread >= 2u { return; }
    let to = start_of(seg.out, batch, head / seg.group, 0u) + thread;
    if seg.accumulates == 0u { atomicStore(&out_data[to], 0u); } else { atomicMax(&out_data[to], atomicLoad(&found[thread])); }
}
