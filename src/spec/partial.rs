//! Results over part of the keys, and the checks on joining them.

use super::{Attention, KeyPlaces, Problem, Request, record};
use crate::error::{Error, Result};
use std::ops::Range;

/// Attention over some of the keys, from [`Attention::partial`](crate::Attention::partial).
///
/// It is f32 whatever the inputs' type, lives on the host, and belongs to no backend: parts made
/// on different devices [`merge`](crate::merge) on any of them. [`to_bytes`](Self::to_bytes)
/// takes one to another process. For device tensors see [`Gpu::plan_partial`](crate::Gpu::plan_partial).
#[derive(Clone, Debug)]
pub struct Partial {
    /// It says nothing of how keys were stored, or of which were held; `keys` stands in for that.
    pub(crate) problem: Problem,
    pub(crate) sink: Option<Vec<f32>>,
    /// One record a row.
    pub(crate) records: Vec<f32>,
    /// What each record's largest logit lacks, since f32 could not hold the sum. Usually empty.
    pub(crate) shifts: Vec<f64>,
    pub(super) keys: Vec<Range<usize>>,
}

impl Partial {
    /// The ranges of keys that it covers, in order.
    pub fn keys(&self) -> &[Range<usize>] {
        &self.keys
    }

    pub(crate) fn new(request: &Request<'_>, records: Vec<f32>) -> Self {
        let Request { problem, inputs } = request;
        let (held, total) = problem.shard_keys();
        Self {
            problem: Problem {
                keys: total,
                held_keys: 0..0,
                kv_dtypes: [problem.dtype; 2],
                key_places: KeyPlaces::Dense,
                packing: None,
                options: Attention {
                    mask_tiles: None,
                    // With the seed that was used, which a tensor may have given.
                    dropout: request.dropout().or(problem.options.dropout),
                    ..problem.options.clone()
                },
                mask_tiles: None,
                ..problem.clone()
            },
            sink: inputs.sink.as_ref().map(|sink| sink.to_f32().into_iter().collect()),
            records,
            shifts: Vec::new(),
            keys: Some(held).into_iter().filter(|keys| !keys.is_empty()).collect(),
        }
    }

    /// Checks that the parts belong together, and describes their union, with no records yet.
    pub(crate) fn union(parts: &[Self]) -> Result<Self> {
        let first =
            parts.first().ok_or_else(|| Error::argument("partials", "none", "at least one"))?;
        for (index, part) in parts.iter().enumerate() {
            if let Some(difference) = part.difference_from(first) {
                let found = format!("part {index} with {difference} than part 0");
                return Err(Error::argument("partials", found, "parts of one call"));
            }
        }
        let mut ranges: Vec<_> = parts.iter().flat_map(|part| part.keys.clone()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        let mut keys: Vec<Range<usize>> = Vec::new();
        for range in ranges {
            match keys.last_mut() {
                Some(last) if range.start < last.end => {
                    let found = format!("keys {:?} twice", range.start..range.end.min(last.end));
                    return Err(Error::argument("partials", found, "disjoint keys"));
                }
                Some(last) if range.start == last.end => last.end = range.end,
                _ => keys.push(range),
            }
        }
        Ok(Self {
            problem: first.problem.clone(),
            sink: first.sink.clone(),
            records: Vec::new(),
            shifts: Vec::new(),
            keys,
        })
    }

    pub(crate) fn check_complete(&self) -> Result<()> {
        let total = self.problem.keys;
        if self.keys.iter().map(Range::len).sum::<usize>() == total {
            return Ok(());
        }
        Err(Error::argument(
            "partials",
            format!("keys {:?}", self.keys),
            format!("all of 0..{total}"),
        ))
    }

    fn difference_from(&self, other: &Self) -> Option<&'static str> {
        if self.problem.options != other.problem.options {
            Some("other options")
        } else if self.problem != other.problem {
            Some("another shape, type or `total_keys`")
        } else if self.sink != other.sink {
            Some("another `sink`")
        } else if !self.temperatures().eq(other.temperatures()) {
            Some("another `temperature`")
        } else {
            None
        }
    }

    fn temperatures(&self) -> impl Iterator<Item = f32> {
        let rows = self.records.chunks_exact(record::WORDS + self.problem.value_dim);
        rows.map(|row| row[record::TEMPERATURE])
    }
}
