//! Launches the kernels on cooperative matrices: `shaders/matrix.wgsl`, and the two that make its
//! weights again, `matrix_columns.wgsl` and `matrix_backward.wgsl`.

mod tile;

use super::backward::Side;
use super::hardware::MatrixType;
use super::{Division, Hardware, Launcher, columns, has_few_rows, prefill};
use crate::DType;
use crate::gpu::shader::source;
use crate::spec::Problem;
use tile::{Summed, Vectors};

/// Past these, the matrices that a thread holds no longer fit its registers.
const MOST_FEATURES: usize = 256;
const MOST_FEATURES_WITH_GRADIENTS: usize = 128;

/// The matrices that all the passes of one call use.
#[derive(Clone, Copy, Debug)]
pub struct Matrices {
    size: usize,
    /// f16 or f32.
    pub element: DType,
    /// Whether the tensors are bf16, and scaled into f16's range.
    is_scaled: bool,
    /// Whether the queries are f32, as a cache's rotated ones are, and each is held as two in f16.
    splits_queries: bool,
}

/// With the largest tile that fits; `tile_rows` may name its height.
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
    if !is_offered || would_round || head_dim.max(value_dim) > MOST_FEATURES {
        return None;
    }
    if !matrices.fit_later_passes(hardware, problem) {
        return None;
    }

    let summed = if value_dim > 0 { Summed::Second } else { Summed::Nothing };
    let vectors = Vectors { by_key: false, first: head_dim, second: value_dim, summed };
    let rows = tile_rows.or(has_few_rows(problem).then_some(16));
    let mut launcher = matrices.launcher(hardware, source!("matrix"), vectors, rows)?;
    if matrices.is_scaled {
        let fallback = prefill::launcher(hardware, problem, None)?;
        launcher.most_keys = launcher.most_keys.min(fallback.most_keys);
        launcher.fallback = Some(Box::new(fallback));
    }
    Some(launcher)
}

impl Matrices {
    /// Later passes need the very same logits, so the forward pass may use matrices only if they can.
    fn fit_later_passes(self, hardware: &Hardware, problem: &Problem) -> bool {
        let Problem { head_dim, value_dim, .. } = *problem;
        let fits = |by_key| {
            let side = Side { by_key, head_dim, value_dim, has_temperature: false };
            head_dim.max(value_dim) <= MOST_FEATURES_WITH_GRADIENTS
                && self.backward(hardware, side).is_some()
        };
        (!problem.needs_gradients() || (fits(false) && fits(true)))
            && (problem.stats().per_key().is_empty() || self.columns(hardware, problem).is_some())
    }

    pub fn columns(self, hardware: &Hardware, problem: &Problem) -> Option<Launcher> {
        let vectors =
            Vectors { by_key: true, first: problem.head_dim, second: 0, summed: Summed::Nothing };
        let launcher = self.launcher(hardware, source!("matrix_columns"), vectors, None)?;
        let Division::Tiles { rows: keys, .. } = launcher.division else { return None };
        let fallback = self.is_scaled.then(|| Box::new(columns::portable(hardware, problem)));
        Some(Launcher { division: Division::Columns { keys }, fallback, ..launcher })
    }

    /// A launcher for each gradient of the side.
    pub fn backward(self, hardware: &Hardware, side: Side) -> Option<Vec<Launcher>> {
        let Side { by_key, head_dim: first, value_dim: second, .. } = side;
        let of_values = (by_key && second > 0).then_some(Summed::Second);
        let launcher = |summed| {
            let vectors = Vectors { by_key, first, second, summed };
            let launcher = self.launcher(hardware, source!("matrix_backward"), vectors, None)?;
            Some(side.with_sums(launcher))
        };
        [Summed::First].into_iter().chain(of_values).map(launcher).collect()
    }
}
