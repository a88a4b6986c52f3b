//! Checks that options, shapes and types fit together, and names the sizes.

use super::attention::MAX_POSITION;
use super::{Attention, Backward, DType, Inputs, KeyPlaces, Layout, Packing, Stats};
use crate::error::{Error, Result};
use crate::functions::MaskTiles;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Attention,
    Softmax,
    RowEntropy,
}

/// A call that passed every check that needs no tensor's values.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub operation: Operation,
    /// Its `stats` include those that the operation always gives.
    pub options: Attention,
    /// That of `q` or of the scores.
    pub dtype: DType,
    /// Those of `k` and `v`. One that is absent has the type of the one before.
    pub kv_dtypes: [DType; 2],
    /// The shape of a per-row result, in the rank that the caller used.
    pub row_shape: Vec<usize>,
    /// The axes before the heads: one, or more for scores of rank 5 and up.
    pub batch_shape: Vec<usize>,
    pub heads: usize,
    pub kv_heads: usize,
    /// Where sequences are packed, those of all of them, and the batch is 1.
    pub queries: usize,
    /// The length of the whole key sequence. Where keys are packed, the most that one may have.
    pub keys: usize,
    /// The part of that sequence which `k` and `v` hold.
    pub held_keys: Range<usize>,
    /// 0 without `q` and `k`.
    pub head_dim: usize,
    /// 0 without `v`.
    pub value_dim: usize,
    pub packing: Option<Packing>,
    pub key_places: KeyPlaces,
    pub backward: Option<Backward>,
    /// Whether a product takes f32 numbers in a call of a narrower type, as with an f32 `d_out`.
    pub has_f32_operand: bool,
    /// The `b` of its first sequence. It is not 0 where the call stands in for a part of another.
    pub first_sequence: usize,
    /// Those of the mask function, where the host knows them.
    pub mask_tiles: Option<MaskTiles>,
}

impl Problem {
    pub fn new(options: &Attention, inputs: &Inputs<Layout>) -> Result<Self> {
        let mut problem = Self::from_main_tensors(options, inputs)?;
        problem.check_extras(inputs)?;
        problem.backward = Backward::of(&problem, inputs)?;
        problem.check_storage_has_gradients(inputs)?;
        let is_wider = |d_out: &Layout| d_out.dtype().size() > problem.dtype.size();
        problem.has_f32_operand = inputs.d_out.as_ref().is_some_and(is_wider);
        Ok(problem)
    }

    /// A problem whose `k` and `v` start at `first_key` of `total_keys`.
    pub fn shard(
        options: &Attention,
        inputs: &Inputs<Layout>,
        first_key: usize,
        total_keys: usize,
    ) -> Result<Self> {
        if let Some((name, layout)) = inputs.incoming_gradient() {
            return Err(Error::argument(name, layout, "none: a partial result has no gradients"));
        }
        let mut problem = Self::from_main_tensors(&options.unsaved(), inputs)?;
        if problem.operation != Operation::Attention {
            return Err(Error::argument("q", "none", "`q` and `k` for a partial result"));
        }
        if options.stats != options.stats.per_row() {
            return Err(Error::argument(
                "stats",
                options.stats,
                "only per-row ones in a partial result",
            ));
        }
        let held = first_key..first_key.saturating_add(problem.shard_keys().1);
        if held.end > total_keys {
            let expected = format!("at least {}, since `k` holds keys {held:?}", held.end);
            return Err(Error::argument("total_keys", total_keys, expected));
        }
        problem.set_shard_keys(held, total_keys);
        problem.check_extras(inputs)?;
        Ok(problem)
    }

    pub fn batch(&self) -> usize {
        self.batch_shape.iter().product()
    }

    pub fn rows(&self) -> usize {
        self.row_shape.iter().product()
    }

    /// Whether any row has a result. Rows of no keys can be countless and yet have none.
    pub fn has_row_results(&self) -> bool {
        let columns = self.keys + self.value_dim + self.top_keys();
        self.rows() > 0 && (columns > 0 || !self.stats().per_row().is_empty())
    }

    pub(super) fn require_one_batch_axis(&self, what: &str) -> Result<()> {
        match self.batch_shape.len() {
            1 => Ok(()),
            axes => Err(Error::argument(
                "scores",
                format!("rank {}", axes + 3),
                format!("at most 4 for {what}"),
            )),
        }
    }

    /// Query heads that share one KV head.
    pub fn group(&self) -> usize {
        self.heads.checked_div(self.kv_heads).unwrap_or(1).max(1)
    }

