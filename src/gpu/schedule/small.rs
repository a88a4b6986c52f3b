//! Gathers the small inputs into one buffer, so that they take one binding between them.

use super::operand::{Operand, Placed};
use super::queue::Queue;
use super::step::{Dispatch, Slot};
use crate::gpu::segment::Segment;
use crate::gpu::shader::{Constant::Count, Role, source};
use crate::spec::Problem;
use crate::{Inputs, Result};

const THREADS: usize = 64;

/// Each small input's place once gathered, broadcast to `[batch, heads, queries, 1]`. `outer` is
/// the index along any batch axes before the last, and `flat` its rank among them.
pub fn gather(
    queue: &mut Queue<'_>,
    problem: &Problem,
    inputs: &Inputs<Placed>,
    outer: &[usize],
    flat: usize,
) -> Result<Inputs<Operand>> {
    let (batch, heads) = (problem.batch_shape[outer.len()], problem.heads);
    let rows = [batch, heads, problem.queries, 1];
    let mut gathered = Inputs::default();
    for (name, tensor) in inputs.iter() {
        let source = match name {
            "temperature" | "d_entropy" | "d_lse" => {
                let all = tensor.with_trailing_axes(1).operand(outer, rows);
                all.part(std::array::from_fn(|axis| {
                    0..if all.strides[axis] == 0 { rows[axis].min(1) } else { rows[axis] }
                }))
            }
            "sink" | "alibi" => tensor.with_trailing_axes(2).operand(&[], [1, heads, 1, 1]),
            "key_lengths" | "query_lengths" => {
                let all = tensor.with_trailing_axes(3).operand(&[], [problem.batch(), 1, 1, 1]);
                all.part([flat * batch..(flat + 1) * batch, 0..1, 0..1, 0..1])
            }
            _ => continue,
        };
        let packed = queue.reserve_small(name, source.shape)?;
        queue.hardware.check_binding(format_args!("`{name}`"), source.bytes())?;
        queue.push([copy(source, packed)]);
        *gathered.field_mut(name).expect("an input's name") =
            Some(Operand { shape: rows, ..packed });
    }
    Ok(gathered)
}

pub fn copy(from: Operand, to: Operand) -> Dispatch {
    let [batch, kv_heads, queries, _] = from.shape.map(|len| len as u32);
    Dispatch {
        source: source!("gather"),
        constants: vec![("THREADS", Count(THREADS as u32))],
        operands: vec![Slot::of_rows(Role::Q, from), Slot::of_rows(Role::Out, to)],
        segment: Segment { batch, kv_heads, queries, ..Segment::default() },
        groups: from.shape.iter().product::<usize>().div_ceil(THREADS) as u64,
        work: Default::default(),
    }
}
