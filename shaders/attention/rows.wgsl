// Fused attention, a thread per ROWS rows.
//
// Each thread keeps its queries and their sums of values to itself, and takes the keys four at a
// time. All threads read the same key at once, so nothing is staged and there is no barrier.
// That suits a software driver, which runs threads as SIMD lanes and broadcasts such reads.

#use tiles
#use online_softmax
#use results

struct Held {
    row: Row,
    state: RowState,
#if TOP
    top: TopKeys,
#end
    q: array<vec4f, KEY_QUADS>,
#if VALUE_DIM
    sums: array<vec4f, VALUE_QUADS>,
#end
}

var<private> held: array<Held, ROWS>;
// Of the values in the tiles where one of this thread's rows has a hidden key.
var<private> hidden_values: Extremes = Extremes();

// Shifting lets a loop reach every register by a constant index. Unrolling the loops that load and
// store rows instead would triple the time to compile.
fn shift_rows() {
#unroll r ROWS
    held[r] = held[min(r + 1u, ROWS - 1u)];
#end
}

#if IS_POOLED
// Only so that the compiler keeps the reads below.
var<private> touched: f32 = 0.0;

// Quads in a cache line of 64 bytes.
#if IS_QUANTISED
const LINE_QUADS = 16u;
#else
#if k_WORD
const LINE_QUADS = 4u;
#else
const LINE_QUADS = 8u;
#end
#end

// A processor cannot guess where the next page lies. Reading a number from each cache line of its
// first keys, in order, waits for all of them at once, and has the processor fetch the rest ahead.
fn touch_page(k_rows: vec4u, v_rows: vec4u) {
#unroll j 4
#unroll c KEY_QUADS
    if c % LINE_QUADS == 0u {
        touched += k_quad(k_rows[j], c).x;
#if VALUE_DIM
        touched += v_quad(v_rows[j], min(c, VALUE_QUADS - 1u)).x;
#end
    }
#end
#end
}
#end

fn add_tile(work: Work, span: Span, first_key: u32, cover: u32) {
    let keys = first_key + vec4u(0u, 1u, 2u, 3u);
    // The mask function is asked here alone, since a branch for each row would part their arithmetic.
    var unseen = array<vec4<bool>, ROWS>();
    if needs_a_look(cover) {
        mask_is_mixed = cover == COVER_MIXED;
        var is_hidden = true;
#unroll r ROWS
        unseen[r] = !may_see(held[r].row, keys);
        is_hidden &= all(unseen[r]);
#end
        if is_hidden { return; }
    }
    mask_is_mixed = false;
    let k_rows = key_rows(params.k, work, span, keys);
    let v_rows = key_rows(params.v, work, span, keys);
#if IS_POOLED
    if PAGE_SIZE >= 4u && first_key % PAGE_SIZE == 0u { touch_page(k_rows, v_rows); }
#end

    // Scores, then weights.
    var p = array<vec4f, ROWS>();
#unroll c KEY_QUADS
#unroll j 4
    let k = k_quad(k_rows[j], c);
#unroll r ROWS
    p[r][j] = add_dot(p[r][j], held[r].q[c], k);
#end
#end
#end

    var factors = array<f32, ROWS>();
    var all_logits = array<vec4f, ROWS>();
    var lowest = vec4f(POISONED);
#unroll r ROWS
    let logits = select(logits_of(held[r].row, keys, p[r], true), vec4f(EMPTY), vec4(HAS_MASK_FUNCTION) & unseen[r]);
    lowest = min(lowest, logits);
    var state = held[r].state;
    factors[r] = raise_state(&state, max(state.m, largest(logits)), held[r].row.sharpness);
    p[r] = after_dropout(add_keys(&state, held[r].row, keys, logits), is_dropped(held[r].row.dropping, keys));
    held[r].state = state;
    all_logits[r] = logits;
#end
#if TOP
    // Apart, and behind one test for all rows.
    var may_enter = false;
#unroll r ROWS
    may_enter |= largest(all_logits[r]) >= held[r].top[TOP - 1u].logit;
#end
    if may_enter {
#unroll r ROWS
        held[r].top = with_top_keys(held[r].top, all_logits[r], tokens_of(keys));
#end
    }
#end

#if VALUE_DIM
    for (var c = 0u; 4u * c < select(0u, params.dynamic_value_dim, any(lowest == vec4f(EMPTY))); c++) {
#unroll j 4
        hidden_values = extremes_with(hidden_values, v_quad(v_rows[j], c));
#end
    }
#unroll c VALUE_QUADS
    // Always true. Without a branch LLVM does all the reads first, and spills them.
    if 4u * c < params.dynamic_value_dim {
        var fresh = array<vec4f, ROWS>();
#unroll j 4
        let v = v_quad(v_rows[j], c);
#unroll r ROWS
        fresh[r] = fma(vec4f(p[r][j]), v, fresh[r]);
#end
#end
#unroll r ROWS
        held[r].sums[c] = fma(held[r].sums[c], vec4f(factors[r]), fresh[r]);
#end
    }
#end
#end
}

