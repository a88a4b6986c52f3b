// Ends each compute pass, and counts it. A thread per mark.
//
// Uploads and copies cannot count, so each zeroes a mark instead, and this counts those too.

struct Ledger {
    count: atomic<u32>,
    identity: u32,
    reading: u32,
    marks: array<u32, 64>,
}

@group(0) @binding(0) var<storage, read_write> ledger: Ledger;

@compute @workgroup_size(64)
fn main(@builtin(local_invocation_index) thread: u32) {
    let signatures = u32(thread == 0u) + u32(ledger.marks[thread] == 0u);
    if signatures > 0u {
        atomicAdd(&ledger.count, signatures);
        ledger.marks[thread] = 1u;
    }
}
