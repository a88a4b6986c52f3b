// All that comes between a step's books and its attention. The threads take these jobs, in order:
//
// | job     | a thread takes                                                                 |
// | ------- | ------------------------------------------------------------------------------ |
// | queries | a block of a query, which it rotates and mixes into f32                        |
// | tokens  | two blocks of a new key or value, which it stores as `src/paging/row.rs` says  |
// | tables  | an entry of a page table, which it copies in order to the packed inputs        |
// | heavy   | a heavy key, whose token it copies there too                                   |
// | copies  | a share of one head of a shared page, which a sequence is about to write to    |
//
// A block is 32 features if the cache is quantised, and else 4. A key is rotated once, by its place
// in the stream: the window's keys keep their distances to the query, so that equals rotating by
// slot. Only the kept keys need the query at its slot, so queries may get a second copy.

#use floats
#use sequence
#use cache_step
#use rotary

const BLOCK = 4u * BLOCK_QUADS;

fn step_of(batch: u32) -> CacheStep {
    return cache_step_at(start_of(params.cache_steps, params.first_batch + batch, 0u, 0u));
}

// A real row of the chunk.
struct Token {
    step: CacheStep,
    slot: u32,
    position: vec2u,
    is_real: bool,
}

fn token_at(row: Place) -> Token {
    let place = in_its_sequence(row);
    let lengths = lengths_of(params, place.batch);
    let index = params.first_query + place.query - lengths.start;
    let step = step_of(place.batch);
    let slot = step.slots + select(index, 0u, params.has_only_queries != 0u);
    var position = slot;
    if params.positions.offset != NONE { position = step.slots + packed_of_row(params.positions, row); }
    return Token(step, slot, long_sum(step.dropped, position), index < lengths.queries);
}

// It writes the whole quad, since FXC cannot write to a part of a vector that a loop's index chooses.
fn set_in_block(index: u32, bits: u32) {
    let is_it = vec4u(0u, 1u, 2u, 3u) == vec4u(index % 4u);
    block[index / 4u] = bitcast<vec4f>(select(bitcast<vec4u>(block[index / 4u]), vec4u(bits), is_it));
}

// Fills `block` from a row. Features past its end are 0.
#each ROTATED_TENSORS
fn load_$(row: u32, first: u32, position: vec2u, shrinking: f32) {
    let is_whole = first + BLOCK <= params.head_dim;
    for (var i = 0u; i < BLOCK; i++) {
        let feature = min(first + i, params.head_dim - 1u);
        let own = $_bits(row + feature * params.$.strides.w);
        let partner = $_bits(row + partner_of(feature) * params.$.strides.w);
        var bits = own;
        if params.pairs > 0u || IS_QUANTISED { bits = bitcast<u32>(rotated(bitcast<vec2f>(vec2u(own, partner)), feature, position, shrinking)); }
        // Fast math need not carry a NaN through.
        if IS_QUANTISED && loaded_non_finite(vec4f(bitcast<f32>(own))).x { bits = job.infinity | 0x400000u; }
        set_in_block(i, select(0u, bits, first + i < params.head_dim));
    }
    if IS_QUANTISED && is_whole { mix_block(); }
}
#end

#if HAS_Q
fn rotate_query(item: u32) {
    let blocks = div_ceil(params.head_dim, BLOCK);
    let place = place_of(item / blocks);
    let first = item % blocks * BLOCK;
    let token = token_at(place);
    let shrinking = params.query_shrinking / select(1.0, 32.0, IS_QUANTISED && first + BLOCK <= params.head_dim);
    for (var copy = 0u; copy < params.query_copies; copy++) {
        let by_slot = vec2u(min(token.slot, params.last_slot), 0u);
        load_q(row_start(params.q, place), first, select(token.position, by_slot, copy == 1u), shrinking);
        let to = start_of(params.rotated_queries, place.batch, place.head, copy * params.total_queries + params.first_query + place.query);
        for (var quad = 0u; quad < BLOCK_QUADS && first + 4u * quad < params.head_dim; quad++) {
            rotated_queries_write_quad(to, first / 4u + quad, select(vec4u(0u), bitcast<vec4u>(block[quad]), token.is_real));
        }
    }
}
#end

