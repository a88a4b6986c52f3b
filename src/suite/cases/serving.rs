//! The cases for pages, packed sequences, stored types and wide heads. Each does several jobs, since
//! each compiles shaders of its own.

use super::{Case, EVERY_OPTION_SHAPE, ROW_STATS, Request, Suite, causal, every_option};
use crate::DType::{self, BF16, F16, F32, FP8, I8};
use crate::front_end::Result;
use crate::ndarray::{Array2, Axis};
use crate::{Inputs, Stats, Tensor};

/// A prompt, a single token, an empty sequence and a few tokens. Three rows of padding follow.
const QUERY_STARTS: [i32; 5] = [0, 70, 71, 71, 76];
const PACKED_QUERIES: usize = 79;
const KEY_LENGTHS: [i32; 4] = [150, 97, 0, 16];

impl Suite {
    pub(super) fn add_for_serving(&mut self) -> Result<()> {
        let q = self.random.tensor(F32, &[2, 4, EVERY_OPTION_SHAPE[2], 40])?;
        let inputs = self.paged(q, F16, 5, &[150, 65])?;
        let inputs = self.with_every_tensor(inputs, F32)?;
        self.add("pages of 5, f16 under f32, every option", every_option(ROW_STATS), inputs);

        let q = self.random.tensor(F16, &[4, PACKED_QUERIES, 64])?;
        let inputs = self.paged(q, F16, 16, &KEY_LENGTHS)?.query_starts(QUERY_STARTS.to_vec());
        self.add("f16, packed, pages of 16", causal(), inputs);

        let q = self.random.tensor(F16, &[2, 4, 1, 64])?;
        let inputs = self.paged(q, I8, 16, &[8200, 31])?;
        let inputs = self.with_scales(inputs, 1, 0.01)?;
        self.add("i8, pages of 16, decode, 8,200 keys", causal(), inputs);

        let q = self.random.tensor(F32, &[4, PACKED_QUERIES, 64])?;
        let [k, v] = [self.stored(FP8, &[2, 270, 64])?, self.stored(FP8, &[2, 270, 64])?];
        let inputs = self
            .with_scales(Inputs::new(q, k, v), 2, 0.5)?
            .query_starts(QUERY_STARTS.to_vec())
            .key_starts(vec![0, 150, 247, 250, 266]);
        let attention = every_option(Stats::all() - Stats::WEIGHTS);
        self.add("fp8, packed, every statistic", attention, inputs);

        let mut inputs = self.qkv(F32, [1, 2, 37, 70], [16, 24])?;
        (inputs.k, inputs.v) = (inputs.k.map(|k| k.cast(BF16)), inputs.v.map(|v| v.cast(F16)));
        let inputs = self.with_gradients(inputs)?;
        self.add("gradients, bf16 and f16 under f32", causal(), inputs);

        let q = self.random.tensor(F16, &[1, 16, 2, 576])?;
        let inputs = Inputs::from_qk(q, self.random.tensor(F16, &[1, 1, 300, 576])?);
        let case = Case::new("f16, MLA: 576 features, 512 of them values", causal(), inputs);
        self.cases.push(case.with_values_in_keys(512));
        let inputs = self.qkv(F32, [1, 2, 5, 300], [1024, 1024])?;
        self.add("head size 1,024", causal(), inputs);
        Ok(())
    }

    /// Pools of two KV heads, stored `[pages, S, Hkv, D]`. Sequences share pages, and the entries
    /// that they do not use lie outside the pool.
    fn paged(
        &mut self,
        q: Tensor<'static>,
        dtype: DType,
        page_size: usize,
        key_lengths: &[i32],
    ) -> Result<Request> {
        let used = |sequence: usize| (key_lengths[sequence] as usize).div_ceil(page_size);
        let (width, features) = (used(0), q.shape()[q.shape().len() - 1]);
        let pages = width + 3;
        let entry = |(sequence, entry): (usize, usize)| match entry < used(sequence) {
            true => (pages - 1 - (entry + 5 * sequence) % pages) as i32,
            false => -1,
        };
        let mut pool = || -> Result<_> {
            Ok(self.stored(dtype, &[pages, page_size, 2, features])?.permute(&[0, 2, 1, 3])?)
        };
        Ok(Inputs::new(q, pool()?, pool()?)
            .page_table(Array2::from_shape_fn((key_lengths.len(), width), entry))
            .key_lengths(key_lengths.to_vec()))
    }

    /// Numbers that use much of their type's range.
    fn stored(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor<'static>> {
        let size = if dtype == I8 { 50.0 } else { 1.0 };
        Ok(Tensor::from(self.random.normal(shape)? * size).cast(dtype))
    }

    /// Adds so many scales of about this size for each key and each value.
    fn with_scales(&mut self, inputs: Request, blocks: usize, size: f32) -> Result<Request> {
        let k = inputs.k.as_ref().expect("attention");
        let mut scales =
            self.random.normal(&[&[2], &k.shape()[..k.shape().len() - 1], &[blocks]].concat())?;
        scales.mapv_inplace(|x| size * (1.5 + x.tanh()));
        let [of_k, of_v] = [0, 1].map(|index| scales.index_axis(Axis(0), index).to_owned());
        Ok(inputs.k_scale(of_k).v_scale(of_v))
    }
}
