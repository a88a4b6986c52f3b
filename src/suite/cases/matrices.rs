//! The cases for what is particular to the matrix kernels: lazy rescaling, and bf16 in f16's range.

use super::{EVERY_OPTION_SHAPE, ROW_STATS, Request, Suite, causal, every_option};
use crate::DType::{self, BF16, F16};
use crate::front_end::Result;
use crate::ndarray::{Axis, s};
use crate::{Inputs, Mask, Stats, Tensor};

const FEATURES: [usize; 2] = [16, 24];

impl Suite {
    pub(super) fn add_for_matrices(&mut self) -> Result<()> {
        let all = ROW_STATS | Stats::KEY_MASS | Stats::VISIBLE_QUERIES;
        for dtype in [F16, BF16] {
            // A cap this high leaves the logits rising, and so does a window this wide.
            let mask = Mask::none().lookahead(5).window(131).keep_first(3);
            let attention = every_option(all).mask(mask).softcap(200.0);
            let inputs = self.rising(dtype, EVERY_OPTION_SHAPE, 4.0)?;
            let inputs = self.with_every_tensor(inputs, dtype)?;
            let inputs = self.with_gradients(inputs)?;
            self.add(format!("gradients, {dtype}, every option, rising logits"), attention, inputs);
        }
        let inputs = self.rising(F16, [1, 2, 70, 400], 1.0)?;
        let inputs = self.with_gradients(inputs)?;
        self.add("gradients, f16, rising logits", causal().stats(all), inputs);

        // The first KV head lies far outside f16's range. The second spans more than all of it.
        let [d, dv] = FEATURES;
        let [batch, heads, queries, keys] = EVERY_OPTION_SHAPE;
        let mut q = self.random.normal(&[batch, heads, queries, d])? * 2f32.powi(30);
        let mut k = self.random.normal(&[batch, 2, keys, d])? * 2f32.powi(-30);
        q.slice_mut(s![.., 2.., .., 0]).mapv_inplace(|x| x * 2f32.powi(50));
        k.slice_mut(s![.., 1.., .., 0]).mapv_inplace(|x| x * 2f32.powi(-50));
        let v = self.random.normal(&[batch, 2, keys, dv])?;
        let [q, k, v] = [q, k, v].map(|x| Tensor::from(x).cast(BF16));
        let inputs = self.with_every_tensor(Inputs::new(q, k, v), BF16)?;
        let inputs = self.with_gradients(inputs)?;
        self.add("gradients, bf16, beyond f16's range", every_option(all), inputs);
        Ok(())
    }

    /// With `q . k` rising by `slope` a key, which outgrows each tile's base within the next tile.
    fn rising(&mut self, dtype: DType, shape: [usize; 4], slope: f32) -> Result<Request> {
        let ([batch, heads, queries, keys], [d, dv]) = (shape, FEATURES);
        let mut q = self.random.normal(&[batch, heads, queries, d])?;
        let mut k = self.random.normal(&[batch, heads / 2, keys, d])?;
        q.slice_mut(s![.., .., .., 0]).fill(slope);
        for (key, mut features) in k.axis_iter_mut(Axis(2)).enumerate() {
            features.slice_mut(s![.., .., 0]).fill(key as f32 - keys as f32);
        }
        let v = self.random.normal(&[batch, heads / 2, keys, dv])?;
        let [q, k, v] = [q, k, v].map(|x| Tensor::from(x).cast(dtype));
        Ok(Inputs::new(q, k, v))
    }
}
