//! Which keys and queries of a call are padding, from its masks alone.

use crate::cpu::tiling::{MaskFunction, Visibility};
use crate::error::Result;
use crate::spec::{Attention, Inputs, Problem, Request, Stats, Tensor};
use ndarray::ArrayD;
use rayon::prelude::*;

/// The result of [`Attention::padding`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Padding {
    /// For each sequence, how many first keys `mask` or `bias` hides from all of its queries.
    pub left: Vec<usize>,
    /// For each row, whether it sees a key. Summaries leave out those that see none. A key that a score
    /// function may or may not hide, depending on its score, is taken as seen.
    pub sees_a_key: ArrayD<bool>,
}

impl Attention {
    /// Finds a call's padding, on the host and without computing a score.
    ///
    /// ```
    /// use attnscope::{Attention, Inputs, Mask, ndarray::Array2};
    ///
    /// let x = Array2::<f32>::zeros((3, 8));
    /// let inputs = Inputs::from_qk(&x, &x).mask(vec![false, true, true]);
    /// let padding = Attention::new().mask(Mask::causal()).padding(&inputs)?;
    /// assert_eq!(padding.left, [1]);
    /// assert!(padding.sees_a_key.iter().eq(&[false, true, true]));
    /// # Ok::<(), attnscope::Error>(())
    /// ```
    pub fn padding(&self, inputs: &Inputs<Tensor<'_>>) -> Result<Padding> {
        Ok(padding(&Request::new(&self.clone().stats(Stats::ENTROPY), inputs)?))
    }
}

pub fn padding(request: &Request<'_>) -> Padding {
    let problem = &counting_from_first_key(&request.problem);
    let visibility = Visibility::new(request, problem);
    let score = problem.options.score_function.as_ref();
    let may_show = score.map(|score| MaskFunction::implied(request, score.may_show()));
    let mut rows = vec![false; problem.rows()];
    rows.par_chunks_mut(problem.queries.max(1)).enumerate().for_each(|(index, rows)| {
        let (batch, head) = (index / problem.heads, index % problem.heads);
        for sequence in problem.packing.map_or(batch..batch + 1, |packing| 0..packing.sequences) {
            visibility.mark_rows_with_a_key([sequence, head], may_show.as_ref(), rows);
        }
    });
    Padding {
        left: (0..problem.sequences()).map(|batch| visibility.left_padding(batch)).collect(),
        sees_a_key: ArrayD::from_shape_vec(&problem.row_shape[..], rows).expect("one a row"),
    }
}

/// [`Padding::left`] alone.
pub fn left_padding(request: &Request<'_>) -> Vec<usize> {
    let problem = &counting_from_first_key(&request.problem);
    let visibility = Visibility::new(request, problem);
    (0..problem.sequences()).map(|batch| visibility.left_padding(batch)).collect()
}

/// A call looks for the left padding only if a result counts from it.
fn counting_from_first_key(problem: &Problem) -> Problem {
    let mut problem = problem.clone();
    problem.options.stats |= Stats::PREFIX_MASS;
    problem
}
