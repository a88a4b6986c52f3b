//! The calls that `tune` times, one for each kind in the table.

use crate::workload::{Case, Operation, small_case};
use attnscope::{DType, Gpu};
use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;

#[derive(clap::Args)]
pub struct CaseFlags {
    /// The kinds of call to tune
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "prefill,decode,gradients,softmax")]
    kind: Vec<Kind>,
    /// The storage types to tune for
    #[arg(long, value_name = "TYPE", value_enum, value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "f32,f16,bf16")]
    dtype: Vec<Float>,
    /// The head sizes to tune for
    #[arg(long, value_name = "D", value_delimiter = ',', default_value = "64,128")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=512))]
    head_dim: Vec<usize>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Prefill,
    Decode,
    Gradients,
    Softmax,
}

#[derive(Clone, Copy, ValueEnum)]
enum Float {
    F32,
    F16,
    Bf16,
}

impl CaseFlags {
    /// Each with a name for people.
    pub fn cases(&self, gpu: &Gpu) -> Vec<(String, Case)> {
        let shapes = self.kind.iter().flat_map(|&kind| self.shapes(kind, gpu.is_software()));
        let in_each_type = |(name, case): (String, Case)| {
            self.dtype.iter().map(move |&float| {
                let dtype = [DType::F32, DType::F16, DType::BF16][float as usize];
                (name.clone(), Case { dtype, ..case })
            })
        };
        shapes.flat_map(in_each_type).collect()
    }

    /// Large enough to fill a GPU, or a software driver's few cores.
    fn shapes(&self, kind: Kind, is_software: bool) -> Vec<(String, Case)> {
        let (kv_heads, tokens) = if is_software { (2, 256) } else { (16, 2048) };
        let attention = |name: &str, case: &str, group: usize, [queries, keys]: [usize; 2]| {
            let of_size = |&head_dim: &usize| {
                let operation = Operation::Attention { kv_heads, head_dim, value_dim: head_dim };
                let heads = kv_heads * group;
                let case = Case { operation, heads, queries, keys, ..small_case(case) };
                (format!("{name}, D{head_dim}"), case)
            };
            self.head_dim.iter().map(of_size).collect::<Vec<_>>()
        };
        let decode = |group| {
            attention(&format!("decode, groups of {group}"), "decode", group, [1, 4 * tokens])
        };
        let softmax = |keys: usize| {
            let case =
                Case { queries: kv_heads * tokens * 512 / keys, keys, ..small_case("softmax") };
            (format!("softmax, {keys} keys"), case)
        };
        match kind {
            Kind::Prefill => attention("prefill", "causal", 2, [tokens; 2]),
            Kind::Gradients => attention("gradients", "causal-backward", 2, [tokens; 2]),
            Kind::Decode => [1, 4, 8].into_iter().flat_map(decode).collect(),
            Kind::Softmax => [1024, 8192, 32_768].map(softmax).into(),
        }
    }
}
