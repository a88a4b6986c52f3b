//! The cases that stand for each kind of call in a table of tuned kernels.

use super::case::small_case;
use super::{Case, Operation};
use crate::Gpu;

/// A kind of call whose kernel can be tuned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallKind {
    /// Causal attention with many queries.
    Prefill,
    /// One query on many keys, with 1, 4 and 8 query heads to a KV head.
    Decode,
    /// The backward pass of causal attention.
    Gradients,
    /// A softmax of rows of 1,024, 8,192 and 32,768 scores.
    Softmax,
}

impl CallKind {
    /// The cases to [race](super::Race) on, in f32 and each with a name for people. They are large
    /// enough to fill `gpu`.
    pub fn cases(self, gpu: &Gpu, head_dims: &[usize]) -> Vec<(String, Case)> {
        let (kv_heads, tokens) = if gpu.is_software() { (2, 256) } else { (16, 2048) };
        let attention = |name: &str, case: &str, group: usize, [queries, keys]: [usize; 2]| {
            let of_size = |&head_dim: &usize| {
                let operation = Operation::Attention { kv_heads, head_dim, value_dim: head_dim };
                let heads = kv_heads * group;
                let case = Case { operation, heads, queries, keys, ..small_case(case) };
                (format!("{name}, D{head_dim}"), case)
            };
            head_dims.iter().map(of_size).collect::<Vec<_>>()
        };
        let decode = |group| {
            attention(&format!("decode, groups of {group}"), "decode", group, [1, 4 * tokens])
        };
        let softmax = |keys: usize| {
            let case =
                Case { queries: kv_heads * tokens * 512 / keys, keys, ..small_case("softmax") };
            (format!("softmax, {keys} keys"), case)
        };
        match self {
            Self::Prefill => attention("prefill", "causal", 2, [tokens; 2]),
            Self::Gradients => attention("gradients", "causal-backward", 2, [tokens; 2]),
            Self::Decode => [1, 4, 8].into_iter().flat_map(decode).collect(),
            Self::Softmax => [1024, 8192, 32_768].map(softmax).into(),
        }
    }
}
