//! A tensor as a file holds it, and its conversion to the types that the library takes.

use crate::Tensor;
use crate::float8::F8E4M3;
use crate::front_end::{Context, Error, Result, bail, ensure};
use crate::half::{bf16, f16};
use crate::ndarray::{ArrayD, IxDyn, ShapeBuilder};
use std::fmt;
use std::io::Read;

/// No data vouches for the other axes of an empty tensor, yet they set the size of the results.
const LARGEST_EMPTY_SHAPE: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Scalar {
    Bool,
    /// Of 1, 2, 4 or 8 bytes.
    Integer {
        signed: bool,
        size: usize,
    },
    /// E4M3.
    FP8,
    F16,
    BF16,
    F32,
    F64,
}

impl Scalar {
    fn size(self) -> usize {
        match self {
            Self::Bool | Self::FP8 => 1,
            Self::Integer { size, .. } => size,
            Self::F16 | Self::BF16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = match self {
            Self::Bool => return f.write_str("bool"),
            Self::Integer { signed: true, .. } => "i",
            Self::Integer { signed: false, .. } => "u",
            Self::FP8 => "fp",
            Self::BF16 => "bf",
            Self::F16 | Self::F32 | Self::F64 => "f",
        };
        write!(f, "{family}{}", 8 * self.size())
    }
}

/// What a file claims about a tensor.
pub struct Header {
    pub scalar: Scalar,
    pub shape: Vec<usize>,
    pub big_endian: bool,
    pub fortran_order: bool,
}

pub struct RawTensor {
    header: Header,
    /// Little-endian, whatever the file was.
    bytes: Vec<u8>,
}

impl RawTensor {
    /// Reads all of `data`, which by its container's account holds `available` bytes.
    pub fn read(header: Header, data: impl Read, available: u64) -> Result<Self> {
        let Header { scalar, shape, .. } = &header;
        let needed = shape
            .iter()
            .try_fold(scalar.size() as u64, |bytes, &len| bytes.checked_mul(len as u64));
        let needed =
            needed.with_context(|| format!("the header's shape {shape:?} is impossibly large"))?;
        let mismatch = |found| {
            format!(
                "truncated or damaged: {scalar} {shape:?} takes {needed} bytes, but there are {found}"
            )
        };
        ensure!(
            needed >= available,
            "{}. If several arrays were saved to one file, give each its own",
            mismatch(available)
        );
        ensure!(needed == available, "{}", mismatch(available));
        let extent = shape.iter().fold(1, |extent: usize, &len| extent.saturating_mul(len.max(1)));
        ensure!(
            needed > 0 || extent <= LARGEST_EMPTY_SHAPE,
            "the header's shape {shape:?} is too large for a tensor with no elements"
        );

        // The buffer grows as data arrives, since an archive can lie about `available` too. Asking
        // for a byte more reaches the end of a zip entry, where its checksum is verified.
        let mut bytes = Vec::new();
        data.take(needed.saturating_add(1))
            .read_to_end(&mut bytes)
            .context("cannot read the data")?;
        ensure!(needed == bytes.len() as u64, "{}", mismatch(bytes.len() as u64));
        if header.big_endian {
            bytes.chunks_exact_mut(scalar.size()).for_each(<[u8]>::reverse);
        }
        Ok(Self { header, bytes })
    }

    pub fn is_float(&self) -> bool {
        !matches!(self.header.scalar, Scalar::Bool | Scalar::Integer { .. })
    }

    /// Keeps f32, f16 and bf16, and rounds f64 to f32.
    pub fn to_floats(&self) -> Result<Tensor<'static>> {
        Ok(match self.header.scalar {
            Scalar::F16 => self.decode(f16::from_le_bytes)?.into(),
            Scalar::BF16 => self.decode(bf16::from_le_bytes)?.into(),
            Scalar::F32 => self.decode(f32::from_le_bytes)?.into(),
            Scalar::F64 => self.decode(|bytes| f64::from_le_bytes(bytes) as f32)?.into(),
            other => bail!("found {other}, expected f32, f16, bf16 or f64"),
        })
    }