#if HAS_K
fn load_v(row: u32, first: u32) {
    for (var i = 0u; i < BLOCK; i++) {
        let bits = v_bits(row + min(first + i, params.value_dim - 1u) * params.v.strides.w);
        set_in_block(i, select(0u, bits, first + i < params.value_dim));
    }
}

// The least bf16 that is no lower, and far from the subnormals.
fn scale_for(step: f32) -> f32 {
    return bitcast<f32>((bitcast<u32>(max(step, 0x1p-120f)) + 0xffffu) & 0xffff0000u);
}

// A block as it is stored.
var<private> block_words: array<u32, 8>;

// Of the block's first `count` features. Returns the bits of its scale, and of its least value above them.
fn quantise(count: u32) -> u32 {
    var low = POISONED;
    var high = EMPTY;
    var is_undefined = false;
    for (var i = 0u; i < count; i++) {
        let x = block[i / 4u][i % 4u];
        low = select(min(low, x), x, i == 0u);
        high = select(max(high, x), x, i == 0u);
        is_undefined |= loaded_non_finite(vec4f(x)).x;
    }
    block_words = array<u32, 8>();
    if is_undefined { return 0x7fc0u; }
#if HAS_NIBBLES
    let least_bits = min((bitcast<u32>(low) + select(0u, 0xffffu, low < 0.0)) >> 16u, 0xff7fu) << 16u;
    let half_least = 0.5 * bitcast<f32>(least_bits);
    let scale = scale_for((0.5 * high - half_least) / 7.5);
    for (var i = 0u; i < count; i++) {
        let number = clamp(round(2.0 * ((0.5 * block[i / 4u][i % 4u] - half_least) / scale)), 0.0, 15.0);
        block_words[i / 8u] |= u32(number) << (i % 8u * 4u);
    }
    return least_bits | (bitcast<u32>(scale) >> 16u);
#else
    let scale = scale_for(max(high, -low) / 127.0);
    for (var quad = 0u; quad < BLOCK_QUADS; quad++) {
        let bytes = (bitcast<vec4u>(vec4i(round(block[quad] / scale))) & vec4u(0xffu)) << vec4u(0u, 8u, 16u, 24u);
        block_words[quad] = bytes.x | bytes.y | bytes.z | bytes.w;
    }
    return bitcast<u32>(scale) >> 16u;
#end
}

fn narrow_block() {
    let bits = bitcast<vec4u>(block[0]);
#unroll i 4
#if STORES_F32
    block_words[i] = bits[i];
#else
    let half = select(bf16_bits(bits[i]), f16_bits(bits[i]), STORES_F16);
    block_words[i / 2u] = select(half, block_words[i / 2u] | (half << 16u), i % 2u == 1u);
#end
#end
}

