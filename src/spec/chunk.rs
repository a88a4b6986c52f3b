//! What a cache is fed in one step, and the checks on it.

use super::problem::{require_broadcast, require_float};
use super::{Attention, CacheConfig, DType, Inputs, Layout, Mask, Problem, Stats, record};
use crate::error::{Error, Result};
use std::ops::Range;

const TENSORS: [&str; 15] = [
    "q",
    "k",
    "v",
    "mask",
    "bias",
    "temperature",
    "sink",
    "alibi",
    "query_lengths",
    "positions",
    "table_0",
    "table_1",
    "table_2",
    "table_3",
    "seed",
];
/// A part's rotated queries take no more than this, unless a single token's do.
const PART_BYTES: usize = 16 << 20;

/// A step's tensors and options, once they have passed every check that needs no values.
#[derive(Clone, Debug, PartialEq)]
pub struct Chunk {
    /// Its keys are the new tokens, and its mask is the cache's policy. It knows nothing of `mask`
    /// and `bias`, whose last column is each sequence's last row of the chunk.
    pub problem: Problem,
    /// Without `k` and `v`, every query stands where the next token would.
    pub has_tokens: bool,
    pub appends: bool,
    /// Why its results would change if it went in parts, if they would.
    pub is_whole_for: Option<&'static str>,
    pub has_query_lengths: bool,
}

/// A chunk, and the sequences that its rows belong to.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub chunk: Chunk,
    /// Whether the sequences lie along the token axis, and not along the batch axis.
    pub is_packed: bool,
    /// No sequence comes twice.
    pub arrivals: Vec<Arrival>,
}

/// One sequence's real rows of a chunk.
#[derive(Clone, Debug, PartialEq)]
pub struct Arrival {
    pub sequence: usize,
    /// Along the tensors' batch axis, and their token axis.
    pub batch: usize,
    pub rows: Range<usize>,
}

