//! One problem with its tensors in place, and the dispatches that work on a block of it.

use super::block::Block;
use super::operand::{BufferId, Operand, Placed};
use super::step::{Dispatch, Slot, view_of};
use crate::gpu::Outputs;
use crate::gpu::kernels::{Launcher, merge};
use crate::gpu::segment::{Mode, NONE, Segment, View};
use crate::gpu::shader::Constant::{Count, Flag};
use crate::gpu::shader::{Constants, Role};
use crate::spec::{Operation, Problem, record};
use crate::{DType, Inputs, Stats};
use std::ops::Range;

/// Scores with several batch axes make one call for each index of all but the last.
#[derive(Clone)]
pub struct Call<'a> {
    pub problem: &'a Problem,
    pub batch: usize,
    /// `q`, `scores` or `weights`; none for a softmax in place.
    pub first: Option<Operand>,
    pub k: Option<Operand>,
    pub v: Option<Operand>,
    pub mask: Option<Operand>,
    pub bias: Option<Operand>,
    /// For a softmax, the weights.
    pub out: Option<Operand>,
    pub stats: Option<Operand>,
    /// 0 where no values are summed.
    pub value_dim: usize,
    /// What to keep track of. The in-place softmax after attention needs none.
    pub wanted: Stats,
    /// The small inputs, where they were gathered to.
    pub small: Inputs<Operand>,
}

impl<'a> Call<'a> {
    pub fn new(
        problem: &'a Problem,
        outer: &[usize],
        inputs: &Inputs<Placed>,
        outputs: &Outputs<Placed>,
        small: Inputs<Operand>,
    ) -> Self {
        let batch = problem.batch_shape[outer.len()];
        let per_query = |tensor: Option<&Placed>, columns: Option<usize>| {
            let tensor = tensor?;
            let columns = columns.or(tensor.layout.shape().last().copied())?;
            Some(tensor.operand(outer, [batch, problem.heads, problem.queries, columns]))
        };
        let per_key = |tensor: Option<&Placed>, features| {
            Some(
                tensor?
                    .operand(outer, [batch, problem.kv_heads, problem.held_keys.len(), features]),
            )
        };
        let out =
            if problem.operation == Operation::Softmax { &outputs.weights } else { &outputs.out };
        Self {
            problem,
            batch,
            first: per_query(inputs.first().map(|(_, first)| first), None),
            k: per_key(inputs.k.as_ref(), problem.head_dim),
            v: per_key(inputs.v.as_ref(), problem.value_dim),
            mask: per_query(inputs.mask.as_ref(), Some(problem.keys)),
            bias: per_query(inputs.bias.as_ref(), Some(problem.keys)),
            out: per_query(out.as_ref(), None),
            stats: per_query(outputs.stats.as_ref(), None),
            value_dim: problem.value_dim,
            wanted: problem.stats().per_row(),
            small,
        }
    }

    pub fn whole(&self) -> Block {
        let Problem { heads, queries, .. } = *self.problem;
        Block {
            batch: 0..self.batch,
            heads: 0..heads,
            queries: 0..queries,
            group: self.problem.group(),
        }
    }

    pub fn is_softmax(&self) -> bool {
        self.k.is_none() && self.out.is_some()
    }

    pub fn record_words(&self) -> usize {
        record::WORDS + self.value_dim
    }

