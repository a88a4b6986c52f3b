//! `files::save_cache` and `files::load_cache`, on sound and on damaged files.

use crate::sandbox::{Sandbox, assert_mentions};
use attnscope::files::{load_cache, save_cache};
use attnscope::ndarray::Array3;
use attnscope::{Attention, CacheConfig, CacheType, DType, Inputs, Reference, Rope, Stream};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use std::collections::BTreeMap;
use std::fs;

const STORED: &[u8] = include_bytes!("../data/cache_v1.safetensors");

/// What a file holds, to be changed and written again as `docs/files.md` says.
struct Contents {
    metadata: BTreeMap<String, String>,
    tensors: BTreeMap<String, (Vec<usize>, Vec<u8>)>,
}

impl Contents {
    fn stored() -> Self {
        let (_, header) = SafeTensors::read_metadata(STORED).unwrap();
        let views = SafeTensors::deserialize(STORED).unwrap().tensors().into_iter();
        Self {
            metadata: header.metadata().clone().unwrap().into_iter().collect(),
            tensors: views.map(|(name, x)| (name, (x.shape().into(), x.data().into()))).collect(),
        }
    }

    /// With a checksum that matches.
    fn into_file(mut self) -> Vec<u8> {
        self.metadata.remove("checksum");
        let lines = self.metadata.iter().map(|(key, value)| format!("{key}={value}\n"));
        let mut summed = String::from_iter(lines).into_bytes();
        self.tensors.values().for_each(|(_, bytes)| summed.extend(bytes));
        self.metadata.insert("checksum".into(), format!("{:08x}", crc32fast::hash(&summed)));
        let views = self.tensors.iter().map(|(name, (shape, bytes))| {
            (name, TensorView::new(Dtype::I32, shape.clone(), bytes).unwrap())
        });
        safetensors::serialize(views, Some(self.metadata.into_iter().collect())).unwrap()
    }
}

#[track_caller]
fn error_for(sandbox: &Sandbox, file: &[u8]) -> String {
    fs::write(sandbox.path("cache.safetensors"), file).unwrap();
    let error = load_cache(sandbox.path("cache.safetensors")).expect_err("a damaged file opened");
    assert_mentions(&error.to_string(), &["cannot read the cache", "cache.safetensors"]);
    error.to_string()
}

#[test]
fn layers_of_different_policies_come_back_in_order_and_bit_for_bit() {
    let sandbox = Sandbox::new();
    let rope = Rope::from_frequencies(vec![0.1 + 0.2, 1e-300]).adjacent_pairs();
    // Over ten, so that the order of their names is not their own.
    let layers = Vec::from_iter((0..12).map(|layer| {
        let config = CacheConfig::new(DType::F32, 2, 6);
        let config = match layer % 3 {
            0 => config.cache_type(CacheType::BF16),
            1 => config.window(2).keep_first(1).margin(2).rope(rope.clone()),
            _ => config.window(1).keep_heavy(3).cache_type(CacheType::Q4),
        };
        let x =
            Array3::from_shape_fn((2, layer, 6), |(a, b, c)| ((a + 3 * b + 7 * c) as f32).sin());
        let mut stream = Stream::new(&Reference, &config).unwrap();
        stream.push(&Attention::new(), &Inputs::new(&x, &x, &x)).unwrap();
        stream.save(0).unwrap()
    }));
    let path = sandbox.path("cache.safetensors");
    save_cache(&path, &layers).unwrap();
    assert_eq!(load_cache(&path).unwrap(), layers);

    let before = fs::read(&path).unwrap();
    assert_mentions(&save_cache(&path, &[]).unwrap_err().to_string(), &["no sequence"]);
    assert_eq!((fs::read(&path).unwrap(), sandbox.files().len()), (before.clone(), 1));
    save_cache(&path, &layers).unwrap();
    assert_eq!(fs::read(&path).unwrap(), before);
}

#[test]
fn a_file_cut_anywhere_or_with_any_bit_flipped_is_an_error() {
    let sandbox = Sandbox::new();
    for at in 0..STORED.len() {
        error_for(&sandbox, &STORED[..at]);
        for bit in 0..8 {
            let mut file = STORED.to_vec();
            file[at] ^= 1 << bit;
            let error = error_for(&sandbox, &file);
            assert!(at < STORED.len() - 100 || error.contains("checksum"), "{error}");
        }
    }
    assert_mentions(&error_for(&sandbox, &STORED[..STORED.len() - 4]), &["truncated"]);
}

#[test]
fn a_file_that_matches_its_checksum_must_still_make_sense() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("copy.safetensors"), Contents::stored().into_file()).unwrap();
    assert_eq!(load_cache(sandbox.path("copy.safetensors")).unwrap()[1].tokens(), 8);

    for (key, value, phrase) in [
        ("attnscope.cache_format", Some("2"), "format version is \"2\""),
        ("attnscope.cache_format", None, "not a saved cache"),
        ("sequences", Some("18446744073709551615"), "4 tensors for"),
        ("1.head_dim", None, "no `1.head_dim`"),
        ("1.head_dim", Some("64"), "sequence 1: `key_rows` has the shape"),
        ("0.value_dim", Some("0"), "`value_dim`"),
        ("0.kv_heads", Some("-1"), "`0.kv_heads` cannot be \"-1\""),
        ("0.cache_type", Some("q2"), "`0.cache_type`"),
        ("0.window", Some("18446744073709551615"), "`window`"),
        ("0.window", Some("3"), "cannot have evicted 5 of 8"),
        ("0.evicted", Some("9"), "cannot have evicted 9 of 8"),
        ("0.tokens", Some("9"), "cannot have evicted 5 of 9"),
        ("0.tokens", Some("18446744073709551615"), "cannot have had"),
        ("0.rope_frequencies", Some("1,NaN"), "a frequency of NaN"),
        ("0.rope_frequencies", None, "no `0.rope_frequencies`"),
        ("0.rope_score_factor", Some("inf"), "`0.rope_score_factor`"),
    ] {
        let mut contents = Contents::stored();
        contents.metadata.remove(key);
        contents.metadata.extend(value.map(|value| (key.into(), value.into())));
        assert_mentions(&error_for(&sandbox, &contents.into_file()), &[phrase]);
    }
    // A key's row is 8 words of numbers, 1 of scales, 2 for its token, and then its weight.
    for (slot, word, bits, phrase) in [
        (0, 9, 1, "slot 0 of head 0 cannot hold token 1"),
        (1, 9, 7, "slot 1 of head 0 cannot hold token 7"),
        (2, 10, 1, "slot 2 of head 0 cannot hold token 4294967303"),
        (1, 11, (-1f32).to_bits(), "a weight of -1"),
    ] {
        let mut contents = Contents::stored();
        let (_, bytes) = contents.tensors.get_mut("0.key_rows").unwrap();
        bytes.as_chunks_mut().0[13 * slot + word] = bits.to_le_bytes();
        assert_mentions(&error_for(&sandbox, &contents.into_file()), &[phrase]);
    }
}
