// Copies one buffer to another, to measure the device's bandwidth.
//
// A thread copies 16 bytes, and neighbouring threads copy neighbouring bytes. The workgroups form
// rows, since one dimension holds too few, and cover the buffers exactly.

const THREADS = 256u;

@group(0) @binding(0) var<storage, read> source: array<vec4u>;
@group(0) @binding(1) var<storage, read_write> destination: array<vec4u>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let at = id.y * groups.x * THREADS + id.x;
    destination[at] = source[at];
}
