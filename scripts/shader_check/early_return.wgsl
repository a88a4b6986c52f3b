// A fault on purpose: FXC must reject this. After an early return it cannot tell that all threads
// get the same `length`, so it takes the barrier to be in a loop that only some of them run.

@group(0) @binding(0) var<uniform> job: vec4u;
@group(0) @binding(1) var<storage, read> lengths: array<u32>;
@group(0) @binding(2) var<storage, read_write> sums: array<u32>;
var<workgroup> tile: array<u32, 64>;

fn length_at(offset: u32, most: u32) -> u32 {
    if offset == 0 {
        return most;
    }
    return min(lengths[offset], most);
}

@compute @workgroup_size(64)
fn main(@builtin(local_invocation_index) thread: u32) {
    let length = length_at(job.x, job.y);
    for (var step = 0u; step < length; step++) {
        tile[thread] = step;
        workgroupBarrier();
        sums[thread] += tile[63 - thread];
        workgroupBarrier();
    }
}