    /// Also takes the 8-bit types, which go with a scale.
    pub fn to_keys_or_values(&self) -> Result<Tensor<'static>> {
        Ok(match self.header.scalar {
            Scalar::FP8 => self.decode(|[bits]| F8E4M3::from_bits(bits))?.into(),
            Scalar::Integer { signed: true, size: 1 } => self.decode(i8::from_le_bytes)?.into(),
            Scalar::Integer { signed: false, size: 1 } => bail!(
                "found u8, which does not say where its zero is or whether it holds fp8. Save it \
                 as i8 or as fp8 (E4M3), with a scale"
            ),
            other @ (Scalar::Bool | Scalar::Integer { .. }) => {
                bail!("found {other}, expected f32, f16, bf16 or f64, or i8 or fp8 with a scale")
            }
            _ => self.to_floats()?,
        })
    }

    /// Also takes integers, which is how NumPy saves `temperature=2`.
    pub fn to_numbers(&self) -> Result<Tensor<'static>> {
        match self.header.scalar {
            Scalar::Integer { signed, .. } => {
                Ok(self.convert_integers(signed, |value| Ok(value as f32))?.into())
            }
            _ => self.to_floats(),
        }
    }

    pub fn to_bias(&self) -> Result<Tensor<'static>> {
        let scalar = self.header.scalar;
        ensure!(
            self.is_float(),
            "found {scalar}, expected floats to add to the scores. If it says which keys are \
             visible, name it `mask`"
        );
        self.to_floats()
    }

    /// The finite values that rounding to f32 makes infinite.
    pub fn overflowing(&self) -> impl Iterator<Item = f64> {
        let bytes = if self.header.scalar == Scalar::F64 { &self.bytes[..] } else { &[] };
        let values = bytes.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes));
        values.filter(|&value| value.is_finite() && (value as f32).is_infinite())
    }

    pub fn to_mask(&self) -> Result<Tensor<'static>> {
        let visible = match self.header.scalar {
            Scalar::Bool => self.decode(|[byte]| byte != 0)?,
            Scalar::Integer { signed, .. } => self.convert_integers(signed, |value| {
                ensure!(
                    matches!(value, 0 | 1),
                    "found {value}, expected 1 for visible and 0 for hidden"
                );
                Ok(value == 1)
            })?,
            float => bail!(
                "found {float}, and in a float mask 0 could mean hidden or visible. Save it as bool, \
                 with true for visible, or name it `bias` if it is added to the scores"
            ),
        };
        Ok(visible.into())
    }

    /// Lengths or starts, of which an error calls each `what`.
    pub fn to_counts(&self, what: &str) -> Result<Tensor<'static>> {
        self.to_integers(|value| {
            let count = i32::try_from(value).ok().filter(|&count| count >= 0);
            count.with_context(|| {
                format!("found {value}, expected {what} from 0 to the length of the axis")
            })
        })
    }

    /// An entry that is not in use may hold anything. One past an i32 stays outside every pool.
    pub fn to_page_table(&self) -> Result<Tensor<'static>> {
        self.to_integers(|page| Ok(page.clamp(i32::MIN.into(), i32::MAX.into()) as i32))
    }

    /// The bits of an i32 tensor.
    pub fn to_words(&self) -> Result<ArrayD<u32>> {
        let scalar = self.header.scalar;
        ensure!(
            scalar == Scalar::Integer { signed: true, size: 4 },
            "found {scalar}, expected i32"
        );
        self.decode(u32::from_le_bytes)
    }

    fn to_integers(&self, narrow: impl Fn(i128) -> Result<i32>) -> Result<Tensor<'static>> {
        let Scalar::Integer { signed, .. } = self.header.scalar else {
            bail!("found {}, expected an integer type", self.header.scalar);
        };
        Ok(self.convert_integers(signed, narrow)?.into())
    }

    fn decode<T, const SIZE: usize>(&self, decode: impl Fn([u8; SIZE]) -> T) -> Result<ArrayD<T>> {
        let (elements, mut values) = (self.bytes.as_chunks().0, Vec::new());
        values
            .try_reserve_exact(elements.len())
            .map_err(|error| Error::no_room(format!("out of memory: {error}")))?;
        values.extend(elements.iter().map(|&bytes| decode(bytes)));
        self.arrange(values)
    }

    fn convert_integers<T>(
        &self,
        signed: bool,
        convert: impl Fn(i128) -> Result<T>,
    ) -> Result<ArrayD<T>> {
        let widen = |bytes: &[u8]| {
            let negative = signed && bytes.last().is_some_and(|&top| top >= 0x80);
            bytes.iter().rfold(-i128::from(negative), |high, &byte| high << 8 | i128::from(byte))
        };
        let values = self.bytes.chunks_exact(self.header.scalar.size()).map(widen);
        self.arrange(values.map(convert).collect::<Result<_>>()?)
    }

    fn arrange<T>(&self, values: Vec<T>) -> Result<ArrayD<T>> {
        let Header { shape, fortran_order, .. } = &self.header;
        let array = ArrayD::from_shape_vec(IxDyn(shape).set_f(*fortran_order), values);
        array.ok().with_context(|| format!("the header's shape {shape:?} is impossibly large"))
    }
}