    /// The rows that share each read of a KV head, in a typical sequence.
    pub fn rows_per_kv_head(&self) -> usize {
        self.typical_queries() * self.group()
    }

    pub fn stats(&self) -> Stats {
        self.options.stats
    }

    /// How many each row lists, or 0 if none were asked for.
    pub fn top_keys(&self) -> usize {
        if self.stats().intersects(Stats::TOP) { self.options.top } else { 0 }
    }

    /// Whether some first keys are exempt from a window.
    pub fn keeps_first_keys(&self) -> bool {
        self.options.mask.window.is_some() && self.options.mask.keep_first > 0
    }

    /// Whether any result depends on where a sequence's left padding ends.
    pub fn counts_from_first_key(&self) -> bool {
        self.keeps_first_keys() || self.stats().intersects(Stats::PREFIX_MASS | Stats::SUMMARIES)
    }

    pub fn scale(&self) -> f64 {
        self.options.scale.map_or(1.0 / (self.head_dim.max(1) as f64).sqrt(), f64::from)
    }

    /// The shape of a result with `columns` values a row.
    pub fn result_shape(&self, columns: usize) -> Vec<usize> {
        [&self.row_shape[..], &[columns]].concat()
    }

    /// How far from 1 rounding alone may take the sum of a row of given weights: each weight's
    /// own rounding, that of f16's subnormals, and that of the f32 sum which normalised them.
    pub fn weight_sum_slack(&self) -> f32 {
        self.slack_of(self.dtype)
    }

    /// The same for a row in which every weight, as f32, ends in this many zero bits. They show that
    /// it was widened from a type with coarser rounding.
    pub fn slack_of_row(&self, trailing_zeros: u32) -> f32 {
        match (self.dtype, trailing_zeros) {
            (DType::F32, 16..) => self.slack_of(DType::BF16).max(self.slack_of(DType::F16)),
            (DType::F32, 13..) => self.slack_of(DType::F16),
            _ => self.weight_sum_slack(),
        }
    }

    fn slack_of(&self, dtype: DType) -> f32 {
        let keys = self.keys as f32;
        let storage = match dtype {
            DType::F16 => half::f16::EPSILON.to_f32() + keys * 2f32.powi(-25),
            DType::BF16 => half::bf16::EPSILON.to_f32(),
            _ => f32::EPSILON,
        };
        storage + f32::EPSILON * (4.0 + keys.sqrt() / 2.0)
    }

    fn from_main_tensors(options: &Attention, inputs: &Inputs<Layout>) -> Result<Self> {
        options.check()?;
        let (name, first) = inputs.first().ok_or_else(|| {
            Error::argument("q", "none", "`q` and `k`, or `scores`, or `weights`")
        })?;
        let (operation, ranks, form, implied) = match name {
            "q" => {
                (Operation::Attention, 2..=4, "[B, H, N, D], [H, N, D] or [N, D]", Stats::empty())
            }
            "scores" => (Operation::Softmax, 1..=usize::MAX, "at least one axis", Stats::WEIGHTS),
            _ => (Operation::RowEntropy, 1..=usize::MAX, "at least one axis", Stats::ENTROPY),
        };
        let belongs = |other: &str| match other {
            "q" | "scores" | "weights" => other == name,
            "k" | "v" | "query_starts" | "key_starts" | "page_table" | "k_scale" | "v_scale" => {
                operation == Operation::Attention
            }
            "positions" => false,
            _ => operation != Operation::RowEntropy,
        };
        if let Some((stray, layout)) = inputs.iter().find(|(other, _)| !belongs(other)) {
            return Err(Error::argument(stray, layout, format!("no such tensor beside `{name}`")));
        }
        require_float(name, first)?;
        if !ranks.contains(&first.shape().len()) {
            return Err(Error::argument(name, first, form));
        }
        let options = options.clone().stats(options.stats.with_ingredients() | implied);
        if operation == Operation::RowEntropy && options != Attention::new().stats(implied) {
            return Err(Error::argument(name, "options", "none, since it gives only the entropy"));
        }

        let padded = pad(first.shape());
        let (batch_shape, &[heads, queries, columns]) = padded.split_last_chunk().expect("padded");
        let mut problem = Self {
            operation,
            options,
            dtype: first.dtype(),
            kv_dtypes: [first.dtype(); 2],
            row_shape: first.shape()[..first.shape().len() - 1].to_vec(),
            batch_shape: batch_shape.to_vec(),
            heads,
            kv_heads: heads,
            queries,
            keys: columns,
            held_keys: 0..columns,
            head_dim: 0,
            value_dim: 0,
            packing: None,
            key_places: KeyPlaces::Dense,
            backward: None,
            has_f32_operand: false,
            first_sequence: 0,
            mask_tiles: None,
        };
        if operation == Operation::Attention {
            problem.read_keys_and_values(first, inputs)?;
        }
        Ok(problem)
    }

