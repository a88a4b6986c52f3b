// Fused attention for many f16 queries, on cooperative matrices of SIZE x SIZE with f32 sums.
//
// A workgroup takes TILE_ROWS rows, TILE_KEYS keys at a time. In both products each subgroup takes
// a strip of SIZE columns by all the rows. Matrices have no element access, so scores and weighted
// values pass through workgroup memory. No subgroup operation is used: one driver is reported to
// crash on a module that has both.

#use state
#use row
#use logits
#use tiles
#use results
#use weigh
#use sums

#if SIZE_16
alias Left = coop_mat16x16<f16, A>;
alias Right = coop_mat16x16<f16, B>;
alias Product = coop_mat16x16<f32, C>;
#else
alias Left = coop_mat8x8<f16, A>;
alias Right = coop_mat8x8<f16, B>;
alias Product = coop_mat8x8<f32, C>;
#end

// Strides are padded by 16 bytes, to spread rows over the banks.
const QUERY_STRIDE = PADDED_FEATURES + 8u;
const WEIGHT_STRIDE = TILE_KEYS + 8u;
const VALUE_STRIDE = 72u;
const PRODUCT_STRIDE = 68u;

// Q, then the weights, then K or 64 features of V.
var<workgroup> halves: array<f16, SHARED_HALVES>;
const WEIGHTS_AT = TILE_ROWS * QUERY_STRIDE;
const KEYS_AT = WEIGHTS_AT + TILE_ROWS * WEIGHT_STRIDE;
var<workgroup> products: array<f32, TILE_ROWS * PRODUCT_STRIDE>;

// Set once any staged value is not finite.
var<workgroup> spoilt: atomic<u32>;

fn tile_scores(row: u32, quad: u32) -> vec4f {
    let at = row * PRODUCT_STRIDE + 4u * quad;
    return vec4f(products[at], products[at + 1u], products[at + 2u], products[at + 3u]);
}

fn get_halves(at: u32) -> vec4f {
    return vec4f(vec4h(halves[at], halves[at + 1u], halves[at + 2u], halves[at + 3u]));
}

fn set_halves(at: u32, values: vec4f) {
#unroll i 4
    halves[at + i] = f16(values[i]);
#end
}

// f16 runs out of range at 6e-8, long before a long row runs out of keys, so weights are raised.
const WEIGHT_SCALE = 16384.0;

fn set_tile_weights(row: u32, quad: u32, bits: vec4u) {
    set_halves(WEIGHTS_AT + row * WEIGHT_STRIDE + 4u * quad, bitcast<vec4f>(bits) * WEIGHT_SCALE);
}

fn score_tile(work: Work, span: Span, first_key: u32, thread: u32, strips: vec2u) {
    for (var i = thread; i < TILE_KEYS * PADDED_FEATURES / 4u; i += THREADS) {
        let key = i / (PADDED_FEATURES / 4u);
        let quad = i % (PADDED_FEATURES / 4u);
        let k = k_quad(key_row(seg.k, work, span, first_key + key), min(quad, KEY_QUADS - 1u));
        set_halves(KEYS_AT + key * QUERY_STRIDE + 4u * quad, select(vec4f(0.0), k, quad < KEY_QUADS));
    }
    workgroupBarrier();
    for (var key = strips.x; key < TILE_KEYS; key += strips.y) {
        var scores = array<Product, ROW_MATRICES>();
        for (var feature = 0u; feature < PADDED_FEATURES; feature += SIZE) {
            let k = coopLoad<Right>(&halves[KEYS_AT + key * QUERY_STRIDE + feature], QUERY_STRIDE);
#unroll r ROW_MATRICES
            scores[r] = coopMultiplyAdd(coopLoadT<Left>(&halves[r * SIZE * QUERY_STRIDE + feature], QUERY_STRIDE), k, scores[r]);
#end
        }
#unroll r ROW_MATRICES
        coopStoreT(scores[r], &products[r * SIZE * PRODUCT_STRIDE + key], PRODUCT_STRIDE);
#end
    }
    workgroupBarrier();
}

