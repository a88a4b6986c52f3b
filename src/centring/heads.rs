//! Which rows of `q` and `k` belong together: those of one KV head of one sequence.

use crate::spec::{Problem, Request};
use crate::unpacking::SequenceKeys;

/// A head counts over sequences and KV heads, and a row over all of its tensor's axes but the last.
pub struct Heads<'a> {
    request: &'a Request<'a>,
    sequences: Vec<SequenceKeys<'a>>,
    /// The length of the token axis of `k`.
    slots: usize,
    /// For each slot of each page, the sequence that has a real key there.
    owners: Vec<Option<usize>>,
}

impl<'a> Heads<'a> {
    /// No two of the request's sequences share a page.
    pub fn new(request: &'a Request<'a>) -> Self {
        let shape = request.inputs.k.as_ref().expect("attention").shape();
        let (rows, slots) = (shape.iter().rev().skip(1).product::<usize>(), shape[shape.len() - 2]);
        let sequences = Vec::from_iter(
            (0..request.problem.sequences()).map(|index| SequenceKeys::new(request, index)),
        );
        let mut owners = vec![None; rows / request.problem.kv_heads];
        for (sequence, keys) in sequences.iter().enumerate() {
            for [page, slot] in keys.held.clone().map(|key| keys.place(key)) {
                owners[page * slots + slot] = Some(sequence);
            }
        }
        Self { request, sequences, slots, owners }
    }

    pub fn count(&self) -> usize {
        self.sequences.len() * self.request.problem.kv_heads
    }

    /// A head's rows of `q`.
    pub fn rows(&self, head: usize) -> impl Iterator<Item = usize> {
        let problem = &self.request.problem;
        let queries = self.request.query_rows(head / problem.kv_heads);
        let first = if problem.packing.is_some() { head % problem.kv_heads } else { head };
        (first * problem.group()..(first + 1) * problem.group())
            .flat_map(move |own| queries.clone().map(move |query| own * problem.queries + query))
    }

    /// The head of a row of `q`, unless it lies past the last start.
    pub fn of_row(&self, row: usize) -> Option<usize> {
        let problem @ Problem { queries, kv_heads, .. } = &self.request.problem;
        let head = row / (queries * problem.group());
        match problem.packing {
            Some(_) => Some(self.request.sequence_of(row % queries)? * kv_heads + head),
            None => Some(head),
        }
    }

    /// The head of a row of `k`, if it is a real key.
    pub fn of_key(&self, row: usize) -> Option<usize> {
        let (kv_heads, outer) = (self.request.problem.kv_heads, row / self.slots);
        let sequence = self.owners[outer / kv_heads * self.slots + row % self.slots]?;
        Some(sequence * kv_heads + outer % kv_heads)
    }

    /// The row of `k` that holds this key for a row of `q`.
    pub fn key_of(&self, row: usize, key: usize) -> Option<usize> {
        let (head, kv_heads) = (self.of_row(row)?, self.request.problem.kv_heads);
        let keys = &self.sequences[head / kv_heads];
        let [page, slot] = keys.held.contains(&key).then(|| keys.place(key))?;
        Some((page * kv_heads + head % kv_heads) * self.slots + slot)
    }
}
