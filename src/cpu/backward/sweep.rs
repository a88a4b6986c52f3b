//! The dQ and dK/dV passes as one, with a task for each KV head of each sequence.
//!
//! That takes five products for each pair in place of seven, but makes fewer tasks. Every sum is added
//! in the order of the two passes, so the choice may depend on the number of threads.

use super::row_gradient::RowGradient;
use super::{dkdv, dq, tables};
use crate::cpu::memory::{Buffer, Table};
use crate::cpu::simd::padded;
use crate::cpu::tiling::{Call, Grid};
use crate::error::Result;

/// With fewer, the threads that end first would wait for longer than the sweep saves.
const TASKS_FOR_A_THREAD: usize = 3;
/// A task keeps the sums of all its queries.
const MOST_SUMS: usize = 1 << 20;
/// A call can stop only between tasks.
const MOST_WORK: f64 = 4e9;

/// What the keys give each row's temperature.
const OF_TEMPERATURES: &str = "of_temperatures";

pub fn suits(call: &Call<'_>) -> bool {
    let (problem, threads) = (call.problem, rayon::current_num_threads());
    let tasks = problem.batch() * problem.kv_heads;
    problem.gradient("d_q").is_some()
        && problem.packing.is_none()
        && problem.rows() > 0
        && problem.keys > 0
        && (threads == 1 || tasks >= TASKS_FOR_A_THREAD * threads)
        && (problem.rows() / tasks).saturating_mul(padded(problem.head_dim)) <= MOST_SUMS
        && call.work_over(problem.keys) <= MOST_WORK * tasks as f64
}

/// `d_q`, `d_k` and `d_v`. It also adds what the keys give each row's temperature.
pub fn compute(call: &Call<'_>, all_rows: &mut [RowGradient]) -> Result<Vec<Table>> {
    let problem = call.problem;
    let mut tables = tables(problem, &["d_q", "d_k", "d_v"])?;
    tables.push(Table::of_each_row::<f32>(OF_TEMPERATURES, problem)?);
    let (group, stride) = (problem.group(), padded(problem.head_dim));
    let grid = Grid { rows: 0..1, rows_at_once: 1, ..call.chunks_of(problem.kv_heads) };
    grid.run(&mut tables, |head, parts| {
        parts.each().for_each(|part| match part.name() {
            "d_k" | "d_v" => part.divide(1, problem.keys),
            _ => part.divide(group, problem.queries),
        });
        let mut d_q = Buffer::zeros(group * problem.queries, stride);
        let mut of_temperatures = vec![0.0f64; group * problem.queries];
        for first in (0..problem.keys).step_by(call.chunk_keys()) {
            let (keys, mut k) = (first..problem.keys.min(first + call.chunk_keys()), None);
            let mut sums = dkdv::Sums::new(call, keys.clone());
            sums.add_every_row(all_rows, head, |tile, strip, gradients, of_strip| {
                let first_row = tile.rows[0].query * group;
                let k = k.get_or_insert_with(|| dq::finite_keys(tile, &keys).expect("it has `k`"));
                dq::add_strip(tile, (strip, gradients), (k, &keys), &mut d_q[first_row * stride..]);
                let sums = of_temperatures[first_row + strip.rows.start..].iter_mut();
                sums.zip(of_strip).for_each(|(sum, &x)| *sum += f64::from(x));
            });
            sums.write(parts, first);
        }
        let part = parts.get("d_q").expect("the call gives it");
        (0..of_temperatures.len()).for_each(|row| part.write(row, d_q.row(row)));
        let part = parts.get(OF_TEMPERATURES).expect("made above");
        part.write_each(of_temperatures.into_iter().map(|sum| sum as f32));
    });
    let of_temperatures = tables.pop().expect("made above");
    let rows = all_rows.iter_mut().zip(of_temperatures.as_floats());
    rows.for_each(|(row, sum)| row.of_temperature += sum);
    Ok(tables)
}
