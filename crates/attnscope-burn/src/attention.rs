//! Attention as a function of Burn tensors.

use crate::bridge::{self, Primitive};
use crate::device::runner;
use crate::{AttentionInput, Result, Summaries};
use attnscope::{Attention, Stats};
use burn::backend::Cube;
use burn::tensor::Tensor;

/// The results of [`attention()`]. Gradients flow back through `out`, `entropy` and `lse`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttentionOutput {
    /// `[B, H, Nq, Dv]`, in the type of `q`. A row that sees no key is 0.
    pub out: Tensor<4>,
    /// Each row's entropy in nats, f32 `[B, H, Nq]`. A sink counts as one more outcome.
    pub entropy: Tensor<3>,
    /// The log of each row's softmax denominator, f32 `[B, H, Nq]`. For a row that sees no key it
    /// is the sink, or -inf.
    pub lse: Tensor<3>,
    /// What [`AttentionInput::summarize`] asks for.
    pub summaries: Summaries,
}

/// Fused attention, with or without autodiff. Neither pass keeps an `Nq x Nk` matrix.
///
/// `options` are those of the core crate, but for `stats`, which are ignored. The tensors must be
/// on a device from [`device`](crate::device()) or its siblings.
///
/// # Panics
///
/// Burn's `backward` cannot return an error, so it panics if the device cannot run the backward
/// pass: if the driver refuses its kernels, memory runs out, or over 16 million rows add to one
/// element of the sink's or the temperature's gradient.
pub fn attention(options: &Attention, input: AttentionInput) -> Result<AttentionOutput> {
    let device = input.device()?;
    let runner = runner(&device)?;
    let tracked = input.is_tracked()?;

    let summary = if input.summarize { Stats::HEAD_SUMMARY } else { Stats::empty() };
    let mut forward = options.clone().stats(Stats::ENTROPY | Stats::LSE | summary);
    if tracked {
        forward = forward.save_for_backward();
    }
    let plan = runner.plan(&forward, &input.tensors)?;
    let outputs = runner.queue(plan, &input.tensors.map(bridge::primitive));

    let stats = tensor::<4>(outputs.stats.expect("statistics are planned"));
    let column = |index| stats.clone().narrow(3, index, 1).squeeze_dim::<3>(3).into_dispatch();
    let out = tensor::<4>(outputs.out.expect("there is a `v`")).into_dispatch();
    let mut results = [out, column(0), column(1)];
    if let Some(strategy) = device.gradient_checkpointing_strategy() {
        results = match outputs.saved {
            Some(saved) => {
                let call = bridge::Call { runner, options: options.clone(), saved };
                bridge::track(strategy, call, input.tensors, results)
            }
            None => results.map(|result| bridge::with_autodiff(result, strategy)),
        };
    }
    let [out, entropy, lse] = results;
    Ok(AttentionOutput {
        out: Tensor::from_dispatch(out),
        entropy: Tensor::from_dispatch(entropy),
        lse: Tensor::from_dispatch(lse),
        summaries: Summaries(outputs.head_summary.map(tensor)),
    })
}

fn tensor<const D: usize>(primitive: Primitive) -> Tensor<D> {
    Tensor::from_primitive::<Cube>(primitive)
}
