//! The shapes and options of the benchmark cases.

use crate::options::Options;
use attnscope::{DType, Inputs, Layout};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Attention { kv_heads: usize, head_dim: usize, value_dim: usize },
    Softmax,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub name: &'static str,
    pub operation: Operation,
    pub dtype: DType,
    pub batch: usize,
    pub heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub options: Options,
}

pub fn named_cases() -> Vec<Case> {
    let attention =
        |kv_heads, head_dim| Operation::Attention { kv_heads, head_dim, value_dim: head_dim };
    let prefill = Case {
        name: "prefill",
        operation: attention(8, 64),
        dtype: DType::F32,
        batch: 1,
        heads: 8,
        queries: 1024,
        keys: 1024,
        options: Options::default(),
    };
    vec![
        prefill,
        Case { name: "causal", options: Options { causal: true, ..prefill.options }, ..prefill },
        Case {
            name: "decode",
            operation: attention(8, 128),
            heads: 32,
            queries: 1,
            keys: 8192,
            ..prefill
        },
        Case {
            name: "softmax",
            operation: Operation::Softmax,
            heads: 1,
            queries: 4096,
            keys: 4096,
            ..prefill
        },
    ]
}

impl Case {
    pub fn layouts(&self) -> Inputs<Layout> {
        let layout =
            |heads, rows, columns| Layout::new(self.dtype, &[self.batch, heads, rows, columns]);
        match self.operation {
            Operation::Attention { kv_heads, head_dim, value_dim } => Inputs::new(
                layout(self.heads, self.queries, head_dim),
                layout(kv_heads, self.keys, head_dim),
                layout(kv_heads, self.keys, value_dim),
            ),
            Operation::Softmax => Inputs::from_scores(layout(self.heads, self.queries, self.keys)),
        }
    }

    /// Where a query stands among the keys.
    pub fn position(&self, query: usize) -> i64 {
        self.options.query_offset.unwrap_or(self.keys as i64 - self.queries as i64) + query as i64
    }
}
