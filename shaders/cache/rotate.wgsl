// Copies new tokens' features with rotary embedding. A thread per four features.
//
// Keys and values go to their slots in the cache. A key is rotated once, by its position in the
// whole stream: the window's keys keep their distances to the query, so that equals rotating by
// slot. Only the kept keys need the query at its slot, so queries get a second copy, after the first.
// HALVES keeps what is rotated within its type, and the host raises the scale to match.

#use sequence
#use key_storage

// Drivers' own sine and cosine may be good to only three digits. A turn is 2^32.
fn cos_sin(turns: u32) -> vec2f {
    let quarter = (turns + 0x20000000u) >> 30u;
    let x = f32(bitcast<i32>(turns - (quarter << 30u))) * 1.4629180792671596e-9;
    let y = x * x;
    let s = x + x * y * (-1.0 / 6.0 + y * (1.0 / 120.0 + y * (-1.0 / 5040.0 + y / 362880.0)));
    let c = 1.0 + y * (-0.5 + y * (1.0 / 24.0 + y * (-1.0 / 720.0 + y * (1.0 / 40320.0 - y / 3628800.0))));
    return select(vec2f(c, s), vec2f(-s, c), (quarter & 1u) != 0u) * select(1.0, -1.0, quarter >= 2u);
}

// The high word of a 64-bit product, short by at most 2.
fn high_product(a: u32, b: u32) -> u32 {
    return (a >> 16u) * (b >> 16u) + (((a & 0xffffu) * (b >> 16u)) >> 16u) + (((a >> 16u) * (b & 0xffffu)) >> 16u);
}

// `frequencies` has each pair's frequency in 2^-64 turns, so whole turns drop out exactly at any position.
fn rotated(row: u32, feature: u32, position: vec2u) -> u32 {
    let own = tokens_bits(row + min(feature, copies_FEATURES - 1u) * params.tokens.strides.w);
#if PAIRS
    let size = select(1.0, 0.5, HALVES);
    if feature < 2u * PAIRS {
        let pair = select(feature % PAIRS, feature / 2u, ADJACENT);
        let partner = select((feature + PAIRS) % (2u * PAIRS), feature ^ 1u, ADJACENT);
        let frequency = vec2u(frequencies_bits(params.frequencies.offset + 2u * pair), frequencies_bits(params.frequencies.offset + 2u * pair + 1u));
        let turn = size * cos_sin(position.x * frequency.y + position.y * frequency.x + high_product(position.x, frequency.x));
        let other = bitcast<f32>(tokens_bits(row + partner * params.tokens.strides.w));
        return bitcast<u32>(bitcast<f32>(own) * turn.x + select(other, -other, feature < partner) * turn.y);
    }
    return bitcast<u32>(bitcast<f32>(own) * size);
#else
    return own;
#end
}

fn copy_quad(source: u32, destination: u32, quad: u32, position: vec2u) {
    var bits = vec4u(0u);
#unroll i 4
    bits[i] = rotated(source, 4u * quad + i, position);
#end
    copies_write_quad(destination, quad, bits);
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
    let quads = div_ceil(copies_FEATURES, 4u);
    let item = (group - params.first_group) * THREADS + thread;
    let place = place_of(item / quads);
    let lengths = lengths_of(params, place.batch);
    let query = params.first_query + place.query;
    if !place.present || query >= lengths.queries { return; }

    // Among the tokens that the cache holds, and then in the whole stream.
    let index = lengths.keys - lengths.queries + query;
    let ring = ring_of(place.batch);
    let position = vec2u(ring.evicted.x + index, ring.evicted.y + u32(ring.evicted.x + index < index));
    let source = row_start(params.tokens, place);
    if ARE_QUERIES {
        copy_quad(source, start_of(params.copies, place.batch, place.head, query), item % quads, position);
        let second = start_of(params.copies, place.batch, place.head, params.total_queries + query);
        if params.kept_slots > 0u { copy_quad(source, second, item % quads, vec2u(min(index, params.last_slot), 0u)); }
    } else {
        copy_quad(source, cached_token_address(params.copies, place.batch, place.head, ring, index), item % quads, position);
    }
}