#if VALUE_DIM
// 0 times a NaN in a hidden key's value is NaN. That is rare, so instead of guarding each product,
// a thread that has loaded one makes its sums again from the visible keys alone. Any tile may have
// a dropped key, so with dropout it looks at the sums.
fn redo_sums_if_non_finite(work: Work, span: Span) {
    var finite = were_finite(hidden_values);
#if HAS_DROPOUT
#unroll c VALUE_QUADS
    finite &= is_finite(held[0].sums[c]);
#end
#end
    mask_is_mixed = true;
    let begin = span.begin * TILE_KEYS;
    for (var step = begin; step < select(span.end * TILE_KEYS, 0u, finite); step++) {
        let key = first_key_of(span, step / TILE_KEYS) + step % TILE_KEYS;
        let k_row = key_row(params.k, work, span, key);
        let v_row = key_row(params.v, work, span, key);
        var score = 0.0;
#unroll c KEY_QUADS
        score = add_dot(score, held[0].q[c], k_quad(k_row, c));
#end
        let logit = logits_of(held[0].row, vec4u(key), vec4f(score), true).x;
        let p = exp2(power(logit, held[0].state.m, held[0].row.sharpness)) * dropout_gain();
        let is_unread = logit == EMPTY || is_dropped(held[0].row.dropping, vec4u(key)).x;
#unroll c VALUE_QUADS
        let sum = select(held[0].sums[c], vec4f(0.0), step == begin);
        held[0].sums[c] = select(fma(vec4f(p), v_quad(v_row, c), sum), sum, is_unread);
#end
    }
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
    let work = open_work(segment, group - segment.first_group);
    if is_idle(segment, work) { return; }
    let span = span_of(segment, work);

    for (var r = 0u; r < ROWS; r++) {
        shift_rows();
        let place = place_in_tile(work, r * THREADS + thread);
        held[ROWS - 1u].row = start_row(place);
        held[ROWS - 1u].state = empty_state();
#if TOP
        held[ROWS - 1u].top = no_top_keys();
#end
        let q_row = row_start(params.q, place);
        for (var quad = 0u; 4u * quad < params.dynamic_head_dim; quad++) {
#unroll c KEY_QUADS
            held[ROWS - 1u].q[c] = held[ROWS - 1u].q[min(c + 1u, KEY_QUADS - 1u)];
#end
            held[ROWS - 1u].q[KEY_QUADS - 1u] = q_quad(q_row, quad);
        }
    }

#if HAS_MASK_TILES
    // A run of neighbouring keys at a time, which mostly lies in one of the mask's tiles.
    for (var first = span.begin; first < span.end;) {
        let first_key = first_key_of(span, first);
        let end = min(first + (64u - first_key % 64u) / TILE_KEYS, select(span.end, min(span.kept, span.end), first < span.kept));
        let cover = cover_of(span.mask, first_key, (end - first) * TILE_KEYS);
        for (var visit = select(first, end, cover == COVER_EMPTY); visit < end; visit++) {
            add_tile(work, span, first_key_of(span, visit), cover);
        }
        first = end;
    }
#else
    for (var visit = span.begin; visit < span.end; visit++) {
        add_tile(work, span, first_key_of(span, visit), cover_of(span.mask, 0u, 0u));
    }
#end
#if IS_POOLED
    // Never true.
    if touched == 1.0 && job.infinity == 0u { return; }
#end

    for (var r = 0u; r < ROWS; r++) {
#if VALUE_DIM
        redo_sums_if_non_finite(work, span);
#end
        let place = held[0].row.place;
        if place.present {
#if TOP
#unroll rank TOP
            store_top_key(place, work.split, rank, held[0].top[rank]);
#end
#end
            let to = destination_of(place, work.split, unless_faulty(held[0].row, held[0].state), temperature_of(place));
            store_state(to);
#if VALUE_DIM
            for (var quad = 0u; 4u * quad < params.dynamic_value_dim; quad++) {
                store_values(to, quad, held[0].sums[0]);
#unroll c VALUE_QUADS
                held[0].sums[c] = held[0].sums[min(c + 1u, VALUE_QUADS - 1u)];
#end
            }
#end
        }
        shift_rows();
    }
}
