//! The cases with incoming gradients. A backward shader takes seconds to compile, so each type,
//! head size and set of options here does several jobs.

use super::{
    Case, EVERY_OPTION_SHAPE, ROW_STATS, Request, Suite, causal, every_option, with_stats,
};
use crate::DType::{BF16, F16, F32};
use crate::front_end::Result;
use crate::{Inputs, Mask};

impl Suite {
    pub(super) fn add_gradients(&mut self) -> Result<()> {
        let mut two_heads = |queries, keys| {
            let inputs = self.two_heads(queries, keys)?;
            self.with_gradients(inputs)
        };
        let around_tiles = [(1, 1), (33, 31), (64, 65), (129, 127), (3, 0), (0, 3)]
            .map(|(queries, keys)| two_heads(queries, keys));
        let around_tiles = around_tiles.into_iter().collect::<Result<_>>()?;
        let (long_row, long_column) = (two_heads(3, 8200)?, two_heads(4200, 5)?);
        self.cases.push(Case::batch("gradients, batch, causal", causal(), around_tiles));
        self.add("gradients, 3 x 8,200", causal(), long_row);
        let sees_all = causal().mask(Mask::causal().query_offset(0));
        self.add("gradients, 4,200 x 5", sees_all, long_column);

        let inputs = self.qkv(BF16, [1, 2, 37, 70], [7, 5])?;
        let inputs = self.with_gradients(inputs)?;
        self.add("gradients, bf16, head size 7", causal(), inputs);

        let scores = Inputs::from_scores(self.random.tensor(F32, &EVERY_OPTION_SHAPE)?);
        for (name, inputs, dtype) in [
            ("gradients, f16, every option", self.qkv(F16, EVERY_OPTION_SHAPE, [16, 24])?, F16),
            ("gradients, softmax, every option", scores, F32),
        ] {
            let inputs = self.with_every_tensor(inputs, dtype)?;
            let inputs = self.with_gradients(inputs)?;
            self.add(name, every_option(ROW_STATS), inputs);
        }
        let inputs = Inputs::from_scores(self.random.tensor(F32, &[2, 40_000])?);
        let inputs = self.with_gradients(inputs)?;
        self.add("gradients, softmax, rows of 40,000", with_stats(), inputs);
        Ok(())
    }

    /// Adds a unit-normal gradient for each result that takes one.
    pub(super) fn with_gradients(&mut self, mut inputs: Request) -> Result<Request> {
        let main = inputs.q.as_ref().or(inputs.scores.as_ref()).expect("there are q or scores");
        let (dtype, shape) = (main.dtype(), main.shape().to_vec());
        let rows = &shape[..shape.len() - 1];
        match &inputs.v {
            Some(v) => {
                let out = [rows, &v.shape()[rows.len()..]].concat();
                inputs.d_out = Some(self.random.tensor(dtype, &out)?);
            }
            None => inputs.d_weights = Some(self.random.tensor(F32, &shape)?),
        }
        Ok(inputs.d_entropy(self.random.normal(rows)?).d_lse(self.random.normal(rows)?))
    }
}
