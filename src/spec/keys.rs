//! How a call's keys and values are stored, and the checks on that.

use super::attention::MAX_POSITION;
use super::problem::{pad, require_broadcast, require_float};
use super::{DType, Inputs, Layout, Problem, Request};
use crate::error::{Error, Result};
use std::ops::Range;

pub(super) const MAX_FEATURES: usize = 1024;
/// How many features share a scale, unless a whole key does.
pub const SCALED_FEATURES: usize = 32;

/// Where a sequence's keys lie in `k` and `v`.
#[derive(Clone, Debug, PartialEq)]
pub enum KeyPlaces {
    /// At the sequence's index of the batch axis.
    Dense,
    /// At its start along a token axis of `total` keys, of which `k` and `v` have those `held`.
    Packed { total: usize, held: Range<usize> },
    /// In a pool of so many pages. A sequence's row of the table starts at its first held key.
    Paged { pages: usize, page_size: usize },
}

impl Problem {
    /// Whether `q`, `k` and `v` have one type.
    pub fn has_one_type(&self) -> bool {
        self.kv_dtypes == [self.dtype; 2]
    }

    pub fn is_quantised(&self) -> bool {
        self.kv_dtypes.iter().any(|dtype| dtype.is_quantised())
    }

    /// The keys that a partial result covers, and how many there are in all. Packed keys count along
    /// the token axis, and others along each sequence.
    pub fn shard_keys(&self) -> (Range<usize>, usize) {
        match &self.key_places {
            KeyPlaces::Packed { total, held } => (held.clone(), *total),
            _ => (self.held_keys.clone(), self.keys),
        }
    }

    pub(super) fn set_shard_keys(&mut self, held: Range<usize>, total: usize) {
        if let KeyPlaces::Packed { .. } = self.key_places {
            self.keys = total.min(self.options.most_keys.unwrap_or(total));
            (self.held_keys, self.key_places) = (0..self.keys, KeyPlaces::Packed { total, held });
        } else {
            (self.keys, self.held_keys) = (total, held);
        }
    }

    pub(super) fn read_keys_and_values(
        &mut self,
        q: &Layout,
        inputs: &Inputs<Layout>,
    ) -> Result<()> {
        let k = inputs.k.as_ref().ok_or_else(|| Error::argument("k", "none", "keys for `q`"))?;
        self.read_packing(q, inputs)?;
        self.head_dim = features_of("q", q)?;
        let [pages, kv_heads, rows, features] = self.shape_of_keys("k", k, q, inputs)?;
        if features != self.head_dim {
            let expected = format!("the head size of `q`, {}", self.head_dim);
            return Err(Error::argument("k", k, expected));
        }
        if !self.heads.is_multiple_of(kv_heads) {
            let expected = format!("a number of heads that divides the {} of `q`", self.heads);
            return Err(Error::argument("k", k, expected));
        }
        (self.kv_heads, self.kv_dtypes) = (kv_heads, [k.dtype(); 2]);
        check_scale("k_scale", inputs.k_scale.as_ref(), Some(k))?;

        let mut keys = rows;
        if let Some(table) = &inputs.page_table {
            keys = self.table_width(table, inputs)?.saturating_mul(rows);
            self.key_places = KeyPlaces::Paged { pages, page_size: rows };
        } else if self.packing.is_some() {
            Error::check_limit("the number of keys", rows as u64, "max_position", MAX_POSITION)?;
            self.key_places = KeyPlaces::Packed { total: rows, held: 0..rows };
        }
        self.set_shard_keys(0..keys, keys);

        if let Some(v) = &inputs.v {
            let [outer @ .., value_dim] = self.shape_of_keys("v", v, q, inputs)?;
            if outer != [pages, kv_heads, rows] {
                let expected = format!("the heads and length of `k`, which is {k}");
                return Err(Error::argument("v", v, expected));
            }
            (self.value_dim, self.kv_dtypes[1]) = (value_dim, v.dtype());
        } else if self.stats().is_empty() && inputs.incoming_gradient().is_none() {
            return Err(Error::argument("stats", "none", "at least one, since there is no `v`"));
        }
        check_scale("v_scale", inputs.v_scale.as_ref(), inputs.v.as_ref())
    }

