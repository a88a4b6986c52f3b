// How a key's index becomes an address in `k` and `v`. No attention kernel knows how keys are stored.
//
// | storage | key `j` of a sequence lies                                   |
// | ------- | ------------------------------------------------------------ |
// | dense   | in row `j`, at the sequence's batch index                    |
// | paged   | in slot `j % PAGE_SIZE` of the page that the table names     |
// | packed  | as if paged, in pages of one key, from the sequence's start  |
//
// The last two are pools. If one is too large to bind, POOL_IN_PARTS is set: a dispatch then has
// some of its pages, and hides the keys that lie elsewhere.

#use floats
#use sequence

#if IS_POOLED
// Among the pages that are bound, or else past them. The keys must be among the segment's.
fn pages_of(batch: u32, keys: vec4u) -> vec4u {
    let in_sequence = keys + params.keys_before;
#if HAS_PACKED_KEYS
    let pages = packed_inputs_bits(params.key_starts + batch) + in_sequence;
#else
    let pages = packed_inputs_gather(start_of(params.page_table, batch, 0u, 0u) + in_sequence / PAGE_SIZE);
#end
    return pages - params.first_page;
}

// Whatever a table holds, this stays within the binding.
fn bound_pages_of(batch: u32, keys: vec4u) -> vec4u {
    return min(pages_of(batch, keys), vec4u(params.bound_pages - 1u));
}

fn slots_of(keys: vec4u) -> vec4u {
    return (keys + params.keys_before) % PAGE_SIZE;
}
#end

fn lies_elsewhere(batch: u32, keys: vec4u) -> vec4<bool> {
#if POOL_IN_PARTS
    return pages_of(batch, keys) >= vec4u(params.bound_pages);
#else
    return vec4(false);
#end
}

#if !IS_QUANTISED
// Where four of the segment's keys start in `k` or `v`.
fn key_addresses(view: View, batch: u32, kv_head: u32, keys: vec4u) -> vec4u {
#if IS_POOLED
    return start_of(view, 0u, kv_head, 0u) + bound_pages_of(batch, keys) * view.strides.x + slots_of(keys) * view.strides.z;
#else
    return start_of(view, batch, kv_head, 0u) + keys * view.strides.z;
#end
}
#else
// A quantised key has numbers and scales. So its address is only the index of its row, and the
// functions below, which stand in for those of `read.wgsl`, find both from that.
var<private> stored_batch: u32;
var<private> stored_head: u32;

fn key_addresses(view: View, batch: u32, kv_head: u32, keys: vec4u) -> vec4u {
    stored_batch = batch;
    stored_head = kv_head;
#if IS_POOLED
    return bound_pages_of(batch, keys) * PAGE_SIZE + slots_of(keys);
#else
    return keys;
#end
}

fn stored_row(view: View, row: u32) -> u32 {
#if IS_POOLED
    return start_of(view, row / PAGE_SIZE, stored_head, row % PAGE_SIZE);
#else
    return start_of(view, stored_batch, stored_head, row);
#end
}

fn scale_address(view: View, row: u32, quad: u32) -> u32 {
    return stored_row(view, row) + quad / 8u * view.strides.w;
}

#each STORED_TENSORS
struct $_Loaded {
    numbers: $_numbers_Loaded,
    // The bits of an f32, or for nibbles of two bf16: the scale and the least value.
    scale: u32,
}

fn $_load(row: u32, quad: u32) -> $_Loaded {
    var scale = 0u;
#if $_numbers_BYTE
#if SCALES_ARE_PACKED
    scale = packed_inputs_bits(scale_address(params.packed_$_scale, row, quad));
#else
    scale = $_scale_bits(scale_address(params.$_scale, row, quad));
#end
#end
    let start = stored_row(params.$_numbers, row);
#if HAS_NIBBLES
    return $_Loaded($_numbers_load(start, quad / 2u) >> (quad % 2u * 16u), scale);
#else
    return $_Loaded($_numbers_load(start, quad), scale);
#end
}

// Fast math need not carry a NaN through a product, so one that was loaded is put back as bits.
fn $_widen(loaded: $_Loaded) -> vec4f {
#if !$_numbers_BYTE
    return $_numbers_widen(loaded.numbers);
#else
#if HAS_NIBBLES
    let scale = bitcast<f32>(loaded.scale << 16u);
    let numbers = vec4f((vec4u(loaded.numbers) >> vec4u(0u, 4u, 8u, 12u)) & vec4u(15u));
    let values = fma(numbers, vec4f(scale), vec4f(bitcast<f32>(loaded.scale & 0xffff0000u)));
#else
    let scale = bitcast<f32>(loaded.scale);
    let numbers = $_numbers_widen(loaded.numbers);
    let values = numbers * scale;
#end
    let is_undefined = loaded_non_finite(vec4f(scale)) | (vec4($_numbers_FP8) & loaded_non_finite(numbers));
    return bitcast<vec4f>(select(bitcast<vec4u>(values), vec4u(job.infinity | 0x400000u), is_undefined));
#end
}

fn $_quad(row: u32, quad: u32) -> vec4f {
    return $_widen($_load(row, quad));
}
#end
#end
