//! A tensor on either side, so that one set of checks serves the GPU and the CPU.

use crate::front_end::Result;
use crate::{DeviceTensor, Gpu, Inputs, Tensor};
use std::ops::Range;

pub enum AnyTensor<'a> {
    Device(&'a Gpu, DeviceTensor),
    Host(Tensor<'a>),
}

impl<'a> AnyTensor<'a> {
    pub fn of_device(gpu: &'a Gpu, inputs: &Inputs<DeviceTensor>) -> Inputs<Self> {
        inputs.map(|tensor| Self::Device(gpu, tensor.clone()))
    }

    pub fn of_host(inputs: &'a Inputs<Tensor<'_>>) -> Inputs<Self> {
        inputs.map(|tensor| Self::Host(tensor.view()))
    }

    pub fn heads(&self) -> usize {
        match self {
            Self::Device(_, tensor) => tensor.layout().shape()[1],
            Self::Host(tensor) => tensor.shape()[1],
        }
    }

    /// A copy of these ranges of the first axes, with all of the others.
    pub fn read<const N: usize>(&self, ranges: [Range<usize>; N]) -> Result<Tensor<'static>> {
        let mut cuts = ranges.into_iter().enumerate();
        Ok(match self {
            Self::Device(gpu, tensor) => gpu.download(
                &cuts.try_fold(tensor.clone(), |part, (axis, range)| part.slice(axis, range))?,
            )?,
            Self::Host(tensor) => cuts
                .try_fold(tensor.view(), |part, (axis, range)| part.slice(axis, range))?
                .into_owned(),
        })
    }
}
