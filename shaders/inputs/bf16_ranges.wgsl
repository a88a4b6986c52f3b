// Measures the range of each KV head of a bf16 tensor, for `common/bf16_scaling.wgsl`.
//
// `splits` workgroups share a head, each taking ROWS of its rows, and add to the KV head's two words
// in `ranges`: 127 plus the exponent of the highest bit in any element, and 127 minus that of the
// lowest. Both only grow, so the order does not matter. Zeros, infinities and NaN fit any range.
// A pool's rows are the keys that each sequence has in it.
// Without `accumulates` it clears the words instead, a workgroup for each.

const QUADS = (tensor_FEATURES + 3u) / 4u;

var<workgroup> found: array<atomic<u32>, 2>;

fn range_of(x: vec4f) -> vec2u {
    let size = bitcast<vec4u>(x) & vec4u(0x7fffffffu);
    let counts = (size != vec4u(0u)) & (size < vec4u(job.infinity));
    let exponent = size >> vec4u(23u);
    let high = select(vec4u(0u), exponent, counts);
    let low = select(vec4u(0u), 277u - exponent - countTrailingZeros(size | vec4u(0x800000u)), counts);
    return vec2u(max(max(high.x, high.y), max(high.z, high.w)), max(max(low.x, low.y), max(low.z, low.w)));
}

#if HAS_PAGE_TABLE
fn rows_of(batch: u32) -> u32 {
    let length = u32(max(bitcast<i32>(key_lengths_bits(start_of(params.key_lengths, batch, 0u, 0u))), 0));
    return min(length - min(length, params.first_key), params.queries);
}

fn row_at(batch: u32, head: u32, row: u32) -> u32 {
    let page = page_table_bits(start_of(params.page_table, batch, 0u, 0u) + row / params.page_size);
    return start_of(params.tensor, min(page - params.first_page, params.bound_pages - 1u), head, row % params.page_size);
}
#else
fn rows_of(batch: u32) -> u32 { return params.queries; }
fn row_at(batch: u32, head: u32, row: u32) -> u32 { return start_of(params.tensor, batch, head, row); }
#end

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    open_segment(group);
    let heads = params.kv_heads * params.group;
    let index = group - params.first_group;
    let batch = index / params.splits / heads;
    let head = index / params.splits % heads;
    let first_row = index % params.splits * ROWS;
    if thread < 2u { atomicStore(&found[thread], 0u); }
    workgroupBarrier();

    var range = vec2u(0u);
    let count = min(ROWS, max(rows_of(batch), first_row) - first_row) * QUADS;
    for (var first = thread; first < count; first += 4u * THREADS) {
#unroll i 4
        let at = min(first + i * THREADS, count - 1u);
        range = max(range, range_of(tensor_quad(row_at(batch, head, first_row + at / QUADS), at % QUADS)));
#end
    }
    atomicMax(&found[0], range.x);
    atomicMax(&found[1], range.y);
    workgroupBarrier();

    if thread >= 2u { return; }
    let to = start_of(params.ranges, batch, head / params.group, 0u) + thread;
    if params.accumulates == 0u { atomicStore(&ranges_data[to], 0u); } else { atomicMax(&ranges_data[to], atomicLoad(&found[thread])); }
}
