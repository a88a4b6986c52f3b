//! The changes to a cache that are not steps, and its move to larger memory.

use super::whole;
use crate::error::Result;
use crate::gpu::dispatch::{Block, Operand, Placed};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::cache::transfer::{self, Direction, Rows};
use crate::gpu::kernels::cache::{edit, relocate};
use crate::gpu::kernels::common::CacheMemory;
use crate::gpu::schedule::queue::{Queue, Schedule};
use crate::paging::Change;
use crate::spec::DType;

/// A truncation, a fork, or the resuming of `saved` rows.
pub fn edit(
    hardware: &Hardware,
    memory: &CacheMemory<'_>,
    change: &Change,
    saved: Option<[Placed; 2]>,
) -> Result<Schedule> {
    let mut queue = Queue::new(hardware, false);
    queue.push([edit::dispatch(memory, change)]);
    queue.end_wave();
    let rows = match (change, memory.config.keep_heavy.and(memory.config.most_seen(0))) {
        (&Change::Resume { sequence, extent }, _) => {
            Some(Rows { direction: Direction::Resume, sequence, source: 0, count: extent.held() })
        }
        (&Change::Fork { from, to }, Some(count)) => {
            Some(Rows { direction: Direction::Copy, sequence: to, source: from, count })
        }
        _ => None,
    };
    rows.map_or(Ok(()), |rows| transfer(&mut queue, memory, rows, saved))?;
    Ok(queue.finish())
}

/// Copies the rows that a sequence holds to `saved`, each `[kv_heads, rows, words]`.
pub fn save(
    hardware: &Hardware,
    memory: &CacheMemory<'_>,
    sequence: usize,
    saved: [Placed; 2],
) -> Result<Schedule> {
    let mut queue = Queue::new(hardware, false);
    let count = saved[0].layout.shape()[1];
    let rows = Rows { direction: Direction::Save, sequence, source: 0, count };
    transfer(&mut queue, memory, rows, Some(saved))?;
    Ok(queue.finish())
}

fn transfer(
    queue: &mut Queue<'_>,
    memory: &CacheMemory<'_>,
    rows: Rows,
    saved: Option<[Placed; 2]>,
) -> Result<()> {
    let heads = Block::of_rows([1, memory.config.kv_heads, rows.count.min(1), 1]);
    for (index, pool) in memory.pools.into_iter().enumerate() {
        let saved = saved.as_ref().map(|saved| whole(&saved[index]));
        queue.push_fitted(&heads, |block| transfer::dispatch(memory, block, rows, pool, saved))?;
    }
    Ok(())
}

/// Copies a cache to larger memory if `is_due` is 1, and then makes that 0. `one_and_zero` holds those.
pub fn relocate(
    hardware: &Hardware,
    [from, to]: [&CacheMemory<'_>; 2],
    is_due: &Placed,
    one_and_zero: &Placed,
) -> Result<Schedule> {
    let mut queue = Queue::new(hardware, false);
    let mut copy = |is_due: Operand, smaller: Operand, larger: Operand| {
        let heads = Block::of_rows([1, smaller.shape[1], 1, 1]);
        queue.push_fitted(&heads, |block| relocate::dispatch(block, is_due, smaller, larger))?;
        queue.end_wave();
        Result::Ok(())
    };
    let [is_due, constants] = [is_due, one_and_zero].map(whole);
    let [smaller, larger] = [from, to].map(|memory| {
        let (state, layout) = (memory.state, memory.layout);
        let tables = state.columns(layout.tables_at()..layout.words());
        let tables = Operand {
            dtype: DType::I32,
            ..Operand::dense(tables.buffer, tables.start, [1, layout.batch, 1, layout.table_width])
        };
        let free = state.columns(layout.free_at()..layout.tables_at());
        [state.columns(0..layout.free_at()), free, tables, memory.pools[0], memory.pools[1]]
    });
    let is_same_pool = from.layout.pool_pages == to.layout.pool_pages;
    for (smaller, larger) in smaller.into_iter().zip(larger).take(if is_same_pool { 3 } else { 5 })
    {
        copy(is_due, smaller, larger)?;
    }
    copy(constants.columns(0..1), constants.columns(1..2), is_due)?;
    Ok(queue.finish())
}

/// Has the shaders that a step may soon need compiled with its own.
pub(super) fn keep_ready(queue: &mut Queue<'_>, memory: &CacheMemory<'_>) {
    queue.keep_ready(edit::dispatch(memory, &Change::Truncate { sequence: 0, tokens: 0 }));
    if memory.config.window.or(memory.config.capacity).is_none() {
        let [keys, values] = memory.pools;
        queue.keep_ready(relocate::dispatch(&Block::of_rows([1; 4]), memory.state, keys, values));
    }
}