impl CacheConfig {
    pub(crate) fn chunk(&self, options: &Attention, inputs: &Inputs<Layout>) -> Result<Chunk> {
        if let Some((name, layout)) = inputs.iter().find(|(name, _)| !TENSORS.contains(name)) {
            let expected = format!("none: a cache takes only {}", TENSORS.join(", "));
            return Err(Error::argument(name, layout, expected));
        }
        let missing = |name| Error::argument(name, "none", "`q`, `k` and `v`, or `q` alone");
        let q = inputs.q.as_ref().ok_or_else(|| missing("q"))?;
        let [k, v] = match (&inputs.k, &inputs.v) {
            (Some(k), Some(v)) => [k.clone(), v.clone()],
            (None, None) => [self.head_dim, self.value_dim].map(|size| self.tokens_like(q, size)),
            (k, _) => return Err(missing(if k.is_none() { "k" } else { "v" })),
        };
        let lookahead = options.mask.lookahead.unwrap_or(0);
        if options.mask != (Mask { lookahead: options.mask.lookahead, ..Mask::none() }) {
            let expected = "none, causal or a lookahead: the cache's policy is the window";
            return Err(Error::argument("mask", format!("{:?}", options.mask), expected));
        }
        let refused = options.stats & (Stats::WEIGHTS | Stats::WIDTH_BY_POSITION);
        if !refused.is_empty() {
            return Err(Error::argument("stats", refused, "others from a cache"));
        }

        let policy = Mask { window: self.window, keep_first: self.kept(), ..Mask::none() };
        let (mask, bias, positions) = (None, None, None);
        let main = Inputs {
            k: Some(k.clone()),
            v: Some(v.clone()),
            mask,
            bias,
            positions,
            ..inputs.clone()
        };
        let problem = Problem::new(&options.unsaved().mask(policy.lookahead(lookahead)), &main)?;
        // Rows with no batch axis may be packed.
        let batch = if q.shape().len() < 4 { 1 } else { self.batch };
        for (name, layout, found, wanted) in
            [("k", k, problem.head_dim, self.head_dim), ("v", v, problem.value_dim, self.value_dim)]
        {
            let shape = [batch, self.kv_heads, problem.queries, wanted];
            let found = [problem.batch(), problem.kv_heads, problem.keys, found];
            if (layout.dtype(), found) != (self.dtype, shape) {
                // In the rank that was given, unless that has too few axes.
                let absent = shape.iter().take(4usize.saturating_sub(layout.shape().len()));
                let shape = &shape[absent.take_while(|&&len| len == 1).count()..];
                let expected = format!(
                    "{} for this cache and `q`, with heads before tokens",
                    Layout::new(self.dtype, shape)
                );
                let (name, layout) = if inputs.k.is_some() { (name, &layout) } else { ("q", q) };
                return Err(Error::argument(name, layout, expected));
            }
        }

        let has_tokens = inputs.k.is_some();
        let appends = has_tokens && options.appends;
        let reasons = [
            (has_tokens && !appends, "a step that does not append"),
            (has_tokens && lookahead > 0, "a lookahead"),
            (has_tokens && self.keep_heavy.is_some(), "`keep_heavy`"),
            (!options.stats.per_key().is_empty(), "a per-key statistic"),
        ];
        let is_whole_for = reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason));
        let has_query_lengths = inputs.query_lengths.is_some();
        let chunk = Chunk { problem, has_tokens, appends, is_whole_for, has_query_lengths };
        chunk.check_mask_and_bias(inputs)?;
        inputs
            .positions
            .iter()
            .try_for_each(|positions| self.check_tree(&chunk, positions, inputs))?;
        Ok(chunk)
    }

    /// The keys or values that would go with these queries.
    fn tokens_like(&self, q: &Layout, features: usize) -> Layout {
        let mut shape = q.shape().to_vec();
        for (axis, len) in shape.iter_mut().rev().enumerate() {
            *len = [features, *len, self.kv_heads, *len][axis.min(3)];
        }
        Layout::new(self.dtype, &shape)
    }

    fn check_tree(&self, chunk: &Chunk, positions: &Layout, inputs: &Inputs<Layout>) -> Result<()> {
        let problem = &chunk.problem;
        let expected = if positions.dtype() != DType::I32 {
            "i32"
        } else if chunk.appends || !chunk.has_tokens {
            "none, unless the step has `k` and `v` and is `without_appending`"
        } else if self.window.is_some()
            || inputs.alibi.is_some()
            || problem.stats().contains(Stats::MEAN_DISTANCE)
            || problem.options.functions().next().is_some()
        {
            "none beside a window, ALiBi, `mean_distance` or a function, which count a chunk's rows"
        } else {
            let rows = [problem.batch(), problem.queries];
            return require_broadcast("positions", positions, "[B, Nq]", &rows);
        };
        Err(Error::argument("positions", positions, expected))
    }

    /// A step of every sequence, in which each has so many of the chunk's rows.
    pub(crate) fn batch_step(&self, chunk: Chunk, tokens: impl Fn(usize) -> usize) -> Result<Step> {
        if chunk.problem.batch() != self.batch {
            let found = format!("rank {}", chunk.problem.row_shape.len() + 1);
            let expected = format!("a batch axis of {}, or a list of packed sequences", self.batch);
            return Err(Error::argument("q", found, expected));
        }
        let arrival = |sequence| Arrival { sequence, batch: sequence, rows: 0..tokens(sequence) };
        self.step(chunk, false, (0..self.batch).map(arrival).collect())
    }

    /// A step of these sequences, each with its number of tokens, one after another.
    pub(crate) fn packed_step(&self, chunk: Chunk, sequences: &[(usize, usize)]) -> Result<Step> {
        let Problem { queries, ref row_shape, .. } = chunk.problem;
        if row_shape.len() > 2 {
            return Err(Error::argument("q", "rank 4", "[H, N, D], with all sequences along N"));
        }
        if chunk.has_query_lengths {
            return Err(Error::argument("query_lengths", "a tensor", "none for packed sequences"));
        }
        let (mut arrivals, mut start) = (Vec::with_capacity(sequences.len()), 0usize);
        for &(sequence, tokens) in sequences {
            self.check_sequence(sequence)?;
            arrivals.push(Arrival {
                sequence,
                batch: 0,
                rows: start..start.saturating_add(tokens),
            });
            start = start.saturating_add(tokens);
        }
        if start > queries {
            let expected = format!("at most the {queries} rows of `q`");
            return Err(Error::argument("sequences", format!("{start} tokens"), expected));
        }
        let mut named: Vec<_> = sequences.iter().map(|(sequence, _)| sequence).collect();
        named.sort_unstable();
        if let Some(twice) = named.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::argument("sequences", format!("{} twice", twice[0]), "each once"));
        }
        self.step(chunk, true, arrivals)
    }

    fn step(&self, chunk: Chunk, is_packed: bool, arrivals: Vec<Arrival>) -> Result<Step> {
        let step = Step { chunk, is_packed, arrivals };
        let tokens = step.most_tokens();
        match step.chunk.is_whole_for.filter(|_| self.window.is_some()) {
            Some(reason) if tokens > self.tokens_at_once => {
                let expected = format!("at least {tokens}: with {reason}, a chunk goes in whole");
                Err(Error::argument("tokens_at_once", self.tokens_at_once, expected))
            }
            _ => Ok(step),
        }
    }

    /// With a window, the keys that a step of so many tokens can see.
    pub(crate) fn most_seen(&self, tokens: usize) -> Option<usize> {
        Some(self.fixed_slots() + self.window? - 1 + tokens)
    }
}

