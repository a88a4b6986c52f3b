//! Where one sequence of a call lies in its tensors.

use crate::spec::Request;
use std::ops::Range;

/// The ranges lie along the token axis, and have any padding. The lengths count what is real.
#[derive(Clone)]
pub struct Sequence {
    pub query_rows: Range<usize>,
    pub key_rows: Range<usize>,
    pub queries: usize,
    pub keys: usize,
}

impl Sequence {
    /// The rows past the last packed sequence make one more, which is all padding.
    pub fn new(request: &Request<'_>, index: usize) -> Self {
        if index == request.problem.sequences() {
            let first = index.checked_sub(1).map_or(0, |last| request.query_rows(last).end);
            let query_rows = first..request.problem.queries;
            return Self { query_rows, key_rows: 0..0, queries: 0, keys: 0 };
        }
        Self {
            query_rows: request.query_rows(index),
            key_rows: request.key_rows(index),
            queries: request.query_length(index),
            keys: request.key_length(index),
        }
    }

    pub fn real_rows(&self) -> Range<usize> {
        self.query_rows.start..self.query_rows.start + self.queries
    }
}
