//! A vector of the power iteration.

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
    ParamId, RunningState,
};
use burn::tensor::{Device, FloatDType, Tensor};

/// Clones and forks have the same weights, so they share it, and a forward pass through any of them
/// counts. Only `map` changes the weights, in an optimiser's step or in loading, so that ends the
/// sharing. A bare `RunningState` would go on to follow the weights of another clone.
#[derive(Clone, Debug)]
pub struct Direction {
    id: ParamId,
    state: RunningState<Tensor<2>>,
}

impl Direction {
    pub fn new(vector: Tensor<2>) -> Self {
        Self::with_id(ParamId::new(), vector)
    }

    fn with_id(id: ParamId, vector: Tensor<2>) -> Self {
        Self { id, state: RunningState::with_id(id, vector) }
    }

    /// As an f32 constant. A fork may have left it on another device.
    pub fn on(&self, device: &Device) -> Tensor<2> {
        self.state.value().without_autodiff().to_device(device).cast(FloatDType::F32)
    }

    pub fn set(&self, vector: Tensor<2>) {
        self.state.update(vector);
        // Until this call, neither `value` nor a record sees the update.
        self.state.value_sync();
    }
}

impl Module for Direction {
    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let own = Self::with_id(self.id, self.state.value());
        Self { state: own.state.map(mapper), ..own }
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.state.visit(visitor);
    }

    /// The weights say where the layer is.
    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }

    fn fork(self, device: &Device) -> Self {
        Self { state: self.state.fork(device), ..self }
    }

    fn to_device(self, device: &Device) -> Self {
        Self { state: self.state.to_device(device), ..self }
    }

    fn train(self) -> Self {
        Self { state: self.state.train(), ..self }
    }

    fn valid(&self) -> Self {
        Self { id: self.id, state: self.state.valid() }
    }

    fn materialize(self) -> Self {
        self
    }
}

impl ModuleDisplayDefault for Direction {
    fn content(&self, content: Content) -> Option<Content> {
        self.state.content(content)
    }
}

impl ModuleDisplay for Direction {}
