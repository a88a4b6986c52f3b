//! Reads and writes tensor files without the binary's own code.

use attnscope::half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::ops::Range;
use std::path::Path;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

const NUMPY_TYPES: [(Dtype, &str); 6] = [
    (Dtype::F64, "<f8"),
    (Dtype::F32, "<f4"),
    (Dtype::F16, "<f2"),
    (Dtype::I64, "<i8"),
    (Dtype::I32, "<i4"),
    (Dtype::BOOL, "|b1"),
];

pub type Tensors = BTreeMap<String, Tensor>;

#[derive(Clone, Debug)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Row-major.
    pub values: Vec<f64>,
}

impl Tensor {
    pub fn new(dtype: Dtype, shape: &[usize], values: impl Into<Vec<f64>>) -> Self {
        Self { dtype, shape: shape.into(), values: values.into() }
    }

    pub fn f32(shape: &[usize], values: impl Into<Vec<f64>>) -> Self {
        Self::new(Dtype::F32, shape, values)
    }

    /// Irregular values from -1 to 1, which are the same on every machine.
    pub fn varied(shape: &[usize], seed: usize) -> Self {
        let value = |at: usize| ((at + seed).pow(2) * 31 + at * 17) % 257;
        let values = (0..shape.iter().product()).map(|at| value(at) as f64 / 128.0 - 1.0);
        Self::f32(shape, Vec::from_iter(values))
    }

    /// A range of one axis.
    pub fn part(&self, axis: usize, range: Range<usize>) -> Self {
        let inner: usize = self.shape[axis + 1..].iter().product();
        let blocks = self.values.chunks(self.shape[axis] * inner);
        let values = blocks.flat_map(|block| &block[range.start * inner..range.end * inner]);
        let mut part = Self::new(self.dtype, &self.shape, Vec::from_iter(values.copied()));
        part.shape[axis] = range.len();
        part
    }

    #[track_caller]
    pub fn assert_is(&self, shape: &[usize], values: &[f64], tolerance: f64) {
        assert_eq!((&self.shape[..], self.values.len()), (shape, values.len()));
        for (&found, &expected) in self.values.iter().zip(values) {
            assert_near(found, expected, tolerance);
        }
    }

    fn to_bytes(&self) -> Vec<u8> {
        let encode = |&x: &f64| match self.dtype {
            Dtype::F64 => x.to_le_bytes().to_vec(),
            Dtype::F32 => (x as f32).to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f64(x).to_le_bytes().to_vec(),
            Dtype::BF16 => bf16::from_f64(x).to_le_bytes().to_vec(),
            Dtype::I64 => (x as i64).to_le_bytes().to_vec(),
            Dtype::I8 => vec![x as i8 as u8],
            // An fp8 value is given as its bits.
            Dtype::BOOL | Dtype::U8 | Dtype::F8_E4M3 | Dtype::F8_E5M2 => vec![x as u8],
            other => panic!("no test writes {other}"),
        };
        self.values.iter().flat_map(encode).collect()
    }

    fn from_bytes(dtype: Dtype, shape: &[usize], bytes: &[u8]) -> Self {
        let decode = |bytes: &[u8]| match dtype {
            Dtype::F64 => f64::from_le_bytes(bytes.try_into().unwrap()),
            Dtype::F32 => f32::from_le_bytes(bytes.try_into().unwrap()).into(),
            Dtype::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).into(),
            Dtype::BF16 => bf16::from_le_bytes(bytes.try_into().unwrap()).into(),
            Dtype::I32 => i32::from_le_bytes(bytes.try_into().unwrap()).into(),
            other => panic!("no test reads {other}"),
        };
        Self::new(dtype, shape, bytes.chunks(dtype.bitsize() / 8).map(decode).collect::<Vec<_>>())
    }

    /// Version 1.0 of the format, as `numpy.save` writes it.
    fn to_npy(&self) -> Vec<u8> {
        let (_, descr) = NUMPY_TYPES.iter().find(|(dtype, _)| *dtype == self.dtype).unwrap();
        let lengths: Vec<_> = self.shape.iter().map(usize::to_string).collect();
        let shape = lengths.join(", ") + if lengths.len() == 1 { "," } else { "" };
        let fields =
            format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape}), }}");
        let header = format!("{fields:117}\n");
        let length = (header.len() as u16).to_le_bytes();
        [b"\x93NUMPY\x01\x00", &length[..], header.as_bytes(), &self.to_bytes()].concat()
    }

    fn from_npy(mut reader: impl Read) -> Self {
        let header = npyz::NpyHeader::from_reader(&mut reader).unwrap();
        assert_eq!(header.order(), npyz::Order::C);
        let descr = header.dtype().descr();
        let (dtype, _) = NUMPY_TYPES.iter().find(|(_, known)| descr.contains(known)).unwrap();
        let shape: Vec<_> = header.shape().iter().map(|&len| len as usize).collect();
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).unwrap();
        Self::from_bytes(*dtype, &shape, &bytes)
    }
}

/// A `.npz` file is compressed, and a `.npy` file takes the first tensor.
pub fn save(path: &Path, tensors: &[(&str, Tensor)]) {
    match path.extension().unwrap().to_str().unwrap() {
        "npy" => fs::write(path, tensors[0].1.to_npy()).unwrap(),
        "npz" => {
            let mut zip = ZipWriter::new(File::create(path).unwrap());
            let options =
                SimpleFileOptions::default().compression_method(CompressionMethod::Deflated);
            for (name, tensor) in tensors {
                zip.start_file(format!("{name}.npy"), options).unwrap();
                zip.write_all(&tensor.to_npy()).unwrap();
            }
            zip.finish().unwrap();
        }
        _ => save_with_metadata(path, tensors, &[]),
    }
}

pub fn save_with_metadata(path: &Path, tensors: &[(&str, Tensor)], metadata: &[(&str, &str)]) {
    let data: Vec<_> = tensors.iter().map(|(_, tensor)| tensor.to_bytes()).collect();
    let views = tensors.iter().zip(&data).map(|((name, tensor), bytes)| {
        (name, TensorView::new(tensor.dtype, tensor.shape.clone(), bytes).unwrap())
    });
    let entries = metadata.iter().map(|&(key, value)| (key.into(), value.into()));
    let metadata = (!metadata.is_empty()).then(|| entries.collect());
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, safetensors::serialize(views, metadata).unwrap()).unwrap();
}

pub fn load(path: &Path) -> Tensors {
    if path.extension().unwrap() == "npz" {
        let mut zip = ZipArchive::new(File::open(path).unwrap()).unwrap();
        let indices = 0..zip.len();
        let read = |index| {
            let entry = zip.by_index(index).unwrap();
            let name = str::from_utf8(entry.name_raw()).unwrap().strip_suffix(".npy").unwrap();
            (name.to_owned(), Tensor::from_npy(entry))
        };
        return indices.map(read).collect();
    }
    let bytes = fs::read(path).unwrap();
    let views = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    views.map(|(name, x)| (name, Tensor::from_bytes(x.dtype(), x.shape(), x.data()))).collect()
}

/// A NaN is near nothing.
#[track_caller]
pub fn assert_near(found: f64, expected: f64, tolerance: f64) {
    let near = found == expected || (found - expected).abs() <= tolerance;
    assert!(near, "found {found}, expected {expected} within {tolerance}");
}
