//! One problem with its tensors in place, and the dispatches that work on a block of it.

use super::block::Block;
use super::cache::Ring;
use super::hiding::Hiding;
use super::operand::{BufferId, Operand, Placed};
use super::step::{Dispatch, Slot};
use crate::gpu::Outputs;
use crate::gpu::kernels::{Launcher, merge};
use crate::gpu::segment::{Mode, Segment};
use crate::gpu::shader::Constant::{Count, Flag};
use crate::gpu::shader::{Constants, Role, Source};
use crate::spec::{Operation, Problem, record};
use crate::{DType, Inputs, Stats};
use std::ops::Range;

/// Scores with several batch axes make one call for each index of all but the last.
#[derive(Clone)]
pub struct Call<'a> {
    pub problem: &'a Problem,
    /// The rows to work on.
    pub block: Block,
    /// `q`, `scores` or `weights`; none for a softmax in place.
    pub first: Option<Operand>,
    pub k: Option<Operand>,
    pub v: Option<Operand>,
    pub mask: Option<Operand>,
    pub bias: Option<Operand>,
    /// For a softmax, the weights.
    pub out: Option<Operand>,
    pub stats: Option<Operand>,
    /// Whether `stats` gets one record a row, to be merged with others, in place of results.
    pub keeps_record: bool,
    /// Where to leave each row's largest logit and its weight as well, for a second pass.
    pub totals: Option<Operand>,
    /// Set where `k` and `v` are a streaming cache.
    pub ring: Option<Ring>,
    /// `[batch, kv_heads, 1, 6]`, where bf16 runs on f16 matrices.
    pub ranges: Option<Operand>,
    pub hiding: Hiding,
    /// 0 where no values are summed.
    pub value_dim: usize,
    /// What to keep track of. The in-place softmax after attention needs none.
    pub wanted: Stats,
    /// The most products that each feature of `k` and `v` takes part in.
    pub products: u64,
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
            block: Block {
                batch: 0..batch,
                heads: 0..problem.heads,
                queries: 0..problem.queries,
                group: problem.group(),
            },
            keeps_record: false,
            ring: None,
            ranges: None,
            hiding: Hiding::default(),
            totals: None,
            first: per_query(inputs.first().map(|(_, first)| first), None),
            k: per_key(inputs.k.as_ref(), problem.head_dim),
            v: per_key(inputs.v.as_ref(), problem.value_dim),
            mask: per_query(inputs.mask.as_ref(), Some(problem.keys)),
            bias: per_query(inputs.bias.as_ref(), Some(problem.keys)),
            out: per_query(out.as_ref(), None),
            stats: per_query(outputs.stats.as_ref(), None),
            value_dim: problem.value_dim,
            wanted: problem.stats().per_row(),
            products: 1,
            small,
        }
    }

    /// The same logits, with nothing yet asked of them.
    pub fn without_results(&self) -> Self {
        Self {
            v: None,
            out: None,
            stats: None,
            totals: None,
            value_dim: 0,
            wanted: Stats::empty(),
            ..self.clone()
        }
    }

    /// The same call, leaving each row's record in `records` and no results.
    pub fn recording(&self, records: Operand) -> Self {
        Self {
            stats: Some(records),
            keeps_record: true,
            wanted: self.wanted | Stats::ENTROPY,
            // The softmax kernel binds its weights even while it writes none.
            out: if self.k.is_none() { Some(Operand::unwritten()) } else { self.out },
            ..self.clone()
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
        let of_pairs = |role, tensor: Operand| {
            Slot::of_pairs(role, tensor.part(block.query_rows(keys.clone())))
        };
        let of_keys = |role, tensor: Operand| {
            Slot::of_keys(role, tensor.part(block.key_rows(held.clone(), tensor.shape[3])))
                .in_fours()
        };
        let first = self.first.map(|first| match self.k {
            Some(_) => Slot::of_rows(Role::Q, block.rows_of(first)).in_fours(),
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
            *operands.last_mut().expect("the statistics") = Slot::of_rows(Role::Stats, records);
            segment.mode = mode as u32;
        }
        operands.push(self.small_slot());
        (segment.splits, segment.lanes) =
            (splits as u32, launcher.division.lanes(keys.len()) as u32);
        let constants =
            [launcher.constants.clone(), self.state_constants(), self.option_constants()].concat();
        let groups = launcher.division.groups(block, keys.len()) * splits as u64;
        let (source, work) = (launcher.source, self.work(block, keys, groups));
        let dispatch = Dispatch { source, constants, operands, segment, groups, work };
        if !self.is_softmax() {
            return dispatch;
        }
        let wide = dispatch.has_wide_rows();
        dispatch.with_wide_rows(wide)
    }

    /// Merges each row's `records` into the results, or into what `to` names.
    pub fn merge(&self, block: &Block, records: Operand, to: Option<(Mode, Operand)>) -> Dispatch {
        let count = records.shape[3] / self.record_words();
        let lanes = merge::lanes(count);
        let stats = to.map_or(self.statistics(block), |(_, to)| Slot::of_rows(Role::Stats, to));
        let mode = to.map_or(Mode::Final, |(mode, _)| mode);
        // Totals need none of the values, so the shader is the one that has none.
        let merged = if mode == Mode::Totals { &self.without_results() } else { self };
        let slots = [
            Some(Slot::of_rows(Role::Q, records)),
            merged.values(block),
            Some(stats),
            Some(self.small_slot()),
        ];
        let mut constants = merged.state_constants();
        constants.extend([
            ("ALIBI", Flag(false)),
            ("HIDING", Flag(false)),
            ("SUBGROUPS", Flag(false)),
            ("THREADS", Count(merge::THREADS as u32)),
        ]);
        let items = block.rows() * merged.value_dim.div_ceil(4).max(1);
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
            work: Default::default(),
        }
    }

    /// A kernel that gives each of `items` to a few neighbouring threads, which share its `terms`.
    pub fn reduction(
        &self,
        source: Source,
        block: &Block,
        mut operands: Vec<Slot>,
        items: usize,
        terms: usize,
    ) -> Dispatch {
        const THREADS: usize = 256;
        let lanes = terms.div_ceil(16).next_power_of_two().min(THREADS);
        let mut constants = self.without_results().state_constants();
        constants.extend(["ALIBI", "HIDING"].map(|name| (name, Flag(false))));
        constants.push(("THREADS", Count(THREADS as u32)));
        operands.push(self.small_slot());
        let segment =
            Segment { lanes: lanes as u32, ..self.segment(block, &self.problem.held_keys) };
        Dispatch {
            source,
            constants,
            operands,
            segment,
            groups: items.div_ceil(THREADS / lanes) as u64,
            work: Default::default(),
        }
    }

    /// `out` is bound even while records are written, so that one pipeline serves both.
    fn values(&self, block: &Block) -> Option<Slot> {
        let absent = Operand::absent(self.problem.dtype, self.value_dim);
        let out = || self.out.map_or(absent, |out| block.rows_of(out));
        (self.value_dim > 0).then(|| Slot::of_rows(Role::Out, out()).in_fours())
    }

    fn statistics(&self, block: &Block) -> Slot {
        let absent = Operand::absent(DType::F32, 0);
        Slot::of_rows(Role::Stats, self.stats.map_or(absent, |stats| block.rows_of(stats)))
    }

    /// Offsets count from the buffer's start, so it is bound from there.
    pub fn small_slot(&self) -> Slot {
        let lists =
            self.small.iter().map(|(_, list)| *list).chain(self.ring.and_then(|ring| ring.starts));
        let found = [self.ranges, self.hiding.floors, self.hiding.keys_after_padding];
        let bytes =
            lists.chain(found.into_iter().flatten()).map(|list| list.start + list.bytes()).max();
        Slot::of_rows(
            Role::Small,
            Operand::dense(BufferId::Small, 0, [1, 1, 1, bytes.unwrap_or(0) as usize / 4]),
        )
    }

    pub fn option_constants(&self) -> Constants {
        vec![
            ("ALIBI", Flag(self.small.alibi.is_some())),
            ("SOFTCAP", Flag(self.problem.options.softcap.is_some())),
            ("MASK", Flag(self.mask.is_some())),
            ("BIAS", Flag(self.bias.is_some())),
            ("HIDING", Flag(self.hiding.floors.or(self.hiding.keys_after_padding).is_some())),
            ("IN_PLACE", Flag(self.first.is_none())),
            ("KEY_QUADS", Count(self.k.map_or(0, |k| k.shape[3].div_ceil(4) as u32))),
        ]
    }

    pub fn state_constants(&self) -> Constants {
        vec![
            ("ENTROPY", Flag(self.wanted.contains(Stats::ENTROPY))),
            ("ARGMAX", Flag(self.wanted.contains(Stats::ARGMAX))),
            ("PREFIX_MASS", Flag(self.wanted.contains(Stats::PREFIX_MASS))),
            ("VISIBLE_KEYS", Flag(self.wanted.contains(Stats::VISIBLE_KEYS))),
            ("RING", Flag(self.ring.is_some())),
            ("GIVEN_WEIGHTS", Flag(self.problem.operation == Operation::RowEntropy)),
            ("VALUE_DIM", Count(self.value_dim as u32)),
            ("VALUE_QUADS", Count(self.value_dim.div_ceil(4) as u32)),
        ]
    }
}
