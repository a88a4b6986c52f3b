//! The gradients of the tensors that many rows share.

use super::row_gradient::RowGradient;
use super::tables;
use crate::cpu::memory::Table;
use crate::error::{Result, try_filled};
use crate::spec::{DType, Layout, Problem};

/// `d_sink` and `d_temperature`, if the call gives them.
pub fn compute(problem: &Problem, all_rows: &[RowGradient]) -> Result<Vec<Table>> {
    let mut tables = tables(problem, &["d_sink", "d_temperature"])?;
    let row_shape = [&problem.batch_shape[..], &[problem.heads, problem.queries]].concat();
    for table in &mut tables {
        table.fill_now();
        let is_sink = table.name == "d_sink";
        let shape = if is_sink { vec![problem.heads, 1] } else { table.shape().to_vec() };
        let strides = Layout::new(DType::F32, &shape).broadcast_strides(row_shape.len());
        let mut sums = try_filled(table.name, table.as_floats().len(), 0.0f64)?;
        for (row, shares) in all_rows.iter().enumerate() {
            let axes = row_shape.iter().zip(&strides).rev();
            let (at, _) = axes.fold((0, row), |(at, rest), (len, &stride)| {
                (at + rest % len * stride as usize, rest / len)
            });
            sums[at] += f64::from(if is_sink { shares.of_sink } else { shares.of_temperature });
        }
        table.as_floats_mut().iter_mut().zip(sums).for_each(|(to, sum)| *to = sum as f32);
    }
    Ok(tables)
}