    /// That of `k` or `v`, with four axes.
    fn shape_of_keys(
        &self,
        name: &'static str,
        tensor: &Layout,
        q: &Layout,
        inputs: &Inputs<Layout>,
    ) -> Result<[usize; 4]> {
        if !tensor.dtype().is_float() && !tensor.dtype().is_quantised() {
            return Err(Error::argument(name, tensor, "f32, f16, bf16, i8 or fp8"));
        }
        let shape = pad(tensor.shape());
        let like_q = |what| format!("the {what} of `q`, which is {q}");
        let fault = match inputs.page_table {
            Some(_) if tensor.shape().len() != 4 || shape[0] == 0 || shape[2] == 0 => {
                Some("a pool beside `page_table`: [pages, Hkv, S, D], with no empty axis".into())
            }
            Some(_) => None,
            None if tensor.shape().len() != q.shape().len() => Some(like_q("rank")),
            None => (shape[0] != self.batch()).then(|| like_q("batch size")),
        };
        match fault {
            Some(expected) => Err(Error::argument(name, tensor, expected)),
            None => Ok([shape[0], shape[1], shape[2], features_of(name, tensor)?]),
        }
    }

    fn table_width(&self, table: &Layout, inputs: &Inputs<Layout>) -> Result<usize> {
        if let Some(starts) = &inputs.key_starts {
            return Err(Error::argument("key_starts", starts, "none beside `page_table`"));
        }
        if inputs.key_lengths.is_none() {
            return Err(Error::argument("key_lengths", "none", "lengths beside `page_table`"));
        }
        match (table.dtype(), table.shape()) {
            (DType::I32, &[sequences, width]) if sequences == self.sequences() => Ok(width),
            _ => {
                let expected = format!("i32 [{}, P], a row per sequence", self.sequences());
                Err(Error::argument("page_table", table, expected))
            }
        }
    }

    pub(super) fn check_storage_has_gradients(&self, inputs: &Inputs<Layout>) -> Result<()> {
        let lacking = ["page_table", "k_scale", "v_scale"];
        match inputs.iter().find(|(name, _)| lacking.contains(name)) {
            Some((name, layout)) if self.needs_gradients() => {
                Err(Error::argument(name, layout, "none in a call that has gradients"))
            }
            _ => Ok(()),
        }
    }
}

fn features_of(name: &'static str, tensor: &Layout) -> Result<usize> {
    let features = pad(tensor.shape())[3];
    if !(1..=MAX_FEATURES).contains(&features) {
        return Err(Error::argument(name, tensor, format!("a last axis of 1 to {MAX_FEATURES}")));
    }
    Ok(features)
}

fn check_scale(name: &'static str, scale: Option<&Layout>, of: Option<&Layout>) -> Result<()> {
    match (scale, of.filter(|tensor| tensor.dtype().is_quantised())) {
        (None, None) => Ok(()),
        (Some(scale), None) => Err(Error::argument(name, scale, "none: it goes with i8 or fp8")),
        (None, Some(tensor)) => {
            Err(Error::argument(name, "none", format!("a scale for {tensor}, even if it is 1")))
        }
        (Some(scale), Some(tensor)) => {
            require_float(name, scale)?;
            let (features, outer) = tensor.shape().split_last().expect("checked");
            let blocks = [outer, &[features.div_ceil(SCALED_FEATURES)]].concat();
            require_broadcast(name, scale, "a scale per 32 features", &blocks)
        }
    }
}

impl Request<'_> {
    pub(super) fn check_page_table(&self) -> Result<()> {
        let (KeyPlaces::Paged { pages, page_size }, Some(table)) =
            (&self.problem.key_places, &self.inputs.page_table)
        else {
            return Ok(());
        };
        for (sequence, row) in table.as_array::<i32>()?.outer_iter().enumerate() {
            let held = self.key_length(sequence).saturating_sub(self.problem.held_keys.start);
            let mut in_use = row.iter().take(held.div_ceil(*page_size)).enumerate();
            let is_outside = |page: i32| !usize::try_from(page).is_ok_and(|page| page < *pages);
            if let Some((entry, page)) = in_use.find(|(_, page)| is_outside(**page)) {
                let found = format!("{page} at [{sequence}, {entry}]");
                let expected = format!("a page from 0 to {}", pages - 1);
                return Err(Error::argument("page_table", found, expected));
            }
        }
        Ok(())
    }
}
