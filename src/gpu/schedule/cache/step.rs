//! A step of a cache, a part of its chunk at a time: keep the books, append, and attend.
//!
//! To the attention kernels a cache is a pool of pages, and its policy a mask on its slots. So a
//! part takes four dispatches: `advance`, `append`, the attention, and a merge if keys are split.

use super::{changes, whole};
use crate::error::Result;
use crate::gpu::dispatch::{
    Block, BufferId, CacheSlots, Call, Intermediate, Operand, Placed, Pool, Scales, Starts,
};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::Launcher;
use crate::gpu::kernels::cache::{advance, append, evict, list_keys};
use crate::gpu::kernels::common::CacheMemory;
use crate::gpu::schedule::queue::{Queue, Schedule};
use crate::gpu::schedule::{
    Task, bf16_ranges, key_stats, mask_scan, pack, passes, storage, summaries,
};
use crate::paging::RowFormat;
use crate::spec::{
    CacheConfig, CacheType, Chunk, DType, Inputs, KeyPlaces, Packing, Problem, Stats,
};
use std::ops::Range;

/// What a step's schedule depends on, beside its tensors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Form {
    pub packing: Option<Packing>,
    /// The most that any of its sequences has during the step.
    pub pages: usize,
}

impl Form {
    /// What the attention kernels solve, for a part of so many rows.
    pub fn problem(self, config: &CacheConfig, chunk: &Chunk, rows: usize) -> Problem {
        let keys = self.pages * config.page_size;
        let of_part = |packing: Packing| Packing {
            typical_queries: packing.typical_queries.min(rows),
            ..packing
        };
        let mut problem = Problem {
            queries: rows,
            keys,
            held_keys: 0..keys,
            packing: self.packing.map(of_part),
            key_places: KeyPlaces::Paged { pages: self.pages, page_size: config.page_size },
            has_f32_operand: rotates_queries(config),
            ..config.for_stored(&chunk.problem)
        };
        problem.options.mask.keep_first = config.fixed_slots();
        if evicts_by_weight(config, chunk) {
            problem.options.stats |= Stats::KEY_MASS;
        }
        problem
    }
}

/// They then stay in f32, so that only the keys are rounded again.
fn rotates_queries(config: &CacheConfig) -> bool {
    config.rope.is_some() || config.cache_type.is_quantised()
}

fn evicts_by_weight(config: &CacheConfig, chunk: &Chunk) -> bool {
    chunk.appends && config.keep_heavy.is_some_and(|count| count > 0)
}

/// The task's problem is the chunk's. `list` has packed sequences' starts, and then their numbers.
pub fn lower(
    hardware: &Hardware,
    memory: &CacheMemory<'_>,
    (chunk, form): (&Chunk, Form),
    task: &Task<'_>,
    list: Option<&Placed>,
) -> Result<Schedule> {
    let (config, mut queue) = (memory.config, Queue::new(hardware, false));
    changes::keep_ready(&mut queue, memory);
    let whole_chunk = call_of(&mut queue, task)?;
    let arrivals = list.or(task.inputs.query_lengths.as_ref()).map(|list| {
        list.with_trailing_axes(3).operand(&[], [list.layout.shape().iter().product(), 1, 1, 1])
    });
    arrivals.map_or(Ok(()), |list| hardware.check_binding("`query_lengths`", list.bytes()))?;
    let on_cache = with_lists(&mut queue, memory, (chunk, form), whole_chunk.clone())?;

    let mut parts = chunk.parts(config);
    // Even with no rows, a step lists its keys.
    parts.extend((parts.is_empty() && task.outputs.key_tokens.is_some()).then_some(0..0));
    for rows in parts {
        let problem = form.problem(config, chunk, rows.len());
        let part = part_of(&on_cache, &problem, &rows);
        queue.push([advance::dispatch(memory, chunk, &part, rows.start, arrivals)]);
        queue.end_wave();
        let queries = append(&mut queue, memory, &part)?;
        queue.end_wave();
        let key_sums = attend(&mut queue, memory, &part, task.launcher, queries)?;

        if let (Some(stats), Some(tokens)) = (&task.outputs.key_stats, &task.outputs.key_tokens) {
            list_keys(&mut queue, config, &part, key_sums, [stats, tokens])?;
        }
        if evicts_by_weight(config, chunk) && !rows.is_empty() {
            evict(&mut queue, memory, &part, key_sums)?;
        }
    }
    summaries::lower(&mut queue, &whole_chunk, &task.outputs)?;
    Ok(queue.finish())
}

