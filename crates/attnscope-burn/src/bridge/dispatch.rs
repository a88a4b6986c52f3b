//! Looks inside tensors that may be of any backend, with or without autodiff.

use super::Primitive;
use burn::backend::{BackendTensor, Cube, DispatchTensor, DispatchTensorKind};
use burn::tensor::{GradientCheckpointingStrategy, Tensor};

/// The data of a tensor that is on one of our devices.
pub fn primitive(tensor: &DispatchTensor) -> Primitive {
    match on_cube(&tensor.kind) {
        BackendTensor::Autodiff(tensor) => tensor.primitive().clone(),
        BackendTensor::Float(tensor)
        | BackendTensor::Int(tensor)
        | BackendTensor::Bool(tensor)
        | BackendTensor::Quantized(tensor) => tensor.clone(),
    }
}

/// Whether a tensor on one of our devices requires a gradient, or comes from one that does.
pub fn is_tracked(tensor: &DispatchTensor) -> bool {
    matches!(on_cube(&tensor.kind), BackendTensor::Autodiff(tensor) if tensor.is_tracked())
}

/// A float tensor as a constant of autodiff, unless it has autodiff already.
pub fn with_autodiff(
    tensor: DispatchTensor,
    strategy: GradientCheckpointingStrategy,
) -> DispatchTensor {
    // Neither step looks at the rank.
    let tensor = Tensor::<1>::from_dispatch(tensor);
    tensor.autodiff().with_gradient_checkpointing_strategy(strategy).into_dispatch()
}

fn on_cube(kind: &DispatchTensorKind) -> &BackendTensor<Cube> {
    match kind {
        DispatchTensorKind::Cube(tensor) => tensor,
        DispatchTensorKind::Autodiff(inner) => on_cube(inner),
        #[allow(unreachable_patterns, reason = "the user's features add backends")]
        _ => unreachable!("the device was checked"),
    }
}
