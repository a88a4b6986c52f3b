//! A copy of a call's keys and values that can be changed for one sequence at a time.

use super::SequenceKeys;
use super::sequence::Page;
use crate::error::{Result, try_filled};
use crate::spec::{DType, Inputs, KeyPlaces, Problem, Request, Tensor};
use ndarray::{Array2, ArrayD};
use rayon::prelude::*;

/// They are f32 with no scales, and no two sequences share a page.
pub struct OwnKeys {
    /// Row-major.
    pub k: ArrayD<f32>,
    /// None where the call's own will do.
    v: Option<ArrayD<f32>>,
    page_table: Option<Array2<i32>>,
}

impl OwnKeys {
    pub fn new(request: &Request<'_>) -> Result<Self> {
        let Request { problem, inputs } = request;
        let (mut sources, mut page_table) = (Vec::from_iter(0..problem.batch()), None);
        if let KeyPlaces::Paged { page_size, .. } = problem.key_places {
            let width = problem.held_keys.len() / page_size;
            let table = page_table.insert(Array2::zeros((problem.sequences(), width)));
            sources.clear();
            for (sequence, mut entries) in table.outer_iter_mut().enumerate() {
                let keys = SequenceKeys::new(request, sequence);
                for (entry, key) in entries.iter_mut().zip(keys.held.clone().step_by(page_size)) {
                    *entry = sources.len() as i32;
                    sources.push(keys.place(key)[0]);
                }
            }
        }
        let k = inputs.k.as_ref().expect("attention");
        let v = inputs.v.as_ref().filter(|v| v.dtype() != DType::F32 || page_table.is_some());
        Ok(Self {
            k: copied("k", k, inputs.k_scale.as_ref(), &sources)?,
            v: v.map(|v| copied("v", v, inputs.v_scale.as_ref(), &sources)).transpose()?,
            page_table,
        })
    }

    /// `k` may have other features.
    pub fn with_k(self, k: ArrayD<f32>) -> Self {
        Self { k, ..self }
    }

    /// The call that they were copied from, on them.
    pub fn request<'a>(&'a self, original: &'a Request<'_>) -> Request<'a> {
        let inputs = original.inputs.map(Tensor::view);
        let inputs = Inputs {
            k: Some(Tensor::from(&self.k)),
            v: self.v.as_ref().map(Tensor::from).or(inputs.v),
            page_table: self.page_table.as_ref().map(Tensor::from),
            k_scale: None,
            v_scale: None,
            ..inputs
        };
        let mut problem = Problem { kv_dtypes: [DType::F32; 2], ..original.problem.clone() };
        if let KeyPlaces::Paged { pages, .. } = &mut problem.key_places {
            *pages = self.k.shape()[0];
        }
        Request { problem, inputs }
    }
}

/// These indices of the tensor's first axis, if it has all four.
fn copied(
    name: &str,
    tensor: &Tensor<'_>,
    scale: Option<&Tensor<'_>>,
    sources: &[usize],
) -> Result<ArrayD<f32>> {
    let mut shape = tensor.shape().to_vec();
    if let [pages, _, _, _] = &mut shape[..] {
        *pages = sources.len();
    }
    let &[slots, features] = shape.last_chunk().expect("checked");
    let len = shape.iter().fold(1, |len: usize, &axis| len.saturating_mul(axis));
    let mut values = try_filled(name, len, 0.0)?;
    let pages = values.par_chunks_mut((len / sources.len().max(1)).max(1)).zip(sources);
    pages.for_each(|(to, &source)| {
        let page = Page::new(tensor, scale, source);
        for (row, to) in to.chunks_mut(features).enumerate() {
            page.read(row / slots, row % slots, to);
        }
    });
    Ok(ArrayD::from_shape_vec(shape, values).expect("sized from the shape"))
}
