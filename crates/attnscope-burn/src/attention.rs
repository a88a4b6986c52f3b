//! Attention as a function of Burn tensors.

use crate::bridge::{self, Primitive};
use crate::device::runner;
use crate::{AttentionInput, Result, Summaries};
use attnscope::{Attention, Stats};
use burn::backend::Cube;
use burn::backend::DispatchTensor;
use burn::tensor::{Int, Tensor};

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
    /// What [`AttentionInput::top_keys`] asks for.
    pub top: Option<TopKeys>,
}

/// Each query's keys of largest weight, largest first, `[B, H, Nq, K]`. They have no gradient.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TopKeys {
    /// Their indices. A query that sees too few keys has -1 for the rest.
    pub keys: Tensor<4, Int>,
    /// Their weights before any dropout, in f32.
    pub weights: Tensor<4>,
}

/// Fused attention, with or without autodiff. Neither pass keeps an `Nq x Nk` matrix.
///
/// `options` are those of the core crate, but `stats` and `gradients` are ignored: every tensor that
/// requires a gradient gets one. Dropout applies whenever it is set. The tensors must be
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
    let input = input.checked()?;
    let tracked = input.is_tracked();

    let options = options.clone().gradients(input.gradients());
    let mut stats = Stats::ENTROPY | Stats::LSE;
    stats.set(Stats::HEAD_SUMMARY, input.summarize);
    stats.set(Stats::TOP_KEYS, input.top_keys.is_some());
    let mut forward = input.top_keys.into_iter().fold(options.clone().stats(stats), Attention::top);
    if tracked {
        forward = forward.save_for_backward();
    }
    let plan = runner.plan(&forward, &input.tensors)?;
    let outputs = runner.queue(plan, &input.tensors.map(bridge::primitive));

    let is_packed = input.tensors.query_starts.is_some();
    let [out, stats] = [outputs.out, outputs.stats].map(|result| result.expect("it is planned"));
    let mut results = match is_packed {
        true => in_columns::<3, 2>(out, stats),
        false => in_columns::<4, 3>(out, stats),
    };
    if let Some(strategy) = device.gradient_checkpointing_strategy() {
        results = match outputs.saved {
            Some(saved) => {
                let call = bridge::Call { runner, options, saved };
                bridge::track(strategy, call, input.tensors, results)
            }
            None => results.map(|result| bridge::with_autodiff(result, strategy)),
        };
    }
    let [out, entropy, lse] = results;
    let top = outputs.top_keys.zip(outputs.top_weights).map(|(keys, weights)| TopKeys {
        keys: match is_packed {
            true => Tensor::<3, Int>::from_primitive::<Cube>(keys).unsqueeze(),
            false => Tensor::from_primitive::<Cube>(keys),
        },
        weights: if is_packed { tensor::<3>(weights).unsqueeze() } else { tensor(weights) },
    });
    Ok(AttentionOutput {
        out: with_batch::<3, 4>(out, is_packed),
        entropy: with_batch::<2, 3>(entropy, is_packed),
        lse: with_batch::<2, 3>(lse, is_packed),
        summaries: Summaries(outputs.head_summary.map(tensor)),
        top,
    })
}

/// `out`, `entropy` and `lse`. `D` is the rank of `out`, and `ROWS` is one less.
fn in_columns<const D: usize, const ROWS: usize>(
    out: Primitive,
    stats: Primitive,
) -> [DispatchTensor; 3] {
    let stats = tensor::<D>(stats);
    let column =
        |index| stats.clone().narrow(ROWS, index, 1).squeeze_dim::<ROWS>(ROWS).into_dispatch();
    [tensor::<D>(out).into_dispatch(), column(0), column(1)]
}

/// A result of packed sequences has the rank `PACKED`, and gets its batch axis back.
fn with_batch<const PACKED: usize, const D: usize>(
    result: DispatchTensor,
    is_packed: bool,
) -> Tensor<D> {
    match is_packed {
        true => Tensor::<PACKED>::from_dispatch(result).unsqueeze(),
        false => Tensor::from_dispatch(result),
    }
}

fn tensor<const D: usize>(primitive: Primitive) -> Tensor<D> {
    Tensor::from_primitive::<Cube>(primitive)
}
