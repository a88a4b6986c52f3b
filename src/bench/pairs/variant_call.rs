//! The calls of the pairs that time score and mask functions, dropout and top keys.

use super::Side;
use super::call::{Call, HostInputs};
use crate::bench::{Case, Timing};
use crate::front_end::{AnyBackend, Error, Random, Result};
use crate::functions::{Table, documents};
use crate::spec::Request;
use crate::{Attention, DType, Inputs, Mask, Stats, Tensor, reference};
use ndarray::{Array1, Array2};

/// How many rows are held to the reference.
const CHECKED_ROWS: usize = 16;
/// So many times the documents, for [`Variant::MoreDocuments`].
pub const MORE: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Variant {
    /// The causal rule as a mask function, and not built in.
    MaskFunction,
    /// ALiBi as a score function, and not built in.
    ScoreFunction,
    /// The case's sequences are documents of one long sequence, and not a batch.
    Documents,
    /// It has [`MORE`] times the documents.
    MoreDocuments,
    Dropout,
    TopKeys,
}

pub struct VariantCall {
    attention: Attention,
    inputs: HostInputs,
    call: Call,
}

impl Variant {
    /// The subject and the baseline.
    pub fn load(self, backend: &AnyBackend, case: &Case) -> Result<[VariantCall; 2]> {
        let (causal, plain) = (case.options.attention(), random_inputs(case)?);
        let slopes = Array1::from_shape_fn(case.heads, |head| {
            (-8.0 * (head + 1) as f32 / case.heads as f32).exp2()
        });
        let shift = (case.keys - case.queries) as i32;
        let baseline = || (causal.clone(), plain.clone());
        let both = match self {
            Self::MaskFunction => {
                let attention = causal.clone().mask(Mask::none());
                [(attention.mask_mod(|_, _, i, j| j.le(i + shift)), plain.clone()), baseline()]
            }
            Self::ScoreFunction => {
                let attention = causal.clone().score_mod(|score, _, h, i, j| {
                    score - Table::floats(0).at([h]) * (i + shift - j).abs().to_real()
                });
                [(attention, plain.clone().table_0(slopes.clone())), (causal, plain.alibi(slopes))]
            }
            Self::Documents => [as_documents(case, case.batch)?, baseline()],
            Self::MoreDocuments => {
                [as_documents(case, MORE * case.batch)?, as_documents(case, case.batch)?]
            }
            Self::Dropout => [(causal.clone().dropout(0.1, 1), plain.clone()), baseline()],
            Self::TopKeys => [(causal.clone().stats(Stats::TOP_KEYS), plain.clone()), baseline()],
        };
        let [subject, baseline] =
            both.map(|(attention, inputs)| VariantCall::new(backend, attention, inputs));
        Ok([subject?, baseline?])
    }
}

fn random_inputs(case: &Case) -> Result<Inputs<Tensor<'static>>> {
    let mut random = Random::new();
    case.layouts().try_map(|_, layout| random.tensor(layout.dtype(), layout.shape()))
}

/// So many of the case's sequences, one after another.
fn as_documents(case: &Case, count: usize) -> Result<(Attention, Inputs<Tensor<'static>>)> {
    let tokens = count * case.keys;
    let joined = Case { batch: 1, queries: tokens, keys: tokens, ..*case };
    let ids = Array2::from_shape_fn((1, tokens), |(_, token)| (token / case.keys) as i32);
    let attention = case.options.attention();
    let attention = attention.mask_mod(|b, _, i, j| documents(Table::integers(0), b, i, j));
    Ok((attention, random_inputs(&joined)?.table_0(ids)))
}

impl VariantCall {
    /// Any tiles are found once, as for all the layers of a model.
    fn new(
        backend: &AnyBackend,
        mut attention: Attention,
        inputs: Inputs<Tensor<'static>>,
    ) -> Result<Self> {
        if attention.mask_function.is_some() {
            attention = attention.clone().mask_tiles(attention.find_mask_tiles(&inputs)?);
        }
        let inputs = HostInputs::new(inputs);
        let call = Call::new(backend, attention.clone(), inputs.clone())?;
        Ok(Self { attention, inputs, call })
    }
}

impl Side for VariantCall {
    fn mismatches(&mut self) -> Result<Vec<String>> {
        let (output, request) = (self.call.run()?, Request::new(&self.attention, &self.inputs)?);
        let last = request.problem.rows() - 1;
        let rows = Vec::from_iter((1..=CHECKED_ROWS).map(|share| last * share / CHECKED_ROWS));
        let exact = reference::of_rows(&request, &rows)?;
        // Sixteen-bit results have about this rounding, and random values are about 1 in size.
        let bound = match request.problem.dtype {
            DType::F32 => 5e-5,
            DType::F16 => 4e-3,
            _ => 3e-2,
        };
        let mut wrong = Vec::new();
        // Keys that nearly tie may swap, which their weights allow for.
        for (name, found) in output.iter().filter(|(name, _)| *name != Stats::TOP_KEYS.name()) {
            let (found, exact) = (found.to_f32(), exact.get(name).expect("the same call"));
            let found =
                found.to_shape((last + 1, exact.len() / rows.len())).map_err(Error::input)?;
            for (&row, exact) in rows.iter().zip(exact.rows()) {
                let is_near =
                    |(&found, exact): (&f32, &f64)| (f64::from(found) - exact).abs() <= bound;
                if !found.row(row).iter().zip(exact).all(is_near) {
                    wrong.push(format!("{name}: row {row} is over {bound:e} from the reference"));
                }
            }
        }
        Ok(wrong)
    }

    fn time(&mut self) -> Result<Timing> {
        self.call.time()
    }

    fn kernel(&self) -> String {
        self.call.kernel()
    }

    fn bytes(&self) -> Option<u64> {
        None
    }
}