    /// The parts of the caller's tensors that a kernel needs for these rows and keys.
    pub fn slots(&self, block: &Block, keys: &Range<usize>) -> Vec<Slot> {
        let first_held = self.problem.held_keys.start;
        let held = keys.start - first_held..keys.end - first_held;
        let of_pairs =
            |role, tensor: Operand| Slot::new(role, tensor.part(block.query_rows(keys.clone())));
        let of_keys = |role, tensor: Operand| {
            Slot::in_fours(role, tensor.part(block.key_rows(held.clone(), tensor.shape[3])))
        };
        let first = self.first.map(|first| match self.k {
            Some(_) => Slot::in_fours(Role::Q, block.rows_of(first)),
            None => of_pairs(Role::Q, first),
        });
        let slots = [
            first,
            self.k.map(|k| of_keys(Role::K, k)),
            self.v.map(|v| of_keys(Role::V, v)),
            self.mask.map(|mask| of_pairs(Role::Mask, mask)),
            self.bias.map(|bias| of_pairs(Role::Bias, bias)),
            self.values(block).or(self.out.map(|weights| of_pairs(Role::Out, weights))),
            Some(self.statistics(block)),
        ];
        slots.into_iter().flatten().collect()
    }

    /// The main kernel. With `records`, they take the place of the statistics.
    pub fn dispatch(
        &self,
        launcher: &Launcher,
        block: &Block,
        keys: &Range<usize>,
        splits: usize,
        records: Option<(Mode, Operand)>,
    ) -> Dispatch {
        let mut operands = self.slots(block, keys);
        let mut segment = self.segment(block, keys);
        if let Some((mode, records)) = records {
            *operands.last_mut().expect("the statistics") = Slot::new(Role::Stats, records);
            segment.mode = mode as u32;
        }
        operands.push(self.small_slot());
        (segment.splits, segment.lanes) =
            (splits as u32, launcher.division.lanes(keys.len()) as u32);
        let options = [
            ("ALIBI", Flag(self.small.alibi.is_some())),
            ("SOFTCAP", Flag(self.problem.options.softcap.is_some())),
            ("MASK", Flag(self.mask.is_some())),
            ("BIAS", Flag(self.bias.is_some())),
            ("IN_PLACE", Flag(self.first.is_none())),
            ("KEY_QUADS", Count(self.k.map_or(0, |k| k.shape[3].div_ceil(4) as u32))),
        ];
        let constants = [&launcher.constants[..], &self.state_constants(), &options].concat();
        let groups = launcher.division.groups(block, keys.len()) * splits as u64;
        let dispatch = Dispatch { source: launcher.source, constants, operands, segment, groups };
        if !self.is_softmax() {
            return dispatch;
        }
        let wide = dispatch.has_wide_rows();
        dispatch.with_wide_rows(wide)
    }

    /// Merges each row's `records` into the results, or into one record.
    pub fn merge(&self, block: &Block, records: Operand, into_record: Option<Operand>) -> Dispatch {
        let count = records.shape[3] / self.record_words();
        let lanes = merge::lanes(count);
        let mode = if into_record.is_some() { Mode::Partial } else { Mode::Final };
        let stats = into_record.map_or(self.statistics(block), |to| Slot::new(Role::Stats, to));
        let slots = [
            Some(Slot::new(Role::Q, records)),
            self.values(block),
            Some(stats),
            Some(self.small_slot()),
        ];
        let mut constants = self.state_constants();
        constants.extend([
            ("ALIBI", Flag(false)),
            ("SUBGROUPS", Flag(false)),
            ("THREADS", Count(merge::THREADS as u32)),
        ]);
        let items = block.rows() * self.value_dim.div_ceil(4).max(1);
        Dispatch {
            source: merge::SOURCE,
            constants,
            operands: slots.into_iter().flatten().collect(),
            segment: Segment {
                splits: count as u32,
                lanes: lanes as u32,
                mode: mode as u32,
                ..self.segment(block, &(0..0))
            },
            groups: items.div_ceil(merge::THREADS / lanes) as u64,
        }
    }

    /// `out` is bound even while records are written, so that one pipeline serves both.
    fn values(&self, block: &Block) -> Option<Slot> {
        let absent = Operand::absent(self.problem.dtype, self.value_dim);
        let out = || self.out.map_or(absent, |out| block.rows_of(out));
        (self.value_dim > 0).then(|| Slot::in_fours(Role::Out, out()))
    }

