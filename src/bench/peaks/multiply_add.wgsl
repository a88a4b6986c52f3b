// Does nothing but f32 multiply-adds, to measure their rate.
//
// Each thread advances 12 independent chains in registers, 32 steps a turn, and shares nothing.
// Twelve hide a multiply-add's latency, and still fit a CPU's 16 vector registers. The host counts
// the operations from these numbers, and sets the amount of work by the number of workgroups.

const THREADS = 256u;
const TURNS = 128u;

@group(0) @binding(0) var<storage, read_write> result: f32;

struct Chains {
    a: vec4f,
    b: vec4f,
    c: vec4f,
}

// x * x - 1.5 stays within -1.5..1.5, and a compiler cannot fold two steps of it into one.
fn advance(x: Chains) -> Chains {
    let shift = vec4f(-1.5);
    return Chains(fma(x.a, x.a, shift), fma(x.b, x.b, shift), fma(x.c, x.c, shift));
}

fn advance_4(x: Chains) -> Chains {
    return advance(advance(advance(advance(x))));
}

fn advance_16(x: Chains) -> Chains {
    return advance_4(advance_4(advance_4(advance_4(x))));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    let start = f32(thread) / f32(THREADS) + vec4f(0.01, 0.02, 0.03, 0.04);
    var x = Chains(start, start + 0.1, start + 0.2);
    for (var turn = 0u; turn < TURNS; turn++) {
        x = advance_16(advance_16(x));
    }
    // Never true, but a compiler must compute every chain to know that.
    let sum = dot(x.a + x.b + x.c, vec4f(1.0));
    if sum > 100.0 {
        result = sum;
    } else if thread == 0u {
        // Shows the host that the dispatch ran.
        result = 1.0;
    }
}
