//! Readies a call's starts, page table and scales for the attention kernels.

use super::queue::Queue;
use crate::error::Result;
use crate::gpu::dispatch::{Call, Operand, Placed, Pool, Starts};
use crate::gpu::kernels::inputs::{pack, page_table, starts};
use crate::spec::{Inputs, KeyPlaces};

/// Checks the starts and the page table on their way to the packed inputs. A wave must end before
/// they are read.
pub fn check_places(
    queue: &mut Queue<'_>,
    call: &mut Call<'_>,
    inputs: &Inputs<Placed>,
) -> Result<()> {
    let (problem, sequences) = (call.problem, call.problem.sequences());
    let list = |tensor: &Placed, len| tensor.with_trailing_axes(3).operand(&[], [len, 1, 1, 1]);
    if let Some(query_starts) = &inputs.query_starts {
        let mut check = |name, tensor: &Placed, tokens, longest| {
            let (given, checked) = (
                list(tensor, sequences + 1),
                queue.reserve_packed(name, Starts::shape(sequences))?,
            );
            queue.hardware.check_binding(format_args!("`{name}`"), given.bytes())?;
            queue.push([starts::dispatch(given, checked, tokens, longest)]);
            Ok(checked)
        };
        let queries: Result<_> =
            check("query_starts", query_starts, problem.queries, problem.queries);
        let keys = match problem.key_places {
            KeyPlaces::Packed { total, .. } => {
                let starts = inputs.key_starts.as_ref().unwrap_or(query_starts);
                Some(check("key_starts", starts, total, problem.keys)?)
            }
            _ => None,
        };
        call.starts = Some(Starts { queries: queries?, keys });
    }
    if let (Some(pool), Some(table), Some(lengths)) =
        (&mut call.pool, &inputs.page_table, &inputs.key_lengths)
    {
        let width = table.layout.shape()[1];
        let given = table.operand(&[], [1, 1, sequences, width]).swapped(0, 2);
        queue.hardware.check_binding("`page_table`", given.bytes())?;
        pool.table = Some(queue.reserve_packed("page_table", Pool::table_shape(sequences, width))?);
        queue.push([page_table::dispatch(pool, given, list(lengths, sequences))]);
    }
    Ok(())
}

/// Attention binds six buffers beside a mask, a bias and the scales. If the device has too few
/// bindings for all, the scales are copied to the packed inputs. A wave must end before they are read.
pub fn pack_scales_if_need_be(queue: &mut Queue<'_>, call: &mut Call<'_>) -> Result<()> {
    let optional = [call.mask, call.bias, call.scales.k, call.scales.v];
    let bindings = 6 + optional.iter().flatten().count();
    if bindings <= queue.hardware.limits.max_storage_buffers_per_shader_stage as usize {
        return Ok(());
    }
    for (name, scale) in [("k_scale", &mut call.scales.k), ("v_scale", &mut call.scales.v)] {
        let Some(given) = scale.as_mut() else { continue };
        let distinct = given.without_repeats();
        let packed = queue.reserve_packed(name, distinct.shape)?;
        let of_block = |block: &_| pack::dispatch(block, distinct, packed);
        queue.push_fitted(&crate::gpu::dispatch::Block::of_rows(distinct.shape), of_block)?;
        *given = Operand { shape: given.shape, ..packed };
    }
    Ok(())
}
