//! Checks a few rows of a packed step, by feeding the reference one head of one sequence at a time.

use super::cache_step::tolerance;
use crate::bench::Case;
use crate::front_end::Result;
use crate::{CacheConfig, CacheType, Inputs, Output, Reference, Stats, Stream, Tensor};
use std::collections::BTreeSet;
use std::ops::Range;

/// A line for each of the first, middle and last rows whose `out` is wrong. Every sequence has had
/// the `earlier` tokens, and has `case.queries` rows of the `chunk`.
pub fn mismatches(
    case: &Case,
    one_head: &CacheConfig,
    [earlier, chunk]: [&Inputs<Tensor<'_>>; 2],
    found: &Output,
) -> Result<Vec<String>> {
    let attention = case.options.stream_attention().stats(Stats::MAX_LOGIT);
    let sample = |halves| [case.batch, case.heads, case.queries].map(|all| (all - 1) * halves / 2);
    let mut lines = Vec::new();
    for [sequence, head, query] in BTreeSet::from([0, 1, 2].map(sample)) {
        let (first, row) = (sequence * case.queries, sequence * case.queries + query);
        let mut stream = Stream::new(&Reference, one_head)?;
        let mut push = |tokens: &Inputs<Tensor<'_>>, rows: Range<usize>, attends: bool| {
            let of_head = tokens.try_map(|name, tensor| {
                let own = head * tensor.shape()[0] / case.heads;
                let heads = if name == "q" && !attends { 0..0 } else { own..own + 1 };
                tensor.view().slice(0, heads)?.slice(1, rows.clone())
            })?;
            stream.push(&attention, &of_head)
        };
        push(earlier, 0..case.keys - case.queries, false)?;
        push(chunk, first..row, false)?;
        let expected = push(chunk, row..row + 1, true)?;

        let out = found.get("out").expect("a step has it");
        let out = out.slice(0, head..head + 1)?.slice(1, row..row + 1)?.to_f32();
        let exact = expected.get("out").expect("a step has it").to_f32();
        let largest = exact.fold(0f32, |most, x| most.max(x.abs()));
        let logit = expected.max_logit()?[[0, 0]].abs();
        let tolerance =
            tolerance("out", case.dtype, largest, logit) + largest * of_ties(one_head.cache_type);
        let is_near = |(found, exact): &(&f32, &f32)| (*found - *exact).abs() <= tolerance;
        if let Some((found, exact)) = out.iter().zip(&exact).find(|pair| !is_near(pair)) {
            lines.push(format!(
                "sequence {sequence}, head {head}, query {query}: out is {found}, expected {exact} \
                 within {tolerance:.1e}"
            ));
        }
    }
    Ok(lines)
}

/// The reference quantises too, but a GPU's inexact division may round a tie to the other level.
/// This allows half a level, as a share of the result.
fn of_ties(stored: CacheType) -> f32 {
    match stored {
        CacheType::Q8 => 0.5 / 255.0,
        CacheType::Q4 => 0.5 / 15.0,
        CacheType::F32 | CacheType::F16 | CacheType::BF16 => 0.0,
    }
}
