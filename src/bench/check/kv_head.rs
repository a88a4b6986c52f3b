//! Checks `d_k` and `d_v`, which depend on every row of the query heads that share a KV head.

use super::head::MOST_PAIRS;
use super::{AnyTensor, FinishedCall};
use crate::bench::{Case, Operation};
use crate::front_end::Result;
use crate::half::{bf16, f16};
use crate::ndarray::{ArrayD, Axis};
use crate::{DType, Expected};

impl FinishedCall<'_> {
    /// A line for each gradient that is wrong in the last KV head of the last sequence.
    pub fn group_mismatches(&self) -> Result<Vec<String>> {
        let Case { batch, heads, queries, keys, dtype, options, .. } = self.case;
        let Operation::Attention { kv_heads, .. } = self.case.operation else {
            unreachable!("only attention has a backward case");
        };
        let last_group = |view: &AnyTensor<'_>| {
            let own = view.heads();
            view.read([batch - 1..batch, own - own / kv_heads..own])
        };
        let present = |name: &str| {
            last_group(self.inputs.get(name).or(self.result(name)).expect("a backward case has it"))
        };

        let wrong: Vec<_> = if (heads / kv_heads * queries).saturating_mul(keys) <= MOST_PAIRS {
            let inputs = self.inputs.try_map(|_, view| last_group(view))?;
            let validation = Expected::new(&options.attention(), &inputs)?.check([
                ("d_q", present("d_q")?),
                ("d_k", present("d_k")?),
                ("d_v", present("d_v")?),
            ])?;
            let failed = validation.checks().iter().filter(|check| !check.passed());
            failed.map(ToString::to_string).collect()
        } else {
            // Scaling a feature of `k` does what scaling it in `q` does, and so for `v` and `out`.
            let product = |x, d_x| -> Result<ArrayD<f64>> {
                Ok((present(x)?.to_f32() * present(d_x)?.to_f32()).mapv(f64::from))
            };
            let of_k = [product("k", "d_k")?, product("q", "d_q")?];
            let of_v = [product("v", "d_v")?, product("out", "d_out")?];
            let lines = [
                unequal_sums(["k d_k", "q d_q"], &of_k, dtype),
                unequal_sums(["v d_v", "out d_out"], &of_v, dtype),
            ];
            lines.into_iter().flatten().collect()
        };
        Ok(wrong.into_iter().map(|line| format!("KV head {}: {line}", kv_heads - 1)).collect())
    }
}

/// The first feature in which two tensors have different sums, if there is one.
fn unequal_sums(
    [left, right]: [&str; 2],
    terms: &[ArrayD<f64>; 2],
    dtype: DType,
) -> Option<String> {
    let share = match dtype {
        DType::F16 => 4.0 * f16::EPSILON.to_f64(),
        DType::BF16 => 4.0 * bf16::EPSILON.to_f64(),
        _ => 1e-3,
    };
    (0..terms[0].shape()[3]).find_map(|feature| {
        let terms = terms.each_ref().map(|all| all.index_axis(Axis(3), feature));
        // Each term is rounded by itself, so their errors add in squares.
        let size = terms.iter().flatten().map(|term| term * term).sum::<f64>().sqrt();
        let [found, expected] = terms.map(|terms| terms.sum());
        let agree = size.is_finite() && (found - expected).abs() <= share * size.max(1.0);
        (!agree).then(|| {
            format!("in feature {feature}, {left} sums to {found}, but {right} to {expected}")
        })
    })
}