    fn statistics(&self, block: &Block) -> Slot {
        let absent = Operand::absent(DType::F32, 0);
        Slot::new(Role::Stats, self.stats.map_or(absent, |stats| block.rows_of(stats)))
    }

    /// Offsets count from the buffer's start, so it is bound from there.
    fn small_slot(&self) -> Slot {
        let bytes = self.small.iter().map(|(_, small)| small.start + small.bytes()).max();
        Slot::new(
            Role::Small,
            Operand::dense(BufferId::Small, 0, [1, 1, 1, bytes.unwrap_or(0) as usize / 4]),
        )
    }

    fn state_constants(&self) -> Constants {
        vec![
            ("ENTROPY", Flag(self.wanted.contains(Stats::ENTROPY))),
            ("ARGMAX", Flag(self.wanted.contains(Stats::ARGMAX))),
            ("PREFIX_MASS", Flag(self.wanted.contains(Stats::PREFIX_MASS))),
            ("GIVEN_WEIGHTS", Flag(self.problem.operation == Operation::RowEntropy)),
            ("VALUE_DIM", Count(self.value_dim as u32)),
            ("VALUE_QUADS", Count(self.value_dim.div_ceil(4) as u32)),
        ]
    }

    fn segment(&self, block: &Block, keys: &Range<usize>) -> Segment {
        let Self { problem, small, .. } = self;
        let (options, rule) = (&problem.options, &problem.options.mask);
        let view = |small: Option<Operand>| small.map(|small| view_of(&block.rows_of(small), 0));
        let offset = |list| view(list).map_or(NONE, |view| view.offset);
        let from_first_key = |key: usize| key.saturating_sub(keys.start).min(keys.len()) as u32;
        let (behind, ahead) = reach_from_query(problem);
        Segment {
            temperatures: view(small.temperature)
                .unwrap_or(View { offset: NONE, ..View::default() }),
            batch: block.batch.len() as u32,
            kv_heads: block.kv_heads().len() as u32,
            group: block.heads.len().min(block.group) as u32,
            queries: block.queries.len() as u32,
            keys: keys.len() as u32,
            first_query: block.queries.start as u32,
            first_key: keys.start as u32,
            total_queries: problem.queries as u32,
            total_keys: problem.keys as u32,
            stat_bits: self.wanted.bits(),
            key_lengths: offset(small.key_lengths),
            query_lengths: offset(small.query_lengths),
            sinks: offset(small.sink),
            slopes: offset(small.alibi),
            bottom_right: rule.query_offset.is_none().into(),
            query_offset: rule.query_offset.unwrap_or(0) as i32,
            ahead,
            behind,
            keep_first: from_first_key(rule.keep_first),
            prefix: from_first_key(options.prefix),
            scale: problem.scale() as f32,
            softcap: options.softcap.unwrap_or(1.0),
            temperature: options.temperature.unwrap_or(1.0),
            sink: if options.softmax_1 { 0.0 } else { f32::NEG_INFINITY },
            head_dim: problem.head_dim as u32,
            value_dim: self.value_dim as u32,
            slack: problem.weight_sum_slack(),
            ..Segment::default()
        }
    }
}

/// `Segment::behind` and `Segment::ahead`, clamped so that a shader's `i32` cannot overflow.
fn reach_from_query(problem: &Problem) -> (i32, i32) {
    let rule = &problem.options.mask;
    let (queries, keys) = (problem.queries as i128, problem.keys as i128);
    let unlimited = |count: Option<usize>| count.map_or(1 << 64, |count| count as i128);
    let offset = i128::from(rule.query_offset.unwrap_or(0));
    let (lowest, highest) =
        if rule.query_offset.is_some() { (-queries, keys) } else { (-keys, queries) };
    let clamp = |distance: i128| (offset + distance).clamp(lowest, highest) as i32;
    (clamp(1 - unlimited(rule.window)), clamp(1 + unlimited(rule.lookahead)))
}
