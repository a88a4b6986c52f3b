//! Packs the small tensors into one buffer, so that they take one binding between them.

use super::queue::Queue;
use crate::error::Result;
use crate::gpu::dispatch::{Block, Operand, Placed};
use crate::gpu::kernels::inputs::pack;
use crate::spec::{Inputs, Problem};

/// Each one's place in the packed inputs, broadcast to `[batch, heads, queries, 1]` unless it is a table
/// or the seed. `outer` is the index along any batch axes before the last, and `flat` its rank among them.
pub fn small_tensors(
    queue: &mut Queue<'_>,
    problem: &Problem,
    inputs: &Inputs<Placed>,
    outer: &[usize],
    flat: usize,
) -> Result<Inputs<Operand>> {
    let (batch, heads) = (problem.batch_shape[outer.len()], problem.heads);
    let rows = [batch, heads, problem.queries, 1];
    let mut places = Inputs::default();
    for (name, tensor) in inputs.iter() {
        let keeps_its_shape = name == "seed" || problem.options.reads_table(name);
        let source = match name {
            _ if keeps_its_shape => {
                tensor.with_trailing_axes(4 - tensor.layout.shape().len()).unbroadcast(&[]).0
            }
            "temperature" | "d_entropy" | "d_lse" => {
                tensor.with_trailing_axes(1).operand(outer, rows).without_repeats()
            }
            "positions" => {
                let shape = [1, batch, problem.queries, 1];
                tensor.with_trailing_axes(1).operand(&[], shape).swapped(0, 1).without_repeats()
            }
            "sink" | "alibi" => tensor.with_trailing_axes(2).operand(&[], [1, heads, 1, 1]),
            "key_lengths" | "query_lengths" => {
                let all = tensor.with_trailing_axes(3).operand(&[], [problem.sequences(), 1, 1, 1]);
                if problem.packing.is_some() {
                    all
                } else {
                    all.batch(flat * batch..(flat + 1) * batch)
                }
            }
            _ => continue,
        };
        let packed = queue.reserve_packed(name, source.shape)?;
        queue.hardware.check_binding(format_args!("`{name}`"), source.bytes())?;
        queue.push([pack::dispatch(&Block::of_rows(source.shape), source, packed)]);
        let shape = if keeps_its_shape { packed.shape } else { rows };
        *places.field_mut(name).expect("an input's name") = Some(Operand { shape, ..packed });
    }
    Ok(places)
}
