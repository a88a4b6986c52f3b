//! Which keys and queries of a call are padding, from its masks alone.

use super::SimdLevel;
use super::call::Call;
use crate::spec::{Request, hiding_value};
use crate::{Attention, DType, Inputs, Result, Stats, Tensor};
use ndarray::ArrayD;
use rayon::prelude::*;

/// The result of [`Attention::padding`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Padding {
    /// For each sequence, how many first keys `mask` or `bias` hides from all of its queries.
    pub left: Vec<usize>,
    /// For each row, whether it sees a key. Summaries leave out those that see none.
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
        Ok(Request::new(&self.clone().stats(Stats::ENTROPY), inputs)?.padding())
    }
}

impl Request<'_> {
    /// A call looks for the left padding only if a result counts from it.
    fn counting_from_first_key(&self) -> Request<'_> {
        let mut problem = self.problem.clone();
        problem.options.stats |= Stats::PREFIX_MASS;
        Request { problem, inputs: self.inputs.map(Tensor::view) }
    }

    pub(crate) fn left_padding(&self) -> Vec<usize> {
        let request = self.counting_from_first_key();
        left_padding_of(&Call::new(SimdLevel::BEST.arithmetic(), &request))
    }

    pub(crate) fn padding(&self) -> Padding {
        let request = self.counting_from_first_key();
        let (call, problem) = (Call::new(SimdLevel::BEST.arithmetic(), &request), &self.problem);

        let mut rows = vec![false; problem.rows()];
        let heads = rows.par_chunks_mut(problem.queries.max(1)).enumerate();
        heads.for_each(|(index, rows)| {
            mark_rows_with_a_key(&call, index / problem.heads, index % problem.heads, rows);
        });
        Padding {
            left: left_padding_of(&call),
            sees_a_key: ArrayD::from_shape_vec(&problem.row_shape[..], rows).expect("one a row"),
        }
    }
}

fn left_padding_of(call: &Call<'_>) -> Vec<usize> {
    (0..call.problem.batch()).map(|batch| call.hiding.left_padding(batch)).collect()
}

fn mark_rows_with_a_key(call: &Call<'_>, batch: usize, head: usize, rows: &mut [bool]) {
    let Inputs { mask, bias, scores, .. } = call.inputs;
    let lowest_score = hiding_value(scores.as_ref().map_or(DType::F32, Tensor::dtype));
    let [mask, bias, scores] = [mask, bias, scores].map(|tensor| call.view(tensor, batch));
    let (sights, real) = (call.sights(batch), call.hiding.left_padding(batch)..call.problem.keys);
    for (query, sees_a_key) in rows.iter_mut().enumerate() {
        let floor = call.hiding.floor(batch, head, query);
        let is_hidden = |key| {
            mask.is_some_and(|mask| mask.at(head, query, key) == 0.0)
                || bias.is_some_and(|bias| bias.at(head, query, key) <= floor)
                || scores.is_some_and(|scores| scores.at(head, query, key) <= lowest_score)
        };
        *sees_a_key =
            !call.seen(batch, [sights(query)], &real).into_iter().flatten().all(is_hidden);
    }
}
