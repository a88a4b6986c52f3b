//! NumPy's format for one array.
//!
//! npyz's reader allocates whatever a header asks for and overflows on a lying shape, so only its
//! type strings and its writer are used.

use super::raw_tensor::{Header, RawTensor, Scalar};
use super::{Archive, write_elements};
use crate::front_end::{Context, Result, bail, ensure};
use crate::{DType, Tensor};
use npyz::{Endianness, TypeChar, TypeStr, WriteOptions, WriterBuilder};
use py_literal::Value;
use std::fs::File;
use std::io::{ErrorKind, Read, Seek, Write};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit.
const LONGEST_HEADER: u64 = 10_000;

/// A `.npy` file under the name that the user gave it.
pub struct Npy {
    pub name: String,
    pub file: File,
}

impl Archive for Npy {
    fn names(&self) -> Vec<String> {
        vec![self.name.clone()]
    }

    fn read(&mut self, _: usize) -> Result<RawTensor> {
        self.file.rewind()?;
        read(&self.file, self.file.metadata()?.len())
    }
}

/// Refuses a file that no name would make usable, such as a pickled dict.
pub fn check_header(mut file: &File) -> Result<()> {
    file.rewind()?;
    parse_header(&read_header_text(&mut file)?).map(drop)
}

/// Reads the array that makes up all `len` bytes of `reader`.
pub fn read(reader: impl Read, len: u64) -> Result<RawTensor> {
    // It only counts: what is left of the limit says how long the header was.
    let mut reader = reader.take(u64::MAX);
    let header = parse_header(&read_header_text(&mut reader)?)?;
    let available = len.saturating_sub(u64::MAX - reader.limit());
    RawTensor::read(header, reader, available)
}

fn read_header_text(reader: &mut impl Read) -> Result<String> {
    let mut fill = |bytes: &mut [u8]| match reader.read_exact(bytes) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            bail!("the .npy header is truncated")
        }
        filled => filled.context("cannot read the .npy header"),
    };
    let (mut start, mut length) = ([0; 8], [0; 8]);
    fill(&mut start)?;
    match start.strip_prefix(MAGIC).context("not a .npy array")? {
        [1, _] => fill(&mut length[..2])?,
        [2 | 3, _] => fill(&mut length[..4])?,
        version => bail!("unknown .npy version {version:?}"),
    }
    let length = u64::from_le_bytes(length);
    ensure!(
        length <= LONGEST_HEADER,
        "the .npy header is damaged: it claims to be {length} bytes long"
    );
    let mut text = vec![0; length as usize];
    fill(&mut text)?;
    Ok(String::from_utf8_lossy(&text).into())
}

fn parse_header(text: &str) -> Result<Header> {
    // A plain array's header has one dict and one tuple. Deep nesting would stall the parser.
    ensure!(
        text.matches(['{', '(', '[']).count() <= 2,
        "found records or a damaged header, expected a plain array of numbers"
    );
    let (descr, fortran_order, shape) = fields(text).context("the .npy header is damaged")?;
    let numpy_type =
        descr.parse::<TypeStr>().ok().with_context(|| format!("unknown type '{descr}'"))?;
    let scalar = match (numpy_type.type_char(), numpy_type.size_field()) {
        (TypeChar::Bool, 1) => Scalar::Bool,
        (kind @ (TypeChar::Int | TypeChar::Uint), size @ (1 | 2 | 4 | 8)) => {
            Scalar::Integer { signed: kind == TypeChar::Int, size: size as usize }
        }
        (TypeChar::Float, 2) => Scalar::F16,
        (TypeChar::Float, 4) => Scalar::F32,
        (TypeChar::Float, 8) => Scalar::F64,
        (TypeChar::Object, _) => bail!(
            "found pickled Python objects, which are never loaded. Save plain arrays, as in \
             np.savez('qkv.npz', q=q, k=k, v=v)"
        ),
        (TypeChar::RawData, 2) => {
            bail!(
                "found raw type '{descr}', which does not say what its bits mean. If it is bf16, \
                 save it as .safetensors, or as x.astype(np.float32), which loses nothing"
            )
        }
        (TypeChar::RawData, 1) => bail!(
            "found raw type '{descr}', which does not say what its bits mean. If it is fp8, save \
             it as .safetensors"
        ),
        _ => bail!("found type '{descr}', expected bool, an integer, or a float of 16 to 64 bits"),
    };
    Ok(Header {
        scalar,
        shape,
        fortran_order,
        big_endian: numpy_type.endianness() == Endianness::Big,
    })
}

fn fields(text: &str) -> Option<(String, bool, Vec<usize>)> {
    // Python 2 wrote a shape as (2L, 3L).
    let header: Value = text.trim().replace("L,", ",").replace("L)", ")").parse().ok()?;
    let field = |name: &str| {
        let is_named = |key: &Value| key.as_string().is_some_and(|key| key == name);
        header.as_dict()?.iter().find_map(|(key, value)| is_named(key).then_some(value))
    };
    let shape = field("shape")?.as_tuple()?.iter().map(|len| len.as_integer()?.try_into().ok());
    Some((
        field("descr")?.as_string()?.clone(),
        field("fortran_order")?.as_boolean()?,
        shape.collect::<Option<_>>()?,
    ))
}

pub fn type_string(dtype: DType) -> Result<&'static str> {
    Ok(match dtype {
        DType::F32 => "<f4",
        DType::F16 => "<f2",
        DType::I32 => "<i4",
        other => bail!("NumPy has no {other} type, so write a .safetensors file"),
    })
}

pub fn write(writer: impl Write, tensor: &Tensor<'_>) -> Result<()> {
    let dtype =
        npyz::DType::Plain(type_string(tensor.dtype())?.parse().expect("NumPy has the type"));
    let shape: Vec<_> = tensor.shape().iter().map(|&len| len as u64).collect();
    let options = WriteOptions::new_header_only().dtype(dtype).shape(&shape);
    write_elements(options.writer(writer).write_header_only()?, tensor)
}
