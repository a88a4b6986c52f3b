// Attention's backward pass for software drivers, a thread per four queries or keys.
//
// As in `rows`, each thread keeps its items' vectors and sums to itself, and all threads read the
// same four items of the other side at once. `common/sides.wgsl` says what the two passes hold.

#use state
#use row
#use logits
#use tiles
#use pairs
#use sides
#use multipliers

struct Held {
    first: array<vec4f, KEY_QUADS>,
#if SECOND_QUADS
    second: array<vec4f, SECOND_QUADS>,
#end
}

struct Sums {
    first: array<vec4f, KEY_QUADS>,
#if SUMS_SECOND
    second: array<vec4f, SECOND_QUADS>,
#end
}

var<private> held: array<Held, 4>;
var<private> sums: array<Sums, 4>;

fn add_stop(walk: Walk, stop: Stop, items: vec4u) {
    let keys = open_stop(walk, stop, items, vec4u(0u, 1u, 2u, 3u));
    if MASK || BIAS {
        if !any_is_visible(keys) { return; }
    }
    var starts = array<vec2u, 4>();
#unroll j 4
    starts[j] = walked_starts(walk, stop, j);
#end

    var scores = mat4x4f();
#unroll c KEY_QUADS
#unroll j 4
    let x = walked_first(starts[j].x, c);
#unroll r 4
    scores[r][j] = add_dot(scores[r][j], held[r].first[c], x);
#end
#end
#end
    var of_weights = mat4x4f();
#unroll c SECOND_QUADS
#unroll j 4
    let x = walked_second(starts[j].y, c);
#unroll r 4
    of_weights[r][j] = add_dot(of_weights[r][j], held[r].second[c], x);
#end
#end
#end

    let multipliers = multipliers_of(keys, scores, of_weights);
#unroll c KEY_QUADS
    // Always true. Without a branch LLVM does all the reads first, and spills them.
    if 4u * c < seg.head_dim {
        var fresh = mat4x4f();
#unroll j 4
        let x = tamed(walked_first(starts[j].x, c));
#unroll r 4
        fresh[r] = fma(vec4f(multipliers.first[r][j]), x, fresh[r]);
#end
#end
#unroll r 4
        sums[r].first[c] += fresh[r];
#end
    }
#end
#if SUMS_SECOND
#unroll c SECOND_QUADS
    if 4u * c < seg.value_dim {
        var fresh = mat4x4f();
#unroll j 4
        let x = walked_second(starts[j].y, c);
#unroll r 4
        fresh[r] = fma(vec4f(multipliers.second[r][j]), x, fresh[r]);
#end
#end
#unroll r 4
        sums[r].second[c] += fresh[r];
#end
    }
#end
#end
}

// Shifting lets a loop reach every register by a constant index, which compiles much faster.
fn shift_in(starts: vec2u) {
#unroll r 3
    held[r] = held[r + 1u];
#end
    for (var quad = 0u; 4u * quad < seg.head_dim; quad++) {
#unroll c KEY_QUADS
        held[3].first[c] = held[3].first[min(c + 1u, KEY_QUADS - 1u)];
#end
        held[3].first[KEY_QUADS - 1u] = held_first(starts.x, quad);
    }
#if SECOND_QUADS
    for (var quad = 0u; 4u * quad < seg.value_dim; quad++) {
#unroll c SECOND_QUADS
        held[3].second[c] = held[3].second[min(c + 1u, SECOND_QUADS - 1u)];
#end
        held[3].second[SECOND_QUADS - 1u] = held_second(starts.y, quad);
    }
#end
}

fn shift_out(walk: Walk, start: u32) {
    for (var quad = 0u; 4u * quad < seg.head_dim; quad++) {
        store_sums(walk, start, quad, sums[0].first[0]);
#unroll c KEY_QUADS
        sums[0].first[c] = sums[0].first[min(c + 1u, KEY_QUADS - 1u)];
#end
    }
#if SUMS_SECOND
    for (var quad = 0u; 4u * quad < seg.value_dim; quad++) {
        store_sums(walk, start, KEY_QUADS + quad, sums[0].second[0]);
#unroll c SECOND_QUADS
        sums[0].second[c] = sums[0].second[min(c + 1u, SECOND_QUADS - 1u)];
#end
    }
#end
    if SUMS_TEMPERATURE { store_sums(walk, start, KEY_QUADS, vec4f(of_temperatures.x)); }
    of_temperatures = of_temperatures.yzww;
#unroll r 3
    sums[r] = sums[r + 1u];
#end
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    let segment = open_segment(group);
    let walk = walk_of(segment, group - segment.first_group);
    if walk.begin == walk.end && seg.accumulates != 0u { return; }

    let items = thread + THREADS * vec4u(0u, 1u, 2u, 3u);
    open_held(walk, items);
    for (var r = 0u; r < 4u; r++) { shift_in(held_starts(walk, thread + r * THREADS)); }
    var stop = first_stop(walk);
    for (var turn = walk.begin; turn < walk.end; turn++) {
        add_stop(walk, stop, items);
        stop = next_stop(walk, stop);
    }
    for (var r = 0u; r < 4u; r++) { shift_out(walk, sums_start(walk, thread + r * THREADS)); }
}
