//! Tensors from the repository's safetensors files.

use attnscope::ndarray::ArrayD;
use safetensors::{Dtype, SafeTensors};
use std::path::Path;

/// An f32 or f64 tensor, as f64. `file` is relative to the repository's root.
pub fn read_f64(file: &str, name: &str) -> ArrayD<f64> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let bytes = std::fs::read(root.join(file)).expect(file);
    let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
    let values = match tensor.dtype() {
        Dtype::F64 => bytemuck::pod_collect_to_vec(tensor.data()),
        Dtype::F32 => {
            let narrow: Vec<f32> = bytemuck::pod_collect_to_vec(tensor.data());
            narrow.into_iter().map(f64::from).collect()
        }
        other => panic!("`{name}` of {file} is {other:?}"),
    };
    ArrayD::from_shape_vec(tensor.shape(), values).unwrap()
}

pub fn read_f32(file: &str, name: &str) -> ArrayD<f32> {
    read_f64(file, name).mapv(|x| x as f32)
}
