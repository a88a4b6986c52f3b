//! The file of a saved cache. `docs/files.md` defines its format.

mod consistency;
mod description;

use super::OutFile;
use super::format::{Archive, open_archive, safetensors};
use crate::front_end::text::{abridge, count};
use crate::front_end::{Context, Error, Result, ensure};
use crate::ndarray::{Array3, ArrayView3, CowArray, Ix3};
use crate::{SavedSequence, Tensor};
use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

const FORMAT_KEY: &str = "attnscope.cache_format";
const FORMAT: &str = "1";
const CHECKSUM_KEY: &str = "checksum";
const COUNT_KEY: &str = "sequences";
const TENSORS: [&str; 2] = ["key_rows", "value_rows"];

type Metadata = BTreeMap<String, String>;

/// Writes one or more sequences, such as those of a batch or one for each layer, to a
/// `.safetensors` file.
///
/// The file appears only once it is complete, so a failure leaves an earlier one as it was. It never
/// replaces a `.npy` file, or one that holds a call's inputs.
///
/// ```
/// use attnscope::{Attention, CacheConfig, Cpu, DType, Inputs, Stream, files, ndarray::Array2};
///
/// let mut stream = Stream::new(&Cpu, &CacheConfig::new(DType::F32, 1, 4).window(2))?;
/// let x = Array2::<f32>::ones((3, 4));
/// stream.push(&Attention::new(), &Inputs::new(&x, &x, &x))?;
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("cache.safetensors");
/// files::save_cache(&path, &[stream.save(0)?])?;
///
/// let saved = files::load_cache(&path)?.remove(0);
/// let mut later = Stream::new(&Cpu, saved.config())?;
/// later.resume(0, &saved)?;
/// assert_eq!(later.tokens(0)?, 3);
/// # Ok::<(), attnscope::front_end::Error>(())
/// ```
pub fn save_cache(path: impl AsRef<Path>, sequences: &[SavedSequence]) -> Result<()> {
    let file = OutFile::for_cache(path, [])?;
    let draft = file.begin()?;
    draft.write_cache(sequences)?;
    draft.commit()
}

/// Reads the sequences that [`save_cache`] wrote, in their order. A damaged file is an error.
///
/// A file does not say how a pool was laid out, so each [`config`](SavedSequence::config) has the
/// default batch, capacity, page size and `tokens_at_once`.
pub fn load_cache(path: impl AsRef<Path>) -> Result<Vec<SavedSequence>> {
    let path = path.as_ref();
    open_archive(path, None, Some(""))
        .and_then(|mut archive| read(&mut *archive))
        .with_context(|| format!("cannot read the cache {}", path.display()))
}

/// Whether it says that it is a saved cache, of any version.
pub(super) fn is_cache(archive: &dyn Archive) -> bool {
    archive.metadata().is_some_and(|metadata| metadata.contains_key(FORMAT_KEY))
}

pub(super) fn write(writer: impl Write, sequences: &[SavedSequence]) -> Result<()> {
    ensure!(!sequences.is_empty(), "there is no sequence to save");
    let mut metadata = Metadata::from([
        (FORMAT_KEY.into(), FORMAT.into()),
        (COUNT_KEY.into(), sequences.len().to_string()),
    ]);
    let mut tensors = BTreeMap::new();
    for (index, sequence) in sequences.iter().enumerate() {
        let described = description::of(sequence)?.into_iter();
        metadata.extend(described.map(|(name, text)| (name_in(index, name), text)));
        for (name, rows) in TENSORS.into_iter().zip(&sequence.rows) {
            tensors.insert(name_in(index, name), rows.as_standard_layout());
        }
    }
    metadata.insert(CHECKSUM_KEY.into(), checksum(&metadata, &tensors));
    let tensors = tensors.iter().map(|(name, rows)| (name.as_str(), as_signed(rows)));
    safetensors::write(writer, &Vec::from_iter(tensors), &metadata)
}

fn read(archive: &mut dyn Archive) -> Result<Vec<SavedSequence>> {
    ensure!(
        is_cache(archive),
        "it is not a saved cache, or it is damaged: its metadata have no `{FORMAT_KEY}`"
    );
    let metadata = Metadata::from_iter(archive.metadata().cloned().unwrap_or_default());
    ensure!(
        metadata[FORMAT_KEY] == FORMAT,
        "its format version is \"{}\", and this version of attnscope reads only \"{FORMAT}\"",
        abridge(&metadata[FORMAT_KEY], description::LONGEST_QUOTE)
    );
    let mut tensors = BTreeMap::new();
    for (index, name) in archive.names().into_iter().enumerate() {
        let words = archive.read(index).and_then(|raw| raw.to_words());
        let rows = words.and_then(|words| {
            words.into_dimensionality().map_err(|_| Error::input("expected three axes"))
        });
        let rows: Array3<u32> = rows.with_context(|| format!("`{name}` is damaged"))?;
        tensors.insert(name, CowArray::from(rows));
    }
    ensure!(
        metadata.get(CHECKSUM_KEY) == Some(&checksum(&metadata, &tensors)),
        "it is damaged: its checksum does not match its contents"
    );
    assemble(&metadata, tensors).context("it is inconsistent")
}

fn assemble(
    metadata: &Metadata,
    mut tensors: BTreeMap<String, CowArray<'_, u32, Ix3>>,
) -> Result<Vec<SavedSequence>> {
    let sequences: usize = description::parse(metadata, COUNT_KEY)?;
    ensure!(
        sequences > 0 && sequences.checked_mul(TENSORS.len()) == Some(tensors.len()),
        "it has {} for {}",
        count(tensors.len(), "tensor", "tensors"),
        count(sequences, "sequence", "sequences")
    );
    let sequence = |index| {
        let (config, extent) = description::read(metadata, index)?;
        let [keys, values] = TENSORS.map(|name| {
            let name = name_in(index, name);
            tensors.remove(&name).with_context(|| format!("there is no `{name}`"))
        });
        let rows = [keys?.into_owned(), values?.into_owned()];
        let sequence = SavedSequence { config, extent, rows };
        consistency::check(&sequence).with_context(|| format!("sequence {index}"))?;
        Ok(sequence)
    };
    (0..sequences).map(sequence).collect()
}

fn name_in(sequence: usize, name: &str) -> String {
    format!("{sequence}.{name}")
}

/// It covers the contents and not the header's bytes, so that any writer of safetensors can copy
/// the file. Names and shapes follow from the metadata, and are checked against them.
fn checksum(metadata: &Metadata, tensors: &BTreeMap<String, CowArray<'_, u32, Ix3>>) -> String {
    let mut crc = crc32fast::Hasher::new();
    for (key, value) in metadata.iter().filter(|(key, _)| *key != CHECKSUM_KEY) {
        crc.update(format!("{key}={value}\n").as_bytes());
    }
    for rows in tensors.values() {
        crc.update(bytemuck::cast_slice(rows.as_slice().expect("row-major")));
    }
    format!("{:08x}", crc.finalize())
}

/// Every reader of safetensors has i32, and not all have u32.
fn as_signed<'a>(rows: &'a CowArray<'_, u32, Ix3>) -> Tensor<'a> {
    let words: &[i32] = bytemuck::cast_slice(rows.as_slice().expect("row-major"));
    ArrayView3::from_shape(rows.dim(), words).expect("it has as many words").into()
}
