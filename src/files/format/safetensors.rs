//! The safetensors format. Only the header and the tensors that are asked for are read.

use super::raw_tensor::{Header, RawTensor, Scalar};
use super::{Archive, write_elements};
use crate::front_end::{Context, Error, Result, bail, ensure};
use crate::{DType, Tensor};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::io::{BufReader, Read, Seek, SeekFrom, Write};

/// The bytes that hold the header's length.
pub const PREAMBLE: usize = 8;
/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

pub struct Safetensors<R> {
    reader: R,
    metadata: Metadata,
    names: Vec<String>,
    data_start: u64,
}

impl<R: Read + Seek> Safetensors<R> {
    pub fn open(mut reader: R) -> Result<Self> {
        let file_len = reader.seek(SeekFrom::End(0))?;
        reader.rewind()?;
        let mut preamble = [0; PREAMBLE];
        reader.read_exact(&mut preamble)?;
        let header_len = u64::from_le_bytes(preamble);
        let data_start = header_len.saturating_add(PREAMBLE as u64);
        ensure!(
            header_len <= LONGEST_HEADER && data_start <= file_len,
            "truncated or damaged: its header claims to be {header_len} bytes long, in a file of {file_len}"
        );
        let metadata: Metadata =
            serde_json::from_reader(BufReader::new(reader.by_ref().take(header_len)))
                .map_err(Error::input)
                .context("the safetensors header is damaged")?;
        let (needed, found) = (metadata.data_len() as u64, file_len - data_start);
        ensure!(
            needed == found,
            "truncated or damaged: its tensors take {needed} bytes, but there are {found}"
        );
        let mut names = metadata.offset_keys();
        names.sort_unstable();
        Ok(Self { reader, metadata, names, data_start })
    }
}

impl<R: Read + Seek + Send> Archive for Safetensors<R> {
    fn names(&self) -> Vec<String> {
        self.names.clone()
    }

    fn metadata(&self) -> Option<&HashMap<String, String>> {
        self.metadata.metadata().as_ref()
    }

    fn read(&mut self, index: usize) -> Result<RawTensor> {
        let info = self.metadata.info(&self.names[index]).expect("the names come from the header");
        let integer = |signed| Scalar::Integer { signed, size: info.dtype.bitsize() / 8 };
        let scalar = match info.dtype {
            Dtype::BOOL => Scalar::Bool,
            Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => integer(true),
            Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => integer(false),
            Dtype::F8_E4M3 => Scalar::FP8,
            Dtype::F16 => Scalar::F16,
            Dtype::BF16 => Scalar::BF16,
            Dtype::F32 => Scalar::F32,
            Dtype::F64 => Scalar::F64,
            other => bail!(
                "found type {other}, expected bool, an integer, a float of 16 to 64 bits, or \
                 F8_E4M3, which is PyTorch's float8_e4m3fn"
            ),
        };
        let (start, end) = info.data_offsets;
        let len = (end - start) as u64;
        self.reader.seek(SeekFrom::Start(self.data_start + start as u64))?;
        let header =
            Header { scalar, shape: info.shape.clone(), big_endian: false, fortran_order: false };
        RawTensor::read(header, self.reader.by_ref().take(len), len)
    }
}

/// The `safetensors` crate would first copy the whole file into memory.
pub fn write(
    mut writer: impl Write,
    tensors: &[(&str, Tensor<'_>)],
    metadata: &BTreeMap<String, String>,
) -> Result<()> {
    // Wider types come first, so that every tensor is aligned.
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    let (mut entries, mut end) = (Vec::new(), 0);
    for (name, tensor) in &tensors {
        let dtype = match tensor.dtype() {
            DType::F16 => Dtype::F16,
            DType::BF16 => Dtype::BF16,
            DType::I32 => Dtype::I32,
            _ => Dtype::F32,
        };
        let (start, shape) = (end, tensor.shape().to_vec());
        end += shape.iter().product::<usize>() * tensor.dtype().size();
        entries.push((name.to_string(), TensorInfo { dtype, shape, data_offsets: (start, end) }));
    }
    let entries = Metadata::new(None, entries).map_err(Error::input)?;
    let mut fields = serde_json::to_value(entries).map_err(Error::input)?;
    // The crate would write these in another order each time.
    if !metadata.is_empty() {
        fields["__metadata__"] = serde_json::json!(metadata);
    }
    let mut header = fields.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(PREAMBLE), b' ');
    writer.write_all(&(header.len() as u64).to_le_bytes())?;
    writer.write_all(&header)?;
    tensors.iter().try_for_each(|(_, tensor)| write_elements(&mut writer, tensor))
}
