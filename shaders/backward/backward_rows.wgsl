// Attention's backward pass for software drivers, a thread per four queries or keys.
//
// As in `rows`, each thread keeps its items' vectors and sums to itself, and all threads read the
// same four inner items at once. `common/backward_passes.wgsl` describes the dQ and dK/dV passes.

#use multipliers

struct Outer {
    qk: array<vec4f, KEY_QUADS>,
#if VALUE_QUADS
    value: array<vec4f, VALUE_QUADS>,
#end
}

struct Sums {
    qk: array<vec4f, KEY_QUADS>,
#if SUMS_D_V
    value: array<vec4f, VALUE_QUADS>,
#end
}

var<private> outer: array<Outer, 4>;
var<private> sums: array<Sums, 4>;

fn add_inner_tile(inner_loop: InnerLoop, tile: InnerTile, items: vec4u) {
    let cover = follow_mask_tiles(inner_loop.mask, tile.first);
    if cover == COVER_EMPTY { return; }
    let keys = open_inner_tile(inner_loop, tile, items, vec4u(0u, 1u, 2u, 3u));
    if needs_a_look(cover) {
        if !any_is_visible(keys) { return; }
    }
    var starts = array<vec2u, 4>();
#unroll j 4
    starts[j] = inner_starts(inner_loop, tile, j);
#end

    var scores = mat4x4f();
#unroll c KEY_QUADS
#unroll j 4
    let x = inner_qk(starts[j].x, c);
#unroll r 4
    scores[r][j] = add_dot(scores[r][j], outer[r].qk[c], x);
#end
#end
#end
    var of_weights = mat4x4f();
#unroll c VALUE_QUADS
#unroll j 4
    let x = inner_value(starts[j].y, c);
#unroll r 4
    of_weights[r][j] = add_dot(of_weights[r][j], outer[r].value[c], x);
#end
#end
#end

    let multipliers = multipliers_of(keys, scores, of_weights);
#if !HAS_PAIR_SUMS
#unroll c KEY_QUADS
    // Always true. Without a branch LLVM does all the reads first, and spills them.
    if 4u * c < params.dynamic_head_dim {
        var fresh = mat4x4f();
#unroll j 4
        let x = made_finite(inner_qk(starts[j].x, c));
#unroll r 4
        fresh[r] = fma(vec4f(multipliers.qk[r][j]), x, fresh[r]);
#end
#end
#unroll r 4
        sums[r].qk[c] += fresh[r];
#end
    }
#end
#if SUMS_D_V
#unroll c VALUE_QUADS
    if 4u * c < params.dynamic_value_dim {
        var fresh = mat4x4f();
#unroll j 4
        let x = inner_value(starts[j].y, c);
#unroll r 4
        fresh[r] = fma(vec4f(multipliers.value[r][j]), x, fresh[r]);
#end
#end
#unroll r 4
        sums[r].value[c] += fresh[r];
#end
    }
#end
#end
#end
}

// Shifting lets a loop reach every register by a constant index, which compiles much faster.
fn shift_in(starts: vec2u) {
#unroll r 3
    outer[r] = outer[r + 1u];
#end
    for (var quad = 0u; 4u * quad < params.dynamic_head_dim; quad++) {
#unroll c KEY_QUADS
        outer[3].qk[c] = outer[3].qk[min(c + 1u, KEY_QUADS - 1u)];
#end
        outer[3].qk[KEY_QUADS - 1u] = outer_qk(starts.x, quad);
    }
#if VALUE_QUADS
    for (var quad = 0u; 4u * quad < params.dynamic_value_dim; quad++) {
#unroll c VALUE_QUADS
        outer[3].value[c] = outer[3].value[min(c + 1u, VALUE_QUADS - 1u)];
#end
        outer[3].value[VALUE_QUADS - 1u] = outer_value(starts.y, quad);
    }
#end
}

#if !HAS_PAIR_SUMS
fn shift_out(inner_loop: InnerLoop, start: u32) {
    for (var quad = 0u; 4u * quad < params.dynamic_head_dim; quad++) {
        store_sums(inner_loop, start, quad, sums[0].qk[0]);
#unroll c KEY_QUADS
        sums[0].qk[c] = sums[0].qk[min(c + 1u, KEY_QUADS - 1u)];
#end
    }
#if SUMS_D_V
    for (var quad = 0u; 4u * quad < params.dynamic_value_dim; quad++) {
        store_sums(inner_loop, start, KEY_QUADS + quad, sums[0].value[0]);
#unroll c VALUE_QUADS
        sums[0].value[c] = sums[0].value[min(c + 1u, VALUE_QUADS - 1u)];
#end
    }
#end
    if SUMS_TEMPERATURE { store_sums(inner_loop, start, KEY_QUADS, vec4f(of_temperatures.x)); }
    of_temperatures = of_temperatures.yzww;
#unroll r 3
    sums[r] = sums[r + 1u];
#end
}
#end

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    let segment = open_segment(group);
    let inner_loop = inner_loop_of(segment, group - segment.first_group);
    if has_nothing_to_do(segment, inner_loop) { return; }

    // Neighbours, since four such keys share dropout's counter.
    let items = 4u * thread + vec4u(0u, 1u, 2u, 3u);
    open_outer(inner_loop, items);
    for (var r = 0u; r < 4u; r++) { shift_in(outer_starts(inner_loop, items.x + r)); }
    var tile = first_inner_tile(segment, inner_loop);
    for (var turn = inner_loop.begin; turn < inner_loop.end; turn++) {
        add_inner_tile(inner_loop, tile, items);
        tile = next_inner_tile(inner_loop, tile);
    }
#if HAS_PAIR_SUMS
    add_last_runs();
#else
    for (var r = 0u; r < 4u; r++) { shift_out(inner_loop, sums_start(inner_loop, items.x + r)); }
#end
}
