//! The cases that go through a cache. Each is held to the plain call that has the same results.

use super::{Case, Suite, causal, with_stats};
use crate::DType::{F16, F32};
use crate::front_end::Result;
use crate::ndarray::{Array3, ArrayD, Axis, s};
use crate::{CacheConfig, CacheType, Mask, Reference, Stats};

/// One block of a quantised row.
const FEATURES: usize = 32;

impl Suite {
    pub(super) fn add_caches(&mut self) -> Result<()> {
        // The window passes several pages, and the first chunk is longer than it.
        let attention = with_stats().mask(Mask::causal().window(40).keep_first(4));
        let inputs = self.qkv(F16, [1, 2, 200, 200], [64, 64])?;
        let cache = CacheConfig::new(F16, 1, 64).window(40).keep_first(4).tokens_at_once(50);
        let case = Case::new("f16, streaming cache", attention, inputs);
        self.cases.push(case.cut_at(&[99, 100]).through(cache));

        self.add_quantised(CacheType::Q8, [-127.0, 127.0], [-126.75, 126.75])?;
        self.add_quantised(CacheType::Q4, [-8.0, 7.0], [-7.99, 6.98])?;
        self.add_heavy_keys()
    }

    /// Each number lies near one that the cache can store, so that rounding has one outcome on every
    /// device. In steps, those span `stored`, and a block's least and largest numbers are `ends`.
    fn add_quantised(&mut self, kind: CacheType, stored: [f32; 2], ends: [f32; 2]) -> Result<()> {
        const TOKENS: usize = 70;
        let mut numbers = |step: f32| -> Result<_> {
            let normal = self.random.normal(&[1, 1, TOKENS, FEATURES])?;
            let mut rounded = normal.mapv(|x| (x.tanh() * (stored[1] - 1.0)).round());
            let mut arriving = &rounded + normal.mapv(|x| (100.0 * x).sin() / 4.0);
            for end in 0..2 {
                rounded.index_axis_mut(Axis(3), end).fill(stored[end]);
                arriving.index_axis_mut(Axis(3), end).fill(ends[end]);
            }
            Ok([arriving * step, rounded * step])
        };
        let step = 2.0 / (stored[1] + 1.0);
        let ([k, stored_k], [v, stored_v]) = (numbers(step / 8.0)?.map(unmixed), numbers(step)?);

        let mut inputs = self.qkv(F32, [1, 2, TOKENS, TOKENS], [FEATURES; 2])?;
        let mut plain = inputs.clone();
        (inputs.k, inputs.v) = (Some(k.into()), Some(v.into()));
        (plain.k, plain.v) = (Some(stored_k.into()), Some(stored_v.into()));
        let cache = CacheConfig::new(F32, 1, FEATURES).cache_type(kind);
        let case = Case::new(format!("{kind} cache"), causal(), inputs);
        self.cases.push(case.cut_at(&[40, 41]).through(cache).held_to(plain));
        Ok(())
    }

    /// The first chunk sees all of itself, and the second sees what its weights have kept.
    fn add_heavy_keys(&mut self) -> Result<()> {
        const FIRST_CHUNK: usize = 60;
        let (tokens, kept, heavy, window) = (70, 2, 12, 8);
        let inputs = self.qkv(F32, [1, 2, tokens, tokens], [FEATURES; 2])?;
        let first = inputs.try_map(|_, tensor| tensor.view().slice(2, 0..FIRST_CHUNK))?;
        let output = causal().stats(Stats::KEY_MASS).run(&Reference, &first)?;
        let mass = output.key_mass()?.sum_axis(Axis(1));

        let mut older = Vec::from_iter(kept..FIRST_CHUNK + 1 - window);
        older.sort_by(|&a, &b| mass[[0, b]].total_cmp(&mass[[0, a]]));
        let mut mask = Array3::from_elem((1, tokens, tokens), true);
        for &evicted in &older[heavy..] {
            mask.slice_mut(s![0, FIRST_CHUNK.., evicted]).fill(false);
        }
        let cache = CacheConfig::new(F32, 1, FEATURES).window(window).keep_first(kept);
        let case = Case::new("cache with heavy keys", causal(), inputs.clone());
        let case = case.cut_at(&[FIRST_CHUNK]).through(cache.keep_heavy(heavy));
        self.cases.push(case.held_to(inputs.mask(mask)));
        Ok(())
    }
}

/// The keys that a quantised cache turns into these with its Hadamard matrix.
fn unmixed(mixed: ArrayD<f32>) -> ArrayD<f32> {
    let sign = |a: usize, b: usize| if (a & b).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
    ArrayD::from_shape_fn(mixed.shape(), |at| {
        (0..FEATURES).map(|feature| sign(at[3], feature) * mixed[[0, 0, at[2], feature]]).sum()
    })
}
