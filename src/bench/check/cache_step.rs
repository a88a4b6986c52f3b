//! Checks a cache's step by feeding the reference the same tokens, one head at a time.

use super::AnyTensor;
use crate::bench::stream_setup::StreamSetup;
use crate::front_end::Result;
use crate::half::{bf16, f16};
use crate::{DType, Inputs, Output, Reference, Stats, Stream, Tensor};
use std::collections::BTreeSet;

/// What f32 sums may lose, where a result's magnitude is at most 1.
const SUM_TOLERANCE: f32 = 3e-5;

/// A line for each result that is wrong for the last token of the first and last heads. `fed` is
/// all that the cache got, and `found` is from the second of them.
pub fn mismatches(
    setup: &StreamSetup,
    fed: &[Inputs<AnyTensor<'_>>; 2],
    found: &Output,
) -> Result<Vec<String>> {
    let StreamSetup { case, one_head, .. } = setup;
    let (last, mut lines) = (case.queries - 1, Vec::new());
    let attention = case.options.stream_attention().stats(case.options.stats() | Stats::MAX_LOGIT);
    for (batch, head) in BTreeSet::from([(0, 0), (case.batch - 1, case.heads - 1)]) {
        let of_head = |inputs: &Inputs<AnyTensor<'_>>, name| {
            let view = inputs.get(name).expect("a step has q, k and v");
            let own = head * view.heads() / case.heads;
            view.read([batch..batch + 1, own..own + 1])
        };
        let mut stream = Stream::new(&Reference, one_head)?;
        let mut append = |k: Tensor<'_>, v: Tensor<'_>| {
            let no_heads = k.view().slice(1, 0..0)?;
            stream.push(&attention, &Inputs::new(no_heads, &k, &v))
        };
        append(of_head(&fed[0], "k")?, of_head(&fed[0], "v")?)?;
        let [q, k, v] = [of_head(&fed[1], "q")?, of_head(&fed[1], "k")?, of_head(&fed[1], "v")?];
        append(k.view().slice(2, 0..last)?, v.view().slice(2, 0..last)?)?;
        let [q, k, v] = [q, k, v].map(|tensor| tensor.slice(2, last..last + 1));
        let expected = stream.push(&attention, &Inputs::new(q?, k?, v?))?;

        let logit = expected.max_logit()?[[0, 0, 0]].abs();
        for (name, tensor) in found.iter() {
            let row = tensor.slice(0, batch..batch + 1)?.slice(1, head..head + 1)?;
            let row = row.slice(2, last..last + 1)?.to_f32();
            let exact = expected.get(name).expect("the same statistics").to_f32();
            let largest = exact.fold(0f32, |most, x| most.max(x.abs()));
            let tolerance = tolerance(name, case.dtype, largest, logit);
            let is_near = |(found, exact): &(&f32, &f32)| (*found - *exact).abs() <= tolerance;
            if let Some((found, exact)) = row.iter().zip(&exact).find(|pair| !is_near(pair)) {
                lines.push(format!(
                    "batch {batch}, head {head}: {name} is {found}, expected {exact} within \
                     {tolerance:.1e}"
                ));
            }
        }
    }
    Ok(lines)
}

/// The cache rounds its rotated keys, which the reference does not. That moves each logit by a
/// share of its size, and each weight by that share of itself.
pub(super) fn tolerance(name: &str, dtype: DType, largest: f32, largest_logit: f32) -> f32 {
    let rounding = largest_logit.max(1.0)
        * match dtype {
            DType::F16 => 2.0 * f16::EPSILON.to_f32(),
            DType::BF16 => 2.0 * bf16::EPSILON.to_f32(),
            _ => 16.0 * f32::EPSILON,
        };
    match name {
        // Rounding may reorder close logits, so any key may be the largest.
        "argmax" if dtype != DType::F32 => f32::MAX,
        "argmax" | "visible_keys" => 0.0,
        "out" => SUM_TOLERANCE * largest.max(1.0) + rounding * largest,
        // A logarithm moves by the share itself.
        "entropy" | "lse" | "max_logit" => SUM_TOLERANCE * largest.max(1.0) + rounding,
        // Any other statistic is a sum of weighted values, which moves by that share of its size.
        _ => (SUM_TOLERANCE + rounding) * largest.max(1.0),
    }
}
