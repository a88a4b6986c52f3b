//! Attention from Burn's ordinary operations, with the whole matrix of weights.

use attnscope_burn::AttentionOutput;
use burn::tensor::activation::log_softmax;
use burn::tensor::{Bool, Tensor};

/// `out`, `entropy` and `lse`.
pub type Results = (Tensor<4>, Tensor<3>, Tensor<3>);

pub fn results(output: AttentionOutput) -> Results {
    (output.out, output.entropy, output.lse)
}

#[derive(Default)]
pub struct Plain {
    pub hidden: Option<Tensor<4, Bool>>,
    pub scale: Option<f32>,
    pub softcap: Option<f32>,
    pub bias: Option<Tensor<4>>,
    pub temperature: Option<Tensor<3>>,
    pub sink: Option<Tensor<1>>,
}

impl Plain {
    pub fn attend(self, q: Tensor<4>, k: Tensor<4>, v: Tensor<4>) -> Results {
        let [batch, heads, queries, size] = q.dims();
        let [_, kv_heads, keys, _] = k.dims();
        let repeat = |x: Tensor<4>| {
            let each = (0..heads).map(|head| x.clone().narrow(1, head / (heads / kv_heads), 1));
            Tensor::cat(each.collect(), 1)
        };
        let scale = self.scale.unwrap_or((size as f32).sqrt().recip());
        let mut logits = q.matmul(repeat(k).transpose()) * scale;
        if let Some(cap) = self.softcap {
            logits = (logits / cap).tanh() * cap;
        }
        if let Some(bias) = self.bias {
            logits = logits + bias;
        }
        if let Some(temperature) = self.temperature {
            logits = logits / temperature.unsqueeze_dim(3);
        }
        if let Some(hidden) = self.hidden {
            logits = logits.mask_fill(hidden.expand([batch, heads, queries, keys]), -1e9);
        }
        if let Some(sink) = self.sink {
            let column = sink.reshape([1, heads, 1, 1]).expand([batch, heads, queries, 1]);
            logits = Tensor::cat(vec![logits, column], 3);
        }
        let log_weights = log_softmax(logits.clone(), 3);
        let weights = log_weights.clone().exp();
        (
            weights.clone().narrow(3, 0, keys).matmul(repeat(v)),
            -(weights * log_weights).sum_dim(3).squeeze_dim(3),
            logits.exp().sum_dim(3).log().squeeze_dim(3),
        )
    }
}