impl Chunk {
    fn check_mask_and_bias(&self, inputs: &Inputs<Layout>) -> Result<()> {
        let problem = &self.problem;
        for (name, tensor) in inputs.iter().filter(|(name, _)| matches!(*name, "mask" | "bias")) {
            if name == "bias" {
                require_float(name, tensor)?;
            } else if !matches!(tensor.dtype(), DType::Bool | DType::I32) {
                return Err(Error::argument(name, tensor, "bool, with true for visible"));
            }
            let Some(&columns @ 1..) = tensor.shape().last() else {
                return Err(Error::argument(name, tensor, "a column for each of the last keys"));
            };
            let pairs = [problem.batch(), problem.heads, problem.queries, columns];
            require_broadcast(name, tensor, "[B, H, Nq, columns]", &pairs)?;
        }
        Ok(())
    }

    /// The rows that are appended together and then attend, in turn.
    pub fn parts(&self, config: &CacheConfig) -> Vec<Range<usize>> {
        let problem = &self.problem;
        // Each query may be rotated twice.
        let words = problem.head_dim.max(record::WORDS + problem.value_dim);
        let token_bytes = (8 * problem.batch() * problem.heads * words).max(1);
        let at_once = match self.is_whole_for {
            Some(_) => problem.queries,
            None => config.tokens_at_once.min(PART_BYTES / token_bytes),
        };
        let (rows, at_once) = (problem.queries, at_once.max(1));
        (0..rows).step_by(at_once).map(|first| first..rows.min(first + at_once)).collect()
    }
}

impl Step {
    /// The most tokens that it may bring to one sequence, padding included.
    pub fn most_tokens(&self) -> usize {
        match (self.chunk.has_tokens, self.is_packed) {
            (false, _) => 0,
            (true, false) => self.chunk.problem.queries,
            (true, true) => {
                self.arrivals.iter().map(|arrival| arrival.rows.len()).max().unwrap_or(0)
            }
        }
    }

    /// Each sequence, with how many tokens a part brings to it.
    pub fn tokens_in(&self, part: &Range<usize>) -> Vec<(usize, usize)> {
        let tokens = |arrival: &Arrival| match self.chunk.has_tokens {
            true => arrival.within(part).len(),
            false => 0,
        };
        self.arrivals.iter().map(|arrival| (arrival.sequence, tokens(arrival))).collect()
    }

    /// The shape of a per-key result that has so many heads and columns.
    pub fn per_key_shape(&self, heads: usize, columns: usize) -> Vec<usize> {
        let rank = if self.is_packed { 3 } else { self.chunk.problem.row_shape.len() };
        [self.arrivals.len(), heads, columns][3 - rank..].to_vec()
    }
}

impl Arrival {
    /// Its rows in one part. Without any, the range is empty.
    pub fn within(&self, part: &Range<usize>) -> Range<usize> {
        let clamped = |row: usize| row.clamp(part.start, part.end);
        clamped(self.rows.start)..clamped(self.rows.end)
    }
}
