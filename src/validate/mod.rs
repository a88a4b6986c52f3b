//! Holds results to the accuracy that the library promises.

mod tolerance;
mod verdict;

pub use verdict::{Check, Validation};

use crate::error::{Error, Result};
use crate::reference::{self, Precision, Results};
use crate::spec::{Attention, Inputs, Request, Stats, Tensor};
use ndarray::{ArrayD, ArrayViewD};
use std::collections::HashMap;
use tolerance::Tolerance;

/// The reference's f64 results for one call, and how far from them a backend may be.
///
/// `docs/semantics.md` has the table of tolerances.
///
/// ```
/// use attnscope::{Attention, Expected, Gpu, Inputs, Stats, ndarray::Array2};
///
/// let x = Array2::from_shape_fn((40, 8), |(i, j)| ((i * j) as f32).sin());
/// let (attn, inputs) = (Attention::new().stats(Stats::ENTROPY), Inputs::new(&x, &x, &x));
/// let expected = Expected::new(&attn, &inputs)?;
///
/// let gpu = Gpu::new()?;
/// for kernel in gpu.kernels_for(&attn, &inputs.map(|x| x.layout()))? {
///     let output = attn.run(&gpu.with_kernel(kernel), &inputs)?;
///     assert!(expected.check(output.iter())?.passed());
/// }
/// # Ok::<(), attnscope::Error>(())
/// ```
pub struct Expected<'a> {
    request: Request<'a>,
    exact: Results,
    /// One for each of `exact`.
    tolerances: Vec<Tolerance>,
}

impl<'a> Expected<'a> {
    /// For any tensors. Large logits make f32 itself lose accuracy, so each row has a tolerance of its
    /// own, from its magnitude and from what rounding does to the reference there. [`Check::undecided`]
    /// counts the rows that this leaves too wide a tolerance to be judged.
    pub fn new(attention: &Attention, inputs: &'a Inputs<Tensor<'_>>) -> Result<Self> {
        Self::with(tolerance::by_row, attention, inputs)
    }

    /// With the table's tolerances alone, which are meant for inputs of about unit size.
    pub fn strict(attention: &Attention, inputs: &'a Inputs<Tensor<'_>>) -> Result<Self> {
        Self::with(tolerance::strict, attention, inputs)
    }

    fn with(
        tolerances: fn(&Request<'_>, &Results) -> Result<Vec<Tolerance>>,
        attention: &Attention,
        inputs: &'a Inputs<Tensor<'_>>,
    ) -> Result<Self> {
        let mut request = Request::new(attention, inputs)?;
        let asked = request.problem.stats();
        if asked.intersects(Stats::ARGMAX | Stats::TOP_KEYS) {
            // A key is judged by its logit.
            request.problem.options.stats |= Stats::MAX_LOGIT;
        }
        let exact = reference::evaluate(&request, Precision::F64)?;
        let tolerances = tolerances(&request, &exact)?;
        Ok(Self { request, exact, tolerances })
    }

    /// The reference's result with this name: `"out"`, a gradient such as `"d_q"`, or one of
    /// [`Stats::names`].
    pub fn get(&self, name: &str) -> Option<ArrayViewD<'_, f64>> {
        self.exact.get(name).map(|array| array.view())
    }

    /// Compares named results, such as [`Output::iter`](crate::Output::iter) gives, or those of
    /// any other implementation. There must be at least one.
    pub fn check<'n, 't>(
        &self,
        results: impl IntoIterator<Item = (&'n str, Tensor<'t>)>,
    ) -> Result<Validation> {
        let checks: Vec<_> = results
            .into_iter()
            .map(|(name, found)| self.check_one(name, &found))
            .collect::<Result<_>>()?;
        if checks.is_empty() {
            return Err(Error::argument("results", "none", "at least one to check"));
        }
        Ok(Validation { checks })
    }

    fn check_one(&self, name: &str, found: &Tensor<'_>) -> Result<Check> {
        let Some((name, exact)) = self.exact.0.iter().find(|(known, _)| *known == name) else {
            return Err(Error::argument(
                "results",
                format!("{name:?}"),
                "a result that the call asks for",
            ));
        };
        if found.shape() != exact.shape() {
            return Err(Error::argument(
                name,
                found.layout(),
                format!("shape {:?}", exact.shape()),
            ));
        }
        if matches!(*name, "argmax" | "top_keys") {
            return Ok(self.check_keys(name, exact, &found.as_array::<i32>()?.mapv(f64::from)));
        }
        let found = found.to_f32().mapv(f64::from);
        let errors =
            found.iter().zip(exact).map(|(&found, &exact)| tolerance::distance(found, exact));
        Ok(Check::worst(name, &found, exact, errors, self.tolerance(name)))
    }

    /// The error of a key is how far its logit lies from that of the key which has its rank. One that
    /// a row names twice is wrong. Logits that are one f32 tie, as those under a mask of -1e9 do.
    fn check_keys(&self, name: &'static str, exact: &ArrayD<f64>, found: &ArrayD<f64>) -> Check {
        let logits_of = reference::logits(&self.request);
        let width = if name == "argmax" { 1 } else { self.request.problem.top_keys() };
        let [all_found, all_exact] =
            [found, exact].map(|keys| Vec::from_iter(keys.iter().copied()));
        let rows = all_found.chunks(width).zip(all_exact.chunks(width)).enumerate();
        let errors = rows.flat_map(|(row, (found, exact))| {
            let logits = if found == exact { HashMap::new() } else { logits_of(row) };
            let of = move |key: f64| logits.get(&(key as usize)).copied().filter(|_| key >= 0.0);
            (0..width).map(move |rank| match (found[rank], exact[rank]) {
                (key, _) if key >= 0.0 && found[..rank].contains(&key) => f64::INFINITY,
                (key, right) if key == right => 0.0,
                (key, right) => of(key).zip(of(right)).map_or(f64::INFINITY, |(a, b)| {
                    match a as f32 == b as f32 {
                        true => 0.0,
                        false => tolerance::distance(a, b),
                    }
                }),
            })
        });
        Check::worst(name, found, exact, errors, &self.tolerance("max_logit").of_gaps(width))
    }

    fn tolerance(&self, name: &str) -> &Tolerance {
        let index = self.exact.0.iter().position(|(known, _)| *known == name);
        &self.tolerances[index.expect("one of the results")]
    }
}

impl std::fmt::Debug for Expected<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Expected").field("problem", &self.request.problem).finish_non_exhaustive()
    }
}
