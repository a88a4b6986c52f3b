//! Launches `shaders/attention/matrix.wgsl`.

use super::prefill;
use crate::gpu::dispatch::{Arguments, Pass};
use crate::gpu::hardware::{Hardware, MatrixType};
use crate::gpu::kernels::backward::matrix_backward;
use crate::gpu::kernels::common::{
    Bf16Scaling, ForwardPass, GradientPass, Matrices, MatrixTile, RowResults, Summed, Vectors,
    has_few_rows,
};
use crate::gpu::kernels::launcher::{Division, Launch, Launcher, Products};
use crate::gpu::kernels::measures::matrix_key_stats;
use crate::gpu::shader::source;
use crate::spec::{DType, KeyPlaces, Problem};

/// Past these, the matrices that a thread holds no longer fit its registers.
const MOST_FEATURES: usize = 256;
const MOST_FEATURES_WITH_GRADIENTS: usize = 128;

#[derive(Debug)]
struct Matrix(MatrixTile);

impl Launch for Matrix {
    fn add_arguments(&self, pass: &Pass<'_>, results: &RowResults, to: &mut Arguments) {
        let scaling = Bf16Scaling::new(pass.call, pass.block);
        to.add(&[&self.0, &ForwardPass::new(pass), &scaling, results]);
    }
}

/// On matrices of this size, with the largest tile that fits; `tile_rows` may name its height.
pub fn launcher(
    hardware: &Hardware,
    problem: &Problem,
    size: usize,
    tile_rows: Option<usize>,
) -> Option<Launcher> {
    let Problem { dtype, head_dim, value_dim, .. } = *problem;
    let element = if dtype == DType::F32 { DType::F32 } else { DType::F16 };
    let splits_queries =
        problem.has_f32_operand && dtype == DType::F16 && problem.backward.is_none();
    let matrices = Matrices { size, element, is_scaled: dtype == DType::BF16, splits_queries };
    // f16 matrices would round any other f32 operand, such as the `d_out` of an f16 call.
    let would_round = element == DType::F16 && problem.has_f32_operand && !splits_queries;
    let is_offered = hardware.matrices.contains(&MatrixType { size, element });
    if !is_offered
        || would_round
        || !problem.has_one_type()
        || head_dim.max(value_dim) > MOST_FEATURES
    {
        return None;
    }
    if !fits_later_passes(hardware, problem, matrices) {
        return None;
    }

    let summed = if value_dim > 0 { Summed::ValueVectors } else { Summed::Nothing };
    let vectors = Vectors { keys_are_outer: false, head_dim, value_dim, summed };
    let tile =
        matrices.tile(hardware, vectors, tile_rows.or(has_few_rows(problem).then_some(16)))?;
    let division = Division::RowTiles { rows: tile.size.tile_rows, keys: tile.size.tile_keys };
    let (threads, most_keys) = (tile.threads(), tile.most_items());
    let mut launcher =
        Launcher::new(Matrix(tile), source!("attention/matrix"), threads, division, most_keys);
    if matrices.is_scaled {
        let fallback = prefill::launcher(hardware, problem, None)?;
        launcher.most_keys = most_keys.min(fallback.most_keys);
        launcher.fallback = Some(Box::new(fallback));
    }
    Some(launcher.with_products(Products::OnMatrices(matrices)))
}

/// Later passes need the very same logits, so the forward pass may use matrices only if they can.
fn fits_later_passes(hardware: &Hardware, problem: &Problem, matrices: Matrices) -> bool {
    let Problem { head_dim, value_dim, .. } = *problem;
    let fits_gradients = |is_dkv| {
        let (has_temperature, has_pair_sums) = (false, false);
        let kind = GradientPass { is_dkv, head_dim, value_dim, has_temperature, has_pair_sums };
        head_dim.max(value_dim) <= MOST_FEATURES_WITH_GRADIENTS
            && matrix_backward::launchers(hardware, matrices, kind).is_some()
    };
    let fits_key_stats = || {
        !matches!(problem.key_places, KeyPlaces::Packed { .. })
            && matrix_key_stats::launcher(hardware, problem, matrices).is_some()
    };
    (!problem.needs_gradients() || (fits_gradients(false) && fits_gradients(true)))
        && (problem.stats().per_key().is_empty() || fits_key_stats())
}
