//! The known problems. Each is small, and no length in it is a multiple of a tile.

use crate::error::Result;
use crate::gpu::device::{MatrixPass, Trial};
use crate::gpu::kernels::Kernel;
use crate::spec::{Attention, DType, Inputs, Mask, Stats, Tensor};
use ndarray::{Array3, s};
use wgpu::Features;

const QUERIES: usize = 37;
const KEYS: usize = 150;

pub fn of(trial: Trial, is_software: bool) -> Result<(Kernel, Attention, Inputs<Tensor<'static>>)> {
    let attention = Attention::new().mask(Mask::causal()).stats(Stats::ENTROPY | Stats::LSE);
    Ok(match trial {
        Trial::Feature(Features::SUBGROUP) => {
            // Rows long enough to span several subgroups of any width.
            let scores = wave(0, [1, 3, 4099]).mapv(|x| 4.0 * x);
            ("softmax".parse()?, attention, Inputs::from_scores(scores))
        }
        Trial::Feature(_) => {
            let kernel = if is_software { "rows/1" } else { "decode" };
            (kernel.parse()?, attention, rising(DType::F16, QUERIES, [4, 4]))
        }
        Trial::Matrices(kernel, dtype, pass) => {
            let mut inputs =
                rising(dtype, if pass == MatrixPass::FewRows { 7 } else { QUERIES }, [24, 20]);
            if pass == MatrixPass::Backward {
                inputs.d_out = Some(Tensor::from(wave(3, [2, QUERIES, 20])).cast(dtype));
            }
            let per_key = if pass == MatrixPass::PerKey { Stats::KEY_MASS } else { Stats::empty() };
            (kernel, attention.stats(Stats::ENTROPY | Stats::LSE | per_key), inputs)
        }
    })
}

/// Logits that rise by about 8 every 64 keys, so that each tile rescales the sums of the last.
fn rising(
    dtype: DType,
    queries: usize,
    [head_dim, value_dim]: [usize; 2],
) -> Inputs<Tensor<'static>> {
    let (mut q, mut k) = (wave(0, [2, queries, head_dim]), wave(1, [1, KEYS, head_dim]));
    q.slice_mut(s![.., .., 0]).fill((head_dim as f32).sqrt());
    for key in 0..KEYS {
        k[[0, key, 0]] = (key as f32 - KEYS as f32) / 8.0;
    }
    let [q, k, v] = [q, k, wave(2, [1, KEYS, value_dim])].map(|x| Tensor::from(x).cast(dtype));
    Inputs::new(q, k, v)
}

/// Numbers from -1 to 1 that no symmetry relates.
fn wave(seed: usize, shape: [usize; 3]) -> Array3<f32> {
    Array3::from_shape_fn(shape, |(head, token, feature)| {
        let phase = (token * (feature + 7) + feature * feature) % 1009 + 131 * head + 57 * seed;
        (phase as f32).sin()
    })
}