    fn check_extras(&self, inputs: &Inputs<Layout>) -> Result<()> {
        let rows = [&self.batch_shape[..], &[self.heads, self.queries]].concat();
        let pairs = [&rows[..], &[self.keys]].concat();
        self.check_size(&rows)?;
        self.check_packed_extras(inputs)?;
        self.options.check_tables(inputs)?;
        super::dropout::check_seed(inputs)?;
        if self.stats().intersects(Stats::SUMMARIES) {
            self.require_one_batch_axis("a summary")?;
        }
        for (name, tensor) in inputs.iter() {
            let dtype = tensor.dtype();
            match name {
                "mask" if !matches!(dtype, DType::Bool | DType::I32) => {
                    let expected = "bool, with true for visible (an additive mask goes in `bias`)";
                    return Err(Error::argument(name, tensor, expected));
                }
                "key_lengths" | "query_lengths" if dtype != DType::I32 => {
                    return Err(Error::argument(name, tensor, "i32"));
                }
                "bias" | "temperature" | "sink" | "alibi" => require_float(name, tensor)?,
                _ => {}
            }
            match name {
                "mask" | "bias" => require_broadcast(name, tensor, "[B, H, Nq, Nk]", &pairs)?,
                "temperature" => require_broadcast(name, tensor, "[B, H, Nq]", &rows)?,
                "sink" | "alibi" => require_list(name, tensor, "head", self.heads)?,
                "key_lengths" | "query_lengths" => {
                    require_list(name, tensor, "sequence", self.sequences())?
                }
                _ => {}
            }
        }
        if self.options.softmax_1 && inputs.sink.is_some() {
            return Err(Error::argument(
                "sink",
                "a tensor and the softmax_1 option",
                "only one of them",
            ));
        }
        if self.options.temperature.is_some() && inputs.temperature.is_some() {
            return Err(Error::argument(
                "temperature",
                "a tensor and an option",
                "only one of them",
            ));
        }
        Ok(())
    }

    /// After this, no product of the problem's sizes overflows.
    fn check_size(&self, rows: &[usize]) -> Result<()> {
        for (what, len) in
            [("the number of queries", self.queries), ("the number of keys", self.keys)]
        {
            Error::check_limit(what, len as u64, "max_position", MAX_POSITION)?;
        }
        let of_all_keys = self.stats() - self.stats().per_row() - Stats::TOP;
        let weights = if self.packing.is_none() && !of_all_keys.is_empty() { self.keys } else { 0 };
        let record = self.value_dim + super::record::WORDS + 2 * self.top_keys();
        let widest = record.max(weights) as u64;
        let bytes =
            rows.iter().fold(8 * widest, |bytes, &len| bytes.saturating_mul(len.max(1) as u64));
        Error::check_limit("the result", bytes, "addressable_bytes", isize::MAX as u64)
    }
}

/// The shape with leading axes of 1, to make at least four.
pub(super) fn pad(shape: &[usize]) -> Vec<usize> {
    [&[1; 4][shape.len().min(4)..], shape].concat()
}

pub(super) fn require_float(name: &'static str, tensor: &Layout) -> Result<()> {
    if tensor.dtype().is_float() {
        return Ok(());
    }
    Err(Error::argument(name, tensor, "f32, f16 or bf16"))
}

pub(super) fn require_broadcast(
    name: &'static str,
    tensor: &Layout,
    axes: &str,
    to: &[usize],
) -> Result<()> {
    let shape = tensor.shape();
    let mut pairs = shape.iter().rev().zip(to.iter().rev());
    if shape.len() <= to.len() && pairs.all(|(&len, &wanted)| len == 1 || len == wanted) {
        return Ok(());
    }
    Err(Error::argument(name, tensor, format!("a shape that broadcasts to {axes} = {to:?}")))
}

fn require_list(name: &'static str, tensor: &Layout, per: &str, len: usize) -> Result<()> {
    if tensor.shape() == [len] || (tensor.shape().is_empty() && len == 1) {
        return Ok(());
    }
    Err(Error::argument(name, tensor, format!("shape [{len}], one value per {per}")))
}
