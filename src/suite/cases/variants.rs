//! The cases with score and mask functions, dropout, top keys, and the gradients of shared tensors.
//! They all have one pair of functions, since each pair compiles shaders of its own.

use super::{Case, EVERY_OPTION_SHAPE, ROW_STATS, Request, Suite, every_option};
use crate::DType::{F16, F32};
use crate::front_end::Result;
use crate::functions::{Table, documents, t5_bucket};
use crate::ndarray::Array2;
use crate::{Attention, CacheConfig, Gradients, Inputs, Mask, Stats};

const DOCUMENTS: Table<i32> = Table::integers(0);
const RELATIVE_BIAS: Table<f32> = Table::floats(1);

fn with_variants(attention: Attention, stats: Stats) -> Attention {
    attention
        .mask_mod(|b, h, i, j| documents(DOCUMENTS, b, i, j) & (h.lt(2) | ((i + j) % 7).ne(3)))
        .score_mod(|score, _, h, i, j| {
            let bent = score + score.tanh() * RELATIVE_BIAS.at([t5_bucket(16, 64, true, i, j), h]);
            (i - j).eq(9).select(f32::NEG_INFINITY, bent)
        })
        .dropout(0.2, 7)
        .gradients(Gradients::TABLE_1)
        .stats(stats | Stats::TOP_KEYS)
}

impl Suite {
    pub(super) fn add_variants(&mut self) -> Result<()> {
        let of_all = Gradients::BIAS | Gradients::ALIBI | Gradients::TABLE_1;
        let everything = with_variants(every_option(ROW_STATS), ROW_STATS).gradients(of_all);
        let scores = Inputs::from_scores(self.random.tensor(F32, &EVERY_OPTION_SHAPE)?);
        for (name, inputs, dtype) in [
            ("variants, gradients, f16", self.qkv(F16, EVERY_OPTION_SHAPE, [16, 24])?, F16),
            ("variants, gradients, softmax", scores, F32),
        ] {
            let inputs = self.with_every_tensor(inputs, dtype)?;
            let inputs = self.with_tables(inputs, 140)?;
            let inputs = self.with_gradients(inputs)?;
            self.add(format!("{name}, every option"), everything.clone(), inputs);
        }

        let causal = with_variants(Attention::new().mask(Mask::causal()), Stats::ENTROPY);
        let [q, k, v] = [4, 2, 2].map(|heads| self.random.tensor(F32, &[heads, 400, 16]));
        let packed = Inputs::new(q?, k?, v?).query_starts(vec![0, 330, 330, 331, 397]);
        let inputs = self.with_tables(packed, 200)?;
        let inputs = self.with_gradients(inputs)?;
        self.add("variants, gradients, packed", causal.clone(), inputs);

        let inputs = self.qkv(F32, [1, 2, 120, 120], [16, 16])?;
        let attention = causal.mask(Mask::causal().window(40).keep_first(4));
        let case = Case::new("variants, streaming cache", attention, self.with_tables(inputs, 90)?);
        let cache = CacheConfig::new(F32, 1, 16).window(40).keep_first(4);
        self.cases.push(case.cut_at(&[70, 71]).through(cache));
        Ok(())
    }

    /// All sequences share one row of documents, which have so many tokens.
    fn with_tables(&mut self, inputs: Request, document: usize) -> Result<Request> {
        let ids = Array2::from_shape_fn((1, 400), |(_, token)| (token / document) as i32);
        Ok(inputs.table_0(ids).table_1(self.random.normal(&[16, 4])?))
    }
}
