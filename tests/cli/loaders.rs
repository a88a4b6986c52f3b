//! Properties of the loaders, on files built here from the formats' descriptions.

use crate::process::{attnscope, exits};
use crate::sandbox::Sandbox;
use crate::saved_files::saved;
use attnscope::half::{bf16, f16};
use attnscope::ndarray::ArrayD;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::json;
use std::fs;
use std::io::{Cursor, Write};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

const FLOATS: [&str; 4] = ["F16", "BF16", "F32", "F64"];
const INTEGERS: [&str; 8] = ["I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"];

pub fn npy(version: u8, descr: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header =
        format!("{{'descr': '{descr}', 'fortran_order': {fortran_order}, 'shape': ({shape}), }}\n");
    let length = (header.len() as u32).to_le_bytes();
    let length = &length[..if version == 1 { 2 } else { 4 }];
    [b"\x93NUMPY", &[version, 0][..], length, header.as_bytes(), data].concat()
}

pub fn npz(name: &str, npy: &[u8], options: SimpleFileOptions) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    zip.start_file(format!("{name}.npy"), options).unwrap();
    zip.write_all(npy).unwrap();
    zip.finish().unwrap().into_inner()
}

pub fn safetensors(name: &str, dtype: &str, shape: &[usize], end: usize, data: &[u8]) -> Vec<u8> {
    let header = json!({name: {"dtype": dtype, "shape": shape, "data_offsets": [0, end]}});
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// Little-endian.
fn element(dtype: &str, value: f64) -> Vec<u8> {
    match dtype {
        "F16" => f16::from_f64(value).to_le_bytes().into(),
        "BF16" => bf16::from_f64(value).to_le_bytes().into(),
        "F32" => (value as f32).to_le_bytes().into(),
        "F64" => value.to_le_bytes().into(),
        "BOOL" => vec![value as u8],
        _ => (value as i64).to_le_bytes()[..dtype[1..].parse::<usize>().unwrap() / 8].into(),
    }
}

#[derive(Clone, Debug)]
struct Style {
    container: &'static str,
    version: u8,
    big_endian: bool,
    fortran_order: bool,
    zip64: bool,
    python_2: bool,
}

fn style() -> impl Strategy<Value = Style> {
    let container = select(&["npy", "stored", "deflated", "safetensors"][..]);
    (container, 1..=3u8, any::<[bool; 4]>()).prop_map(
        |(container, version, [big_endian, fortran_order, zip64, python_2])| Style {
            container,
            version,
            big_endian,
            fortran_order,
            zip64,
            python_2: python_2 && version < 3,
        },
    )
}

impl Style {
    /// Returns the argument that names the file.
    fn save(&self, sandbox: &Sandbox, name: &str, dtype: &str, array: &ArrayD<f64>) -> String {
        let bytes = if self.container == "safetensors" || dtype == "BF16" {
            let data: Vec<_> = array.iter().flat_map(|&x| element(dtype, x)).collect();
            safetensors(name, dtype, array.shape(), data.len(), &data)
        } else if self.container == "npy" {
            fs::write(sandbox.path(name), self.npy(dtype, array)).unwrap();
            return format!("{name}={name}");
        } else {
            let method = match self.container {
                "stored" => CompressionMethod::Stored,
                _ => CompressionMethod::Deflated,
            };
            let options = SimpleFileOptions::default().compression_method(method);
            npz(name, &self.npy(dtype, array), options.large_file(self.zip64))
        };
        fs::write(sandbox.path(name), bytes).unwrap();
        name.into()
    }

    fn npy(&self, dtype: &str, array: &ArrayD<f64>) -> Vec<u8> {
        let (walked, fortran_order) =
            if self.fortran_order { (array.t(), "True") } else { (array.view(), "False") };
        let size = element(dtype, 0.0).len();
        let mut data: Vec<_> = walked.iter().flat_map(|&x| element(dtype, x)).collect();
        if self.big_endian {
            data.chunks_mut(size).for_each(<[u8]>::reverse);
        }
        let order = match (size, self.big_endian) {
            (1, _) => '|',
            (_, true) => '>',
            (_, false) => '<',
        };
        let descr = format!("{order}{}{size}", dtype[..1].to_lowercase());
        let suffix = if self.python_2 { "L" } else { "" };
        let shape: String = array.shape().iter().map(|len| format!("{len}{suffix}, ")).collect();
        npy(self.version, &descr, fortran_order, &shape, &data)
    }
}

/// Of rank 2 to 4, with whole numbers that every float type holds exactly.
fn array(values: std::ops::Range<i8>) -> impl Strategy<Value = ArrayD<f64>> {
    prop::collection::vec(1..4usize, 2..=4).prop_flat_map(move |shape| {
        prop::collection::vec(values.clone().prop_map(f64::from), shape.iter().product::<usize>())
            .prop_map(move |values| ArrayD::from_shape_vec(&shape[..], values).unwrap())
    })
}

fn config(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(config(96))]

    /// With a window of one key, `out` is `v`.
    #[test]
    fn floats_survive_every_style(style in style(), dtype in select(&FLOATS[..]), v in array(-99..99)) {
        let sandbox = Sandbox::new();
        let files = ["q", "k", "v"].map(|name| style.save(&sandbox, name, dtype, &v));
        let line = "run --causal --window 1 --backend reference --out out.safetensors";
        exits(0, attnscope(&sandbox, line).args(files));
        sandbox.load("out.safetensors")["out"].assert_is(v.shape(), v.as_slice().unwrap(), 0.0);
    }

    #[test]
    fn masks_and_lengths_survive_every_style(
        style in style(),
        mask_type in select([&INTEGERS[..], &["BOOL"]].concat()),
        length_type in select(&INTEGERS[..]),
        mask in array(0..2),
        length in any::<Index>(),
    ) {
        let sandbox = Sandbox::new();
        let keys = *mask.shape().last().unwrap();
        let length = length.index(keys) + 1;
        let sequences = if mask.ndim() == 4 { mask.shape()[0] } else { 1 };
        let lengths = ArrayD::from_elem(vec![sequences], length as f64);
        let files = [
            style.save(&sandbox, "scores", "F32", &ArrayD::zeros(mask.shape())),
            style.save(&sandbox, "mask", mask_type, &mask),
            style.save(&sandbox, "key_lengths", length_type, &lengths),
        ];
        exits(0, attnscope(&sandbox, "softmax --backend reference --out out.npz").args(files));
        let weights = &sandbox.load("out.npz")["weights"].values;
        prop_assert_eq!(weights.len(), mask.len());
        for (index, (&weight, &allowed)) in weights.iter().zip(&mask).enumerate() {
            prop_assert_eq!(weight > 0.0, allowed == 1.0 && index % keys < length);
        }
    }
}

