//! The shape to run, from the arguments that every peer's program takes.

use burn::tensor::DType;

pub struct Case {
    pub adapter: String,
    pub is_softmax: bool,
    pub dtype: DType,
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub dim: usize,
    pub causal: bool,
    /// 0 for none.
    pub window: usize,
    pub keep_first: usize,
}

impl Case {
    pub fn parse(args: &[String]) -> Option<Self> {
        let [adapter, operation, dtype, numbers @ ..] = args else { return None };
        let numbers: Vec<usize> = numbers.iter().map(|n| n.parse().ok()).collect::<Option<_>>()?;
        let [batch, heads, kv_heads, queries, keys, dim, causal, window, keep_first] =
            numbers.try_into().ok()?;
        let dtype = match dtype.as_str() {
            "f32" => DType::F32,
            "f16" => DType::F16,
            "bf16" => DType::BF16,
            _ => return None,
        };
        Some(Self {
            adapter: adapter.clone(),
            is_softmax: operation == "softmax",
            dtype,
            batch,
            heads,
            kv_heads,
            queries,
            keys,
            dim,
            causal: causal != 0,
            window,
            keep_first,
        })
    }

    /// Rows count through [batch, head, query].
    pub fn rows(&self) -> usize {
        self.batch * self.heads * self.queries
    }

    /// A lone causal query sees every key.
    pub fn hides_keys(&self) -> bool {
        self.window > 0 || (self.causal && self.queries > 1)
    }

    pub fn is_visible(&self, query: usize, key: usize) -> bool {
        let behind = (query + self.keys) as i64 - (self.queries + key) as i64;
        let in_window = self.window == 0 || behind < self.window as i64 || key < self.keep_first;
        in_window && !(self.causal && behind < 0)
    }
}