#if VALUE_DIM
fn weighted_values(work: Work, span: Span, first_key: u32, quad: u32, thread: u32, strips: vec2u) -> array<vec4f, ROWS> {
    var probe = vec4f(0.0);
    for (var key = thread / 16u; key < TILE_KEYS; key += THREADS / 16u) {
        let v = v_quad(key_row(seg.v, work, span, first_key + key), min(quad, VALUE_QUADS - 1u));
        set_halves(KEYS_AT + key * VALUE_STRIDE + thread % 16u * 4u, v);
        probe += v;
    }
    if !is_finite(probe) { atomicStore(&spoilt, 1u); }
    workgroupBarrier();

    for (var feature = strips.x; feature < min(64u, VALUE_DIM); feature += strips.y) {
        var strip = array<Product, ROW_MATRICES>();
        for (var key = 0u; key < TILE_KEYS; key += SIZE) {
            let v = coopLoadT<Right>(&halves[KEYS_AT + key * VALUE_STRIDE + feature], VALUE_STRIDE);
#unroll r ROW_MATRICES
            strip[r] = coopMultiplyAdd(coopLoadT<Left>(&halves[WEIGHTS_AT + r * SIZE * WEIGHT_STRIDE + key], WEIGHT_STRIDE), v, strip[r]);
#end
        }
#unroll r ROW_MATRICES
        coopStoreT(strip[r], &products[r * SIZE * PRODUCT_STRIDE + feature], PRODUCT_STRIDE);
#end
    }
    if workgroupUniformLoad(&spoilt) != 0u {
        redo_products(thread);
        workgroupBarrier();
    }

    var fresh = array<vec4f, ROWS>();
#unroll r ROWS
    fresh[r] = tile_scores(thread / 16u * ROWS + r, thread % 16u) / WEIGHT_SCALE;
#end
    return fresh;
}

// Makes this thread's products again, keeping out the values of keys with no weight. The sign
// that marks a hidden key may not survive f16.
fn redo_products(thread: u32) {
    for (var row = thread / 16u * ROWS; row < (thread / 16u + 1u) * ROWS; row++) {
        var sum = vec4f(0.0);
        for (var key = 0u; key < TILE_KEYS; key++) {
            let p = f32(halves[WEIGHTS_AT + row * WEIGHT_STRIDE + key]);
            if p != 0.0 { sum += p * get_halves(KEYS_AT + key * VALUE_STRIDE + thread % 16u * 4u); }
        }
#unroll i 4
        products[row * PRODUCT_STRIDE + thread % 16u * 4u + i] = sum[i];
#end
    }
}
#end

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
) {
    let group = group_index(id, grid);
    if group >= job.groups { return; }
    let segment = open_segment(group);
    let work = work_of(segment, group);
    let span = span_of(segment, work);
    // This subgroup's first column, and the step to its next.
    let strips = vec2u(subgroup, subgroups) * SIZE;
    if thread == 0u { atomicStore(&spoilt, 0u); }
    open_rows(work, thread);
    for (var i = thread; i < TILE_ROWS * PADDED_FEATURES / 4u; i += THREADS) {
        let row = i / (PADDED_FEATURES / 4u);
        let quad = i % (PADDED_FEATURES / 4u);
        set_halves(row * QUERY_STRIDE + 4u * quad, select(vec4f(0.0), q_quad(q_rows[row], min(quad, KEY_QUADS - 1u)), quad < KEY_QUADS));
    }

    for (var visit = span.begin; visit < span.end; visit++) {
        let first_key = first_key_of(span, visit);
        if is_all_hidden(visit, first_key, thread) { continue; }
        score_tile(work, span, first_key, thread, strips);
        weigh_tile(span, first_key, thread);
#unroll c VALUE_CHUNKS
        sums[c] = with_tile_added(sums[c], weighted_values(work, span, first_key, 16u * c + thread % 16u, thread, strips), thread);
#end
    }
    store_tile(work, thread);
}
