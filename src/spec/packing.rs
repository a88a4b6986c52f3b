//! Sequences that lie one after another along the token axis, and the checks on their starts.

use super::values::integer;
use super::{DType, Inputs, KeyPlaces, Layout, Problem, Request, Stats, Tensor};
use crate::error::{Error, Result};
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Packing {
    pub sequences: usize,
    /// The mean number of queries, over the sequences that may have any. It chooses the kernel.
    pub typical_queries: usize,
}

impl Problem {
    pub fn sequences(&self) -> usize {
        self.packing.map_or(self.batch(), |packing| packing.sequences)
    }

    pub fn typical_queries(&self) -> usize {
        self.packing.map_or(self.queries, |packing| packing.typical_queries)
    }

    pub(super) fn read_packing(&mut self, q: &Layout, inputs: &Inputs<Layout>) -> Result<()> {
        let Some(starts) = &inputs.query_starts else {
            return inputs.key_starts.as_ref().map_or(Ok(()), |starts| {
                Err(Error::argument("key_starts", starts, "`query_starts` beside it"))
            });
        };
        let (DType::I32, &[len @ (1..)]) = (starts.dtype(), starts.shape()) else {
            return Err(Error::argument("query_starts", starts, "i32 [B + 1]"));
        };
        if inputs.key_starts.is_some() {
            Layout::require_like("key_starts", inputs.key_starts.as_ref(), Some(starts))?;
        }
        if q.shape().len() != 3 {
            let expected = "[H, N, D] beside `query_starts`, with all sequences along N";
            return Err(Error::argument("q", q, expected));
        }
        let sequences = len - 1;
        let typical_queries = self.queries.div_ceil(sequences.max(1));
        self.packing = Some(Packing { sequences, typical_queries });
        Ok(())
    }

    pub(super) fn check_packed_extras(&self, inputs: &Inputs<Layout>) -> Result<()> {
        let expected = "none beside `query_starts`";
        match inputs.iter().find(|(name, _)| matches!(*name, "mask" | "bias")) {
            _ if self.packing.is_none() => Ok(()),
            Some((name, layout)) => Err(Error::argument(name, layout, expected)),
            None if self.stats().contains(Stats::WEIGHTS) => {
                Err(Error::argument("stats", Stats::WEIGHTS, "no weights beside `query_starts`"))
            }
            None => Ok(()),
        }
    }
}

impl Request<'_> {
    /// A sequence's rows along the token axis of `q`, any padding included.
    pub fn query_rows(&self, sequence: usize) -> Range<usize> {
        between(&self.inputs.query_starts, sequence).unwrap_or(0..self.problem.queries)
    }

    /// The same for its keys. Only packed ones start anywhere but at 0.
    pub fn key_rows(&self, sequence: usize) -> Range<usize> {
        match self.problem.key_places {
            KeyPlaces::Packed { .. } => {
                between(&self.inputs.key_starts, sequence).unwrap_or(self.query_rows(sequence))
            }
            _ => 0..self.problem.keys,
        }
    }

    /// The packed sequence that has this row of `q`. None has those past the last start.
    pub fn sequence_of(&self, query: usize) -> Option<usize> {
        let (mut low, mut high) = (0, self.problem.sequences());
        while low < high {
            let middle = low.midpoint(high);
            if self.query_rows(middle).end <= query { low = middle + 1 } else { high = middle }
        }
        (low < self.problem.sequences()).then_some(low)
    }

    /// Checks the starts, and the lengths against them. The problem then learns their sizes.
    pub(super) fn check_starts(&mut self) -> Result<()> {
        let (Some(packing), Some(starts)) = (self.problem.packing, &self.inputs.query_starts)
        else {
            return Ok(());
        };
        check_rising("query_starts", starts, self.problem.queries, "queries")?;
        if let KeyPlaces::Packed { total, .. } = self.problem.key_places {
            let own = self.inputs.key_starts.as_ref().map(|starts| ("key_starts", starts));
            let (name, starts) = own.unwrap_or(("query_starts", starts));
            check_rising(name, starts, total, "keys")?;
        }

        let (mut queries, mut with_queries, mut most_keys) = (0, 0, 0);
        for sequence in 0..packing.sequences {
            let (query_rows, key_rows) = (self.query_rows(sequence), self.key_rows(sequence));
            for (name, length, rows) in [
                ("query_lengths", self.query_length(sequence), query_rows.len()),
                ("key_lengths", self.key_length(sequence), key_rows.len()),
            ] {
                if length > rows {
                    let expected = format!("a length from 0 to {rows}, as the starts allow");
                    return Err(Error::argument(
                        name,
                        format!("{length} at [{sequence}]"),
                        expected,
                    ));
                }
            }
            queries += query_rows.len();
            with_queries += usize::from(!query_rows.is_empty());
            most_keys = most_keys.max(key_rows.len());
        }
        if most_keys > self.problem.keys {
            let expected = format!("at least the {most_keys} keys of the longest sequence");
            return Err(Error::argument("most_keys", self.problem.keys, expected));
        }
        if let KeyPlaces::Packed { .. } = self.problem.key_places {
            (self.problem.keys, self.problem.held_keys) = (most_keys, 0..most_keys);
        }
        let typical_queries = queries.div_ceil(with_queries.max(1));
        self.problem.packing = Some(Packing { typical_queries, ..packing });
        Ok(())
    }
}

fn between(starts: &Option<Tensor<'_>>, sequence: usize) -> Option<Range<usize>> {
    Some(integer(starts, sequence)?..integer(starts, sequence + 1)?)
}

fn check_rising(name: &'static str, starts: &Tensor<'_>, total: usize, what: &str) -> Result<()> {
    let mut allowed = 0..=0;
    for (index, &start) in starts.as_array::<i32>()?.iter().enumerate() {
        if !allowed.contains(&i64::from(start)) {
            let expected =
                format!("starts that begin at 0, never fall, and end by the {total} {what}");
            return Err(Error::argument(name, format!("{start} at [{index}]"), expected));
        }
        allowed = i64::from(start)..=total as i64;
    }
    Ok(())
}
