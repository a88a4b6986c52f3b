//! The shapes and options of the benchmark cases.

use super::Place;
use crate::options::Options;
use attnscope::{DType, Inputs, Layout, Stats};

/// How many times longer a ragged case's longest request may be than its shortest.
const RAGGED_SPREAD: usize = 32;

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
    /// Whether each sequence is a request of its own length, of at most `queries` and `keys`.
    pub ragged: bool,
    /// Whether the queries are new tokens for a full cache of `keys`, with rotary embedding.
    pub streamed: bool,
    /// Whether it is the backward pass, from gradients of `out` and of its statistics.
    pub backward: bool,
    /// Whether the backward pass has to run the forward one too.
    pub with_forward: bool,
    pub options: Options,
}

pub fn named_cases() -> Vec<Case> {
    [small_cases(), large_cases()].concat()
}

/// The cases that run when none is named.
pub fn default_cases(place: &Place) -> Vec<Case> {
    if place.is_hardware_gpu() { named_cases() } else { small_cases() }
}

/// How to get the cases that [`default_cases`] leaves out, if it leaves any out.
pub fn large_cases_hint(place: &Place) -> Option<String> {
    let names: Vec<_> = large_cases().iter().map(|case| case.name).collect();
    let backend = if place.gpu().is_some() { "gpu" } else { "cpu" };
    (!place.is_hardware_gpu()).then(|| {
        format!(
            "the cases sized for a hardware GPU are left out; to run them, use \
             `attnscope bench --backend {backend} --case {}`",
            names.join(",")
        )
    })
}

pub fn small_case(name: &str) -> Case {
    small_cases().into_iter().find(|case| case.name == name).expect("a small case's name")
}

fn attention(kv_heads: usize, head_dim: usize) -> Operation {
    Operation::Attention { kv_heads, head_dim, value_dim: head_dim }
}

fn small_cases() -> Vec<Case> {
    let prefill = Case {
        name: "prefill",
        operation: attention(8, 64),
        dtype: DType::F32,
        batch: 1,
        heads: 8,
        queries: 1024,
        keys: 1024,
        ragged: false,
        streamed: false,
        backward: false,
        with_forward: false,
        options: Options::default(),
    };
    let causal =
        Case { name: "causal", options: Options { causal: true, ..prefill.options }, ..prefill };
    let decode = Case {
        name: "decode",
        operation: attention(8, 128),
        heads: 32,
        queries: 1,
        keys: 8192,
        ..prefill
    };
    let keep_first = Options { keep_first: Some(4), ..causal.options };
    vec![
        prefill,
        causal,
        decode,
        Case { name: "stream", streamed: true, options: keep_first, ..decode }.with_window(None),
        Case {
            name: "softmax",
            operation: Operation::Softmax,
            heads: 1,
            queries: 4096,
            keys: 4096,
            ..prefill
        },
        Case { name: "ragged", batch: 256, queries: 512, keys: 512, ragged: true, ..causal },
        Case { name: "prefill-backward", backward: true, ..prefill },
        Case { name: "causal-backward", backward: true, ..causal },
    ]
}

/// Sized for hardware: a software driver takes minutes over them.
fn large_cases() -> Vec<Case> {
    let causal = small_case("causal").options;
    let prefill = Case {
        name: "prefill-4k",
        operation: attention(16, 128),
        batch: 4,
        heads: 16,
        queries: 4096,
        keys: 4096,
        ..small_case("prefill")
    };
    vec![
        prefill,
        Case { name: "causal-4k", options: causal, ..prefill },
        Case {
            name: "window-32k",
            batch: 1,
            queries: 32_768,
            keys: 32_768,
            options: Options { window: Some(1024), keep_first: Some(4), ..causal },
            ..prefill
        },
        Case { name: "decode-128k", keys: 131_072, ..small_case("decode") },
        Case { name: "softmax-32k", queries: 8192, keys: 32_768, ..small_case("softmax") },
    ]
}

impl Case {
    /// Makes a streamed case's kept tokens and window add up to its keys: with a `window` by
    /// changing the keys, and otherwise by changing the window.
    pub fn with_window(self, window: Option<usize>) -> Self {
        if !self.streamed {
            return self;
        }
        let kept = self.options.keep_first.unwrap_or(0);
        let kept = if window.is_some() { kept } else { kept.min(self.keys - 1) };
        let window = window.unwrap_or_else(|| self.keys - kept);
        let options = Options { window: Some(window), keep_first: Some(kept), ..self.options };
        Self { keys: kept.saturating_add(window), options, ..self }
    }

    /// Leaves a backward case only the statistics that take a gradient.
    pub fn with_differentiable_stats(self) -> Self {
        if !self.backward {
            return self;
        }
        let stats = Some(self.options.stats() & (Stats::ENTROPY | Stats::LSE));
        Self { options: Options { stats, ..self.options }, ..self }
    }

    /// Whether this is the backward pass of just what `other` computes.
    pub fn is_backward_of(&self, other: &Self) -> bool {
        self.name.strip_suffix("-backward") == Some(other.name)
            && (self.dtype, self.options.stats()) == (other.dtype, other.options.stats())
    }

    /// The calls that it makes, none of them ragged, and the same on every run.
    pub fn requests(&self) -> Vec<Self> {
        if !self.ragged {
            return vec![*self];
        }
        let mut rng = fastrand::Rng::with_seed(0);
        let request = |_| {
            let keys = rng.usize(self.keys.div_ceil(RAGGED_SPREAD)..=self.keys);
            Self { batch: 1, queries: self.queries.min(keys), keys, ragged: false, ..*self }
        };
        (0..self.batch).map(request).collect()
    }

    /// The inputs of a case that is not ragged.
    pub fn layouts(&self) -> Inputs<Layout> {
        let layout =
            |heads, rows, columns| Layout::new(self.dtype, &[self.batch, heads, rows, columns]);
        let Operation::Attention { kv_heads, head_dim, value_dim } = self.operation else {
            return Inputs::from_scores(layout(self.heads, self.queries, self.keys));
        };
        let mut inputs = Inputs::new(
            layout(self.heads, self.queries, head_dim),
            layout(kv_heads, self.keys, head_dim),
            layout(kv_heads, self.keys, value_dim),
        );
        if self.backward {
            let per_row = || Layout::new(DType::F32, &[self.batch, self.heads, self.queries]);
            inputs.d_out = Some(layout(self.heads, self.queries, value_dim));
            inputs.d_entropy = self.options.stats().contains(Stats::ENTROPY).then(per_row);
            inputs.d_lse = self.options.stats().contains(Stats::LSE).then(per_row);
        }
        inputs
    }

    /// Where a query stands among the keys.
    pub fn position(&self, query: usize) -> i64 {
        self.options.query_offset.unwrap_or(self.keys as i64 - self.queries as i64) + query as i64
    }
}
