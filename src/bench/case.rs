//! The shapes and options of the benchmark cases.

use crate::front_end::{AnyBackend, Context, Options, Result, ensure};
use crate::{DType, Inputs, Layout, Stats};

/// How many times longer a ragged case's longest request may be than its shortest.
const RAGGED_SPREAD: usize = 32;
/// Each request takes host memory to plan, so a mistyped batch must stop early.
const MOST_REQUESTS: usize = 1 << 16;

/// What a [`Case`] computes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    /// Attention on `q`, `k` and `v`.
    Attention {
        /// The heads of `k` and `v`.
        kv_heads: usize,
        /// The features of `q` and `k`.
        head_dim: usize,
        /// The features of `v`.
        value_dim: usize,
    },
    /// A softmax of given scores.
    Softmax,
}

/// A call to time. Start from a [named](Self::named) one, and change its fields.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// What results call it.
    pub name: &'static str,
    /// What it computes.
    pub operation: Operation,
    /// The type of its inputs.
    pub dtype: DType,
    /// Its sequences.
    pub batch: usize,
    /// Its query heads.
    pub heads: usize,
    /// The queries of each sequence.
    pub queries: usize,
    /// The keys of each sequence.
    pub keys: usize,
    /// Whether each sequence is a request of its own length, of at most `queries` and `keys`.
    pub ragged: bool,
    /// Whether the queries are new tokens for a full cache of `keys`, with rotary embedding.
    pub streamed: bool,
    /// Whether it is the backward pass, from gradients of `out` and of its statistics.
    pub backward: bool,
    /// Whether the backward pass has to run the forward one too. [`Case::as_run_on`] sets it.
    pub with_forward: bool,
    /// Its mask, statistics and other options.
    pub options: Options,
}

pub(super) fn small_case(name: &str) -> Case {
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

/// Shapes that models have, beside `prefill` and `causal-backward`.
fn model_cases() -> Vec<Case> {
    let [plain, causal] = ["prefill", "causal"].map(small_case);
    let case = |name, like: Case, [batch, heads, kv_heads, queries, keys, head_dim]: [usize; 6]| {
        Case { name, operation: attention(kv_heads, head_dim), batch, heads, queries, keys, ..like }
    };
    vec![
        case("sentences", plain, [64, 12, 12, 16, 16, 32]),
        case("gpt2-decode", plain, [1, 12, 12, 1, 1024, 64]),
        case("short-decode", plain, [1, 9, 3, 1, 64, 64]),
        case("batched-decode", plain, [16, 12, 12, 1, 512, 64]),
        case("swin", plain, [256, 4, 4, 49, 49, 32]),
        case("cross-attention", plain, [1, 8, 8, 4096, 77, 40]),
        case("vit", plain, [4, 12, 12, 197, 197, 64]),
        case("bert", plain, [16, 12, 12, 128, 128, 64]),
        case("gemma", causal, [1, 4, 1, 1024, 1024, 256]),
        case("llama", causal, [1, 16, 4, 2048, 2048, 128]),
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
    /// Every named case.
    pub fn all() -> Vec<Self> {
        [small_cases(), large_cases(), model_cases()].concat()
    }

    /// One of [`all`](Self::all), such as `"prefill"`, `"decode"` or `"causal-backward"`.
    pub fn named(name: &str) -> Result<Self> {
        let all = Self::all();
        all.iter().copied().find(|case| case.name.eq_ignore_ascii_case(name)).with_context(|| {
            let names = Vec::from_iter(all.iter().map(|case| case.name)).join(", ");
            format!("no case is named {name:?}: choose from {names}")
        })
    }

    /// The standard cases that suit a backend, and a sentence on how to run any that are left out.
    /// The shapes of particular models run only by name.
    pub fn suited_to(backend: &AnyBackend) -> (Vec<Self>, Option<String>) {
        let name = match backend.gpu() {
            Some(gpu) if !gpu.is_software() => {
                return ([small_cases(), large_cases()].concat(), None);
            }
            Some(_) => "gpu",
            None => "cpu",
        };
        let left_out = Vec::from_iter(large_cases().iter().map(|case| case.name)).join(",");
        let hint = format!(
            "the cases sized for a hardware GPU are left out; to run them, use \
             `attnscope bench --backend {name} --case {left_out}`"
        );
        (small_cases(), Some(hint))
    }

    /// The case as a backend runs it, for its costs. The CPU has no call for the backward pass alone.
    pub fn as_run_on(self, backend: &AnyBackend) -> Self {
        Self { with_forward: self.backward && backend.gpu().is_none(), ..self }
    }

    /// Refuses fields that do not go together.
    pub(super) fn check(&self) -> Result<()> {
        let mut sizes = vec![self.batch, self.heads, self.queries, self.keys];
        match self.operation {
            Operation::Attention { kv_heads, head_dim, value_dim } => {
                sizes.extend([kv_heads, head_dim, value_dim])
            }
            Operation::Softmax => ensure!(
                !self.streamed && !self.backward,
                "a softmax case cannot be streamed or backward"
            ),
        }
        let Options { dropout, gradients, .. } = self.options;
        ensure!(
            dropout.is_none()
                && gradients.is_none()
                && !self.options.stats().intersects(Stats::TOP),
            "a case cannot have dropout, top keys or --gradients. To time the first two, use \
             `attnscope bench --variants`"
        );
        ensure!(!sizes.contains(&0), "every size of a case must be at least 1");
        ensure!(
            matches!(self.dtype, DType::F32 | DType::F16 | DType::BF16),
            "found {}, expected f32, f16 or bf16",
            self.dtype
        );
        ensure!(
            u8::from(self.ragged) + u8::from(self.streamed) + u8::from(self.backward) <= 1,
            "a case can be only one of ragged, streamed and backward"
        );
        ensure!(
            !self.ragged || self.batch <= MOST_REQUESTS,
            "a ragged batch has at most {MOST_REQUESTS} requests"
        );
        Ok(())
    }

    /// Makes a streamed case's kept tokens and window add up to its keys: with a `window` by
    /// changing the keys, and otherwise by changing the window.
    pub fn with_window(self, window: Option<usize>) -> Self {
        if !self.streamed {
            return self;
        }
        let kept = self.options.keep_first.unwrap_or(0);
        let kept = if window.is_some() { kept } else { kept.min(self.keys.saturating_sub(1)) };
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
    pub(super) fn requests(&self) -> Vec<Self> {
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

    /// The types and shapes of the inputs. For a ragged case they are only a bound.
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
    pub(super) fn position(&self, query: usize) -> i64 {
        self.options.query_offset.unwrap_or(self.keys as i64 - self.queries as i64) + query as i64
    }
}
