// Reads one bound tensor, whose name replaces the dollar sign. Storage is bound as words, so that
// narrower types need no device feature. A wide tensor is read four features at a time.

#if $_BYTE
// The bits, as f32, of the numbers in the top bytes of four words.
fn $_decode(tops: vec4u) -> vec4u {
#if $_FP8
    let size = (tops >> vec4u(24u)) & vec4u(0x7fu);
    let normal = (size << vec4u(20u)) + (120u << 23u);
    let finite = select(normal, bitcast<vec4u>(vec4f(size) * 0x1p-9f), size < vec4u(8u));
    return (tops & vec4u(0x80000000u)) | select(finite, vec4u(job.infinity | 0x400000u), size == vec4u(0x7fu));
#else
    return bitcast<vec4u>(vec4f(bitcast<vec4i>(tops) >> vec4u(24u)));
#end
}
#end

#if $_WIDE
// Features `4 * quad` and on of the row that starts at `row`, as they are stored. A thread waits for
// a load where it first uses it, so a kernel that loads ahead keeps this form until then.
fn $_load(row: u32, quad: u32) -> $_Loaded {
    return $_data[(row >> 2u) + quad];
}

fn $_widen(loaded: $_Loaded) -> vec4f {
#if $_NATIVE
    return vec4f(loaded);
#else
#if $_PAIRED
#if $_WORD
    let words = vec4u(u32(loaded.x), u32(loaded.x >> 32u), u32(loaded.y), u32(loaded.y >> 32u));
#else
    let words = vec2u(u32(loaded), u32(loaded >> 32u));
#end
#else
    let words = loaded;
#end
#if $_BYTE
    return bitcast<vec4f>($_decode(vec4u(words) << vec4u(24u, 16u, 8u, 0u)));
#end
#if $_F16
    return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
#end
#if $_BF16
    return bitcast<vec4f>(vec4u(words.x << 16u, words.x & 0xffff0000u, words.y << 16u, words.y & 0xffff0000u));
#end
#if $_WORD
    return bitcast<vec4f>(words);
#end
#end
}

fn $_quad(row: u32, quad: u32) -> vec4f {
    return $_widen($_load(row, quad));
}
#else
// The element's bits, with floats widened to f32.
fn $_bits(index: u32) -> u32 {
#if $_BOOL
    return ($_data[index >> 2u] >> ((index & 3u) * 8u)) & 0xffu;
#end
#if $_BYTE
    return $_decode(vec4u($_data[index >> 2u] << (24u - (index & 3u) * 8u))).x;
#end
#if $_F16
    return bitcast<u32>(unpack2x16float($_data[index >> 1u] >> ((index & 1u) * 16u)).x);
#end
#if $_BF16
    return ($_data[index >> 1u] >> ((index & 1u) * 16u)) << 16u;
#end
#if $_WORD
    return $_data[index];
#end
}

fn $_gather(index: vec4u) -> vec4u {
    return vec4u($_bits(index.x), $_bits(index.y), $_bits(index.z), $_bits(index.w));
}

#if $_FEATURES
// Features `4 * quad` and on of the row that starts at `row`, and 0 past its end.
fn $_quad(row: u32, quad: u32) -> vec4f {
    let feature = 4u * quad + vec4u(0u, 1u, 2u, 3u);
    let bits = $_gather(row + min(feature, vec4u($_FEATURES - 1u)) * params.$.strides.w);
    return bitcast<vec4f>(select(vec4u(0u), bits, feature < vec4u($_FEATURES)));
}

fn $_load(row: u32, quad: u32) -> $_Loaded { return $_quad(row, quad); }
fn $_widen(loaded: $_Loaded) -> vec4f { return loaded; }
#end
#end