/// The chunk's own tensors.
fn call_of<'a>(queue: &mut Queue<'_>, task: &Task<'a>) -> Result<Call<'a>> {
    let Task { problem, inputs, outputs, .. } = task;
    let others = Inputs { query_lengths: None, mask: None, bias: None, ..inputs.clone() };
    let packed = pack::small_tensors(queue, problem, &others, &[], 0)?;
    let call = Call::new(problem, &[], &others, outputs, packed);
    let [mask, bias] = [&inputs.mask, &inputs.bias].map(|tensor| {
        let columns = *tensor.as_ref()?.layout.shape().last()?;
        Some(tensor.as_ref()?.operand(&[], call.block.shape(columns)))
    });
    Ok(Call { mask, bias, ..call })
}

/// With places for all that `advance` and `append` leave for the kernels that follow.
fn with_lists<'a>(
    queue: &mut Queue<'_>,
    &CacheMemory { config, layout, .. }: &CacheMemory<'_>,
    (chunk, form): (&Chunk, Form),
    mut call: Call<'a>,
) -> Result<Call<'a>> {
    let sequences = form.packing.map_or(config.batch, |packing| packing.sequences);
    let mut reserve = |shape| queue.reserve_packed("a step's page table", shape);
    // One more, for the padding after packed sequences.
    let per_sequence = |heads, words| [sequences + 1, heads, 1, words];
    call.packed.key_lengths = Some(reserve(per_sequence(1, 1))?);
    call.packed.query_lengths = Some(reserve(per_sequence(1, 1))?);
    let starts = form.packing.map(|_| reserve(Starts::shape(sequences))).transpose()?;
    call.starts = starts.map(|queries| Starts { queries, keys: None });
    let heavy_keys =
        config.keep_heavy.map(|count| reserve(per_sequence(config.kv_heads, 2 * count.max(1))));
    call.cache = Some(CacheSlots {
        steps: reserve(per_sequence(1, CacheSlots::STEP_WORDS))?,
        heavy_keys: heavy_keys.transpose()?,
        kept: config.kept(),
        fixed: config.fixed_slots(),
        last: config.most_seen(0).unwrap_or(0),
        has_only_queries: !chunk.has_tokens,
    });
    call.pool = Some(Pool {
        table: Some(reserve(Pool::table_shape(sequences, form.pages))?),
        first_key: 0,
        page_size: config.page_size,
        pages: layout.pool_pages,
        held_pages: 0..layout.pool_pages,
    });
    Ok(call)
}

fn part_of<'a>(chunk: &Call<'a>, problem: &'a Problem, rows: &Range<usize>) -> Call<'a> {
    let block = Block { queries: 0..rows.len(), ..chunk.block.clone() };
    let mut part = Call { problem, block, ..chunk.clone() };
    let Call { q, k, v, mask, bias, out, stats, top, packed, .. } = &mut part;
    let per_row = [q, k, v, mask, bias, out, stats, &mut packed.temperature, &mut packed.positions];
    let per_row = per_row.into_iter().flatten().chain(top.iter_mut().flatten());
    per_row.for_each(|tensor| *tensor = tensor.rows(rows.clone()));
    part
}

/// Every KV head with its whole group, or with one head if the chunk has no queries.
fn with_every_kv_head(part: &Call<'_>) -> Block {
    Block { heads: 0..part.problem.kv_heads * part.block.group, ..part.block.clone() }
}

/// Returns the queries for the recent keys, and those for the kept ones.
fn append(
    queue: &mut Queue<'_>,
    memory: &CacheMemory<'_>,
    part: &Call<'_>,
) -> Result<[Operand; 2]> {
    let (config, q) = (memory.config, part.q.expect("checked"));
    let [batch, heads, rows, features] = q.shape;
    let copies = 1 + usize::from(config.rotates_queries_twice());
    let rotated = (rotates_queries(config) && heads > 0)
        .then(|| Operand::dense(BufferId::Strip(0), 0, [batch, heads, copies * rows, features]));
    let dispatch = |block: &Block| append::dispatch(memory, part, block, rotated);
    queue.push_fitted_even_if_empty(&with_every_kv_head(part), dispatch)?;
    Ok(rotated
        .map_or([q; 2], |all| [all.rows(0..rows), all.rows((copies - 1) * rows..copies * rows)]))
}

