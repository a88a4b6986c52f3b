//! What the smaller cache costs each head, in weight and in `out`.

use super::layer::Call;
use super::smaller_cache::SmallerCache;
use crate::front_end::{Error, Options, Result};
use crate::ndarray::{Array2, Array3, s};
use crate::{Backend, DType, Inputs, Measure, Stats, Tensor};
use std::fmt;

#[derive(Clone, Copy)]
pub struct Cost {
    /// The mean total variation of the rows that see a key.
    pub weight_moved: f32,
    /// The norm of the change in `out`, over that of `out`. None without `v`.
    pub out_change: Option<f32>,
}

#[derive(Clone, Copy)]
pub struct HeadCost {
    pub keeping_first: Cost,
    pub keeping_none: Cost,
}

/// A layer on one smaller cache.
pub struct LayerCost {
    /// Of each row, `[B, H, Nq]`.
    pub variation: Array3<f32>,
    pub heads: Vec<Cost>,
}

impl LayerCost {
    /// With none of the first keys kept, and with them.
    pub fn measure(call: &Call, backend: &dyn Backend, cache: &SmallerCache) -> Result<[Self; 2]> {
        let Call { inputs, rows, options, .. } = call;
        let whole = out_of_each_row(call, options, backend)?;
        let measure = |keeps_first| -> Result<Self> {
            let smaller = cache.apply(options, keeps_first);
            let what = Measure::TotalVariation(smaller.attention());
            let variation = options.attention().measure(backend, inputs, &what)?;
            let variation = rows.at_rank_3(variation.view())?;
            let outs = whole.as_ref().zip(out_of_each_row(call, &smaller, backend)?);
            let moved = variation.flatten();
            let of_head = |head| {
                let sum = |term: &dyn Fn(usize) -> f32| -> f64 {
                    rows.of_head(head).map(|row| f64::from(term(row))).sum()
                };
                let out_change = outs.as_ref().map(|(whole, changed)| {
                    let size = sum(&|row| whole.row(row).pow2().sum());
                    let change = sum(&|row| (&changed.row(row) - &whole.row(row)).pow2().sum());
                    if change == 0.0 { 0.0 } else { (change / size).sqrt() as f32 }
                });
                let weight_moved = (sum(&|row| moved[row]) / sum(&|_| 1.0).max(1.0)) as f32;
                Cost { weight_moved, out_change }
            };
            Ok(Self { heads: (0..rows.heads).map(of_head).collect(), variation })
        };
        Ok([measure(false)?, measure(true)?])
    }

    pub fn of_head(&self, head: usize) -> crate::ndarray::ArrayView2<'_, f32> {
        self.variation.slice(s![.., head, ..])
    }
}

fn out_of_each_row(
    Call { inputs, rows, .. }: &Call,
    options: &Options,
    backend: &dyn Backend,
) -> Result<Option<Array2<f32>>> {
    let Some(&features) = inputs.v.as_ref().and_then(|v| v.shape().last()) else { return Ok(None) };
    let mut inputs: Inputs<Tensor<'_>> = inputs.map(Tensor::view);
    // `out` has the type of `q`, whose rounding would pass for a change.
    inputs.q = inputs.q.map(|q| if q.dtype() == DType::F32 { q } else { q.cast(DType::F32) });
    let attention = options.attention().stats(Stats::empty()).dropout(0.0, 0);
    let out = attention.run(backend, &inputs)?.into_out::<f32>()?;
    Ok(Some(out.into_shape_clone((rows.total(), features)).map_err(Error::input)?))
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "moves {:.1}% of the weight", 100.0 * self.weight_moved)?;
        self.out_change.map_or(Ok(()), |x| write!(f, " and changes `out` by {:.1}%", 100.0 * x))
    }
}