/// A whole file, and a command that reads it as `damaged`.
fn whole_file() -> impl Strategy<Value = (Vec<u8>, &'static str)> {
    let real = |name| (fs::read(saved(name)).unwrap(), "run damaged --backend reference");
    let scores = |version| {
        (npy(version, "<f4", "False", "2, 3", &[0; 24]), "softmax damaged --backend reference")
    };
    let [stored, zip64, torch] =
        ["same/clean.npz", "same/zip64.npz", "same/torch.safetensors"].map(real);
    select(vec![stored, zip64, torch, scores(1), scores(2)])
}

proptest! {
    #![proptest_config(config(192))]

    #[test]
    fn a_truncated_file_is_refused_by_name((bytes, line) in whole_file(), kept in any::<Index>()) {
        let sandbox = Sandbox::new();
        fs::write(sandbox.path("damaged"), &bytes[..kept.index(bytes.len())]).unwrap();
        let stderr = sandbox.exits(2, line).stderr;
        let is_named = stderr.starts_with("error: damaged: ") || stderr.contains(" in damaged: ");
        prop_assert!(is_named, "{}", stderr);
    }

    /// A change may leave a good file, as one in the data does.
    #[test]
    fn changed_bytes_never_crash(
        (mut bytes, line) in whole_file(),
        changes in prop::collection::vec(
            (any::<Index>(), prop_oneof![any::<u8>(), b'0'..=b'9', Just(0), Just(255)]),
            1..4,
        ),
    ) {
        changes.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
        let sandbox = Sandbox::new();
        fs::write(sandbox.path("damaged"), bytes).unwrap();
        let output = attnscope(&sandbox, line).output().unwrap();
        prop_assert!(matches!(output.status.code(), Some(0 | 2)), "{:?}", output);
    }
}
