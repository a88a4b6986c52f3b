//! Weights from one safetensors file or from shards, as f32.

use crate::source::Source;
use anyhow::{Context, Result, bail, ensure};
use attnscope::half::{bf16, f16};
use attnscope::ndarray::{Array, Dimension, IntoDimension};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

#[derive(Default)]
pub struct Checkpoint {
    tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Checkpoint {
    pub fn read(source: &Source) -> Result<Self> {
        let mut checkpoint = Self::default();
        for path in files(source)? {
            checkpoint.add(&path).with_context(|| format!("cannot load {}", path.display()))?;
        }
        Ok(checkpoint)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let bytes = std::fs::read(path)?;
        for (name, view) in SafeTensors::deserialize(&bytes)?.iter() {
            self.tensors.insert(name.into(), (view.shape().to_vec(), widen(name, &view)?));
        }
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn take<S: IntoDimension>(&mut self, name: &str, shape: S) -> Result<Array<f32, S::Dim>> {
        let shape = shape.into_dimension();
        let (found, values) =
            self.tensors.remove(name).with_context(|| format!("the weights have no {name}"))?;
        let implied = shape.as_array_view().to_vec();
        ensure!(
            found == implied,
            "{name} has shape {found:?}, but config.json implies {implied:?}"
        );
        Ok(Array::from_shape_vec(shape, values)?)
    }

    /// A weight that nothing took belongs to a part of the model that would be left out.
    pub fn finish(self) -> Result<()> {
        // Old checkpoints hold the frequencies, which config.json gives too.
        match self.tensors.keys().find(|name| !name.ends_with("rotary_emb.inv_freq")) {
            Some(name) => bail!("the weights have {name}, which config.json has no place for"),
            None => Ok(()),
        }
    }
}

fn files(source: &Source) -> Result<Vec<PathBuf>> {
    let no_single_file = match source.file("model.safetensors") {
        Ok(path) => return Ok(vec![path]),
        Err(error) => error,
    };
    let index = source.file("model.safetensors.index.json").map_err(|_| no_single_file)?;
    let index: Index = crate::text::read_json(&index)?;
    let shards: BTreeSet<_> = index.weight_map.into_values().collect();
    shards.iter().map(|shard| source.file(shard)).collect()
}

fn widen(name: &str, view: &TensorView<'_>) -> Result<Vec<f32>> {
    let (pairs, fours) = (view.data().as_chunks::<2>().0, view.data().as_chunks::<4>().0);
    Ok(match view.dtype() {
        Dtype::F32 => fours.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
        Dtype::F16 => pairs.iter().map(|&bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
        Dtype::BF16 => pairs.iter().map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
        other => bail!("{name} is {other:?}: expected F32, F16 or BF16"),
    })
}