/// Returns the per-key statistics by slot, if the part has queries and needs any.
fn attend(
    queue: &mut Queue<'_>,
    memory: &CacheMemory<'_>,
    part: &Call<'_>,
    launcher: &Launcher,
    [q, q_for_kept]: [Operand; 2],
) -> Result<Option<Operand>> {
    if part.block.rows() == 0 {
        return Ok(None);
    }
    let (config, problem) = (memory.config, part.problem);
    let statistics = problem.stats().per_key().names().count();
    let ([k, v], scales) = pages_of(memory);
    let mut call = Call { q: Some(q), k: Some(k), v: Some(v), scales, ..part.clone() };
    call.normalisers = (statistics > 0)
        .then(|| queue.reserve_intermediate(Intermediate::Normalisers, call.block.shape(2)));
    storage::pack_scales_if_need_be(queue, &mut call)?;
    bf16_ranges::measure(queue, &mut call, launcher)?;
    mask_scan::find(queue, &mut call)?;
    queue.end_wave();

    let apart = if config.rotates_queries_twice() { config.kept().min(problem.keys) } else { 0 };
    let [recent, kept] =
        [apart..problem.keys, 0..apart].map(|held_keys| Problem { held_keys, ..problem.clone() });
    let kept = (apart > 0).then(|| Call { problem: &kept, q: Some(q_for_kept), ..call.clone() });
    let recent = Call { problem: &recent, ..call };
    let to_fill = passes::splits_to_fill(queue.hardware, [(&recent, launcher)]);
    passes::reduce_together(queue, kept.as_ref(), &recent, launcher, to_fill)?;
    queue.end_wave();
    if statistics == 0 {
        return Ok(None);
    }

    let shape = [problem.sequences(), problem.heads, problem.keys, statistics];
    let key_sums = queue.reserve_intermediate(Intermediate::KeySums, shape);
    for call in kept.iter().chain([&recent]) {
        key_stats::sum_over_queries(queue, call, launcher, key_sums)?;
    }
    queue.end_wave();
    Ok(Some(key_sums))
}

/// The pools as a plain call would have them.
fn pages_of(
    &CacheMemory { config, layout, pools, .. }: &CacheMemory<'_>,
) -> ([Operand; 2], Scales) {
    let (format, page_size) = (RowFormat::new(config), config.page_size);
    let view = |pool: Operand, dtype: DType, first_byte: usize, columns: usize| {
        let [row, head] = [pool.shape[3], pool.shape[2] * pool.shape[3]]
            .map(|words| (4 * words / dtype.size()) as u64);
        Operand {
            buffer: pool.buffer,
            start: pool.start + first_byte as u64,
            dtype,
            shape: [layout.pool_pages, config.kv_heads, page_size, columns],
            strides: [page_size as u64 * row, head, row, 1],
        }
    };
    let (dtype, are_of_nibbles) = (config.cache_type.dtype(), config.cache_type == CacheType::Q4);
    let numbers = [0, 1].map(|which| {
        let bytes = 4 * format.number_words[which];
        view(
            pools[which],
            dtype,
            0,
            if dtype.is_quantised() { bytes } else { format.features[which] },
        )
    });
    let [k, v] = [0, 1].map(|which| {
        let scale = if are_of_nibbles { DType::I32 } else { DType::BF16 };
        let first_byte = 4 * format.number_words[0] + which * format.blocks[0] * scale.size();
        dtype.is_quantised().then(|| view(pools[0], scale, first_byte, format.blocks[which]))
    });
    (numbers, Scales { k, v, are_of_nibbles })
}

fn list_keys(
    queue: &mut Queue<'_>,
    config: &CacheConfig,
    part: &Call<'_>,
    key_sums: Option<Operand>,
    [stats, tokens]: [&Placed; 2],
) -> Result<()> {
    let results = [whole(stats), whole(&tokens.with_trailing_axes(1))];
    let [sequences, _, columns, wanted] = results[0].shape;
    // Eviction may have added the mass, which comes first.
    let key_sums = key_sums.map(|sums| sums.columns(sums.shape[3] - wanted..sums.shape[3]));
    let block = Block { batch: 0..sequences, queries: 0..columns, ..with_every_kv_head(part) };
    queue
        .push_fitted(&block, |block| list_keys::dispatch(config, part, block, key_sums, results))?;
    queue.end_wave();
    Ok(())
}

/// Without queries no key draws any weight, but the window still moves on.
fn evict(
    queue: &mut Queue<'_>,
    memory: &CacheMemory<'_>,
    part: &Call<'_>,
    key_sums: Option<Operand>,
) -> Result<()> {
    let (config, sequences) = (memory.config, part.problem.sequences());
    let shape = [sequences, config.kv_heads, 1, config.fixed_slots() - config.kept()];
    let lost_slots = queue.reserve_intermediate(Intermediate::LostSlots, shape);
    let key_sums = key_sums.unwrap_or(Operand::absent(DType::F32, 0));
    let dispatch = |block: &Block| evict::dispatch(memory, part, block, key_sums, lost_slots);
    queue.push_fitted(&Block::of_rows(shape), dispatch)?;
    queue.end_wave();
    Ok(())
}
