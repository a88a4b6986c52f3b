//! The backward pass. The dQ pass has a task for each tile of rows, and the dK/dV pass one for each
//! chunk of keys, so that no sum is shared between tasks. With enough heads, one sweep does both.

pub mod broadcasts;
pub mod dkdv;
pub mod dq;
pub mod pair_sums;
mod row_gradient;
pub mod sweep;
mod tile;

pub use row_gradient::RowGradient;
pub use tile::BackwardTile;

use crate::cpu::memory::Table;
use crate::error::Result;
use crate::spec::Problem;

/// An [unfilled](Table::unfilled) table for each of these gradients that the call gives.
pub fn tables(problem: &Problem, names: &[&'static str]) -> Result<Vec<Table>> {
    let given = names.iter().filter_map(|&name| Some((name, problem.gradient(name)?.clone())));
    given.map(|(name, layout)| Table::unfilled(name, layout)).collect()
}