// The key's blocks count first, and then the value's. Two scales of q8 share a word.
fn store_token(item: u32) {
    let key_blocks = div_ceil(params.head_dim, BLOCK);
    let blocks = key_blocks + div_ceil(params.value_dim, BLOCK);
    let pair = item % div_ceil(blocks, 2u);
    let row = item / div_ceil(blocks, 2u);
    let place = Place(true, row / params.queries / params.kv_heads, row / params.queries % params.kv_heads, row % params.queries);
    let token = token_at(place);
    if !token.is_real || token.step.arrivals == 0u { return; }

    let in_pool = pool_row(token.step.sequence, token.step.ring_start, token.slot);
    let key_row = start_of(params.key_pool, 0u, place.head, in_pool);
    let value_row = start_of(params.value_pool, 0u, place.head, in_pool);
    var scales = 0u;
    for (var index = 2u * pair; index < min(2u * pair + 2u, blocks); index++) {
        let is_key = index < key_blocks;
        let own = select(index - key_blocks, index, is_key);
        if is_key {
            load_k(row_start(params.k, place), own * BLOCK, token.position, params.key_shrinking / select(1.0, 32.0, IS_QUANTISED));
        } else {
            load_v(row_start(params.v, place), own * BLOCK);
        }
#if IS_QUANTISED
        let scale = quantise(min(BLOCK, select(params.value_dim, params.head_dim, is_key) - own * BLOCK));
        scales |= scale << (index % 2u * 16u);
        key_pool_write(key_row + params.key_words + select(pair, index, HAS_NIBBLES), select(scales, scale, HAS_NIBBLES));
#else
        narrow_block();
#end
        for (var i = 0u; i < BLOCK_WORDS; i++) {
            let word = own * BLOCK_WORDS + i;
            if is_key && word < params.key_words { key_pool_write(key_row + word, block_words[i]); }
            if !is_key && word < params.value_words { value_pool_write(value_row + word, block_words[i]); }
        }
    }
    if pair == 0u && params.history != NONE {
        let history = vec4u(token.position, 0u, 0u);
#unroll i 4
        key_pool_write(key_row + params.history + i, history[i]);
#end
    }
}
#end

fn list_page(item: u32) {
    let entry = item / params.listed_pages;
    let index = item % params.listed_pages;
    let step = cache_step_at(start_of(params.cache_steps, entry, 0u, 0u));
    if index >= pages_for(step.slots + step.arrivals) { return; }
    packed_inputs_write(start_of(params.page_table, entry, 0u, 0u) + index, page_at(table_entry(step.sequence, step.ring_start, index)));
}

fn list_heavy_key(item: u32) {
    let count = params.fixed_slots - params.kept_slots;
    let entry = item / count / params.kv_heads;
    let head = item / count % params.kv_heads;
    let slot = params.kept_slots + item % count;
    let step = cache_step_at(start_of(params.cache_steps, entry, 0u, 0u));
    // A token that arrives in this step lies at its own place.
    var token = vec2u(slot, 0u);
    if slot < step.slots {
        let at = start_of(params.key_pool, 0u, head, pool_row(step.sequence, step.ring_start, slot)) + params.history;
        token = vec2u(key_pool_bits(at), key_pool_bits(at + 1u));
    }
    let to = start_of(params.heavy_keys, entry, head, 0u) + item % count * 2u;
    packed_inputs_write(to, short_token(token));
    packed_inputs_write(to + 1u, bitcast<u32>(long_as_float(long_difference(long_sum(step.dropped, slot), token))));
}

// Only the slots in use, since other threads are writing the next.
fn copy_page(item: u32) {
    let head = item / COPY_LANES % params.kv_heads;
    let step = cache_step_at(start_of(params.cache_steps, item / COPY_LANES / params.kv_heads, 0u, 0u));
    if step.copied_page == NONE { return; }
    let slots = step.slots % params.page_size;
    let source = step.copied_page * params.page_size;
    let copy = pool_row(step.sequence, step.ring_start, step.slots - slots);
    for (var word = item % COPY_LANES; word < slots * params.key_pool.strides.z; word += COPY_LANES) {
        key_pool_write(start_of(params.key_pool, 0u, head, copy) + word, key_pool_bits(start_of(params.key_pool, 0u, head, source) + word));
    }
    for (var word = item % COPY_LANES; word < slots * params.value_pool.strides.z; word += COPY_LANES) {
        value_pool_write(start_of(params.value_pool, 0u, head, copy) + word, value_pool_bits(start_of(params.value_pool, 0u, head, source) + word));
    }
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
    let item = (group - params.first_group) * THREADS + thread;
    if item < params.queries_end {
#if HAS_Q
        rotate_query(item);
#end
    } else if item < params.tokens_end {
#if HAS_K
        store_token(item - params.queries_end);
#end
    } else if item < params.tables_end {
        list_page(item - params.tokens_end);
    } else if item < params.heavy_end {
        list_heavy_key(item - params.tables_end);
    } else if item < params.copies_end {
        copy_page(item - params.heavy_end);
    }
}
