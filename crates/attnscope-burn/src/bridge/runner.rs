//! Plans a call, and queues it as one operation of Burn's fusion layer.

use super::plans::Plans;
use super::submit::submit;
use super::{Primitive, map_outputs};
use crate::{Error, Result};
use attnscope::{Attention, Gpu, Inputs, Layout, Outputs, Plan};
use burn::backend::fusion::custom::{CustomOpIr, HandleContainer, OperationIr, TensorIr};
use burn::backend::fusion::stream::{Operation, StreamId};
use burn::backend::{ExecutionError, Shape, TensorMetadata};
use burn::tensor::{BoolStore, DType};
use burn_cubecl::CubeBackend;
use burn_cubecl::fusion::{CubeFusionHandle, FusionCubeRuntime};
use std::sync::Arc;

/// What is kept for each device.
#[derive(Debug)]
pub struct Runner {
    pub gpu: Gpu,
    plans: Plans,
}

impl Runner {
    pub fn new(gpu: Gpu) -> Self {
        Self { gpu, plans: Plans::default() }
    }

    /// Checks a call, and compiles it if it is new. It queues nothing.
    pub fn plan(
        &self,
        options: &Attention,
        inputs: &Inputs<impl TensorMetadata>,
    ) -> Result<Arc<Plan>> {
        let layouts = inputs.try_map(|name, tensor| {
            let found = tensor.dtype();
            let dtype = core_dtype(found)
                .ok_or_else(|| Error::argument(name, found.name(), "f32, f16 or bf16"))?;
            Ok::<_, Error>(Layout::new(dtype, &tensor.shape()))
        })?;
        Ok(self.plans.get(&self.gpu, options, layouts)?)
    }

    pub fn queue(&self, plan: Arc<Plan>, inputs: &Inputs<Primitive>) -> Outputs<Primitive> {
        let client = &inputs.q.as_ref().expect("the plan was checked").client;
        let mut written = Vec::new();
        let outputs = map_outputs(&plan.output_layouts(), |_, layout| {
            let shape = Shape::from(layout.shape().to_vec());
            let tensor = TensorIr::uninit(client.create_empty_handle(), shape, burn_dtype(layout));
            written.push(tensor.clone());
            tensor
        });
        let inputs = inputs.map(|tensor| tensor.clone().into_ir());
        let read: Vec<_> = inputs.iter().map(|(_, tensor)| tensor.clone()).collect();

        let description = OperationIr::Custom(CustomOpIr::new("attnscope", &read, &written));
        let job = Job { gpu: self.gpu.clone(), plan, inputs, outputs: outputs.clone() };
        let mut results = client.register(StreamId::current(), description, job).into_iter();
        map_outputs(&outputs, |_, _| results.next().expect("one for each that is written"))
    }
}

/// The type in which the kernels get a tensor, if they take it.
pub fn core_dtype(dtype: DType) -> Option<attnscope::DType> {
    match dtype {
        DType::F32 => Some(attnscope::DType::F32),
        DType::F16 => Some(attnscope::DType::F16),
        DType::BF16 => Some(attnscope::DType::BF16),
        DType::Bool(BoolStore::U32) => Some(attnscope::DType::I32),
        DType::Bool(_) => Some(attnscope::DType::Bool),
        _ => (dtype.is_int() || dtype.is_uint()).then_some(attnscope::DType::I32),
    }
}

fn burn_dtype(output: &Layout) -> DType {
    match output.dtype() {
        attnscope::DType::F16 => DType::F16,
        attnscope::DType::BF16 => DType::BF16,
        attnscope::DType::I32 => DType::I32,
        _ => DType::F32,
    }
}

#[derive(Debug)]
struct Job {
    gpu: Gpu,
    plan: Arc<Plan>,
    inputs: Inputs<TensorIr>,
    outputs: Outputs<TensorIr>,
}

impl Operation<FusionCubeRuntime> for Job {
    /// Burn reports a failure here when a result that depends on it is read.
    fn execute(
        &self,
        handles: &mut HandleContainer<CubeFusionHandle>,
    ) -> Result<(), ExecutionError> {
        // CubeCL has one tensor type for floats, integers and booleans.
        let inputs = self.inputs.map(|tensor| handles.get_float_tensor::<CubeBackend>(tensor));
        let results = submit(&self.gpu, &self.plan, &inputs, &self.outputs)
            .map_err(|error| ExecutionError::generic(format!("attnscope: {error}")))?;
        for (id, tensor) in results {
            handles.register_float_tensor::<CubeBackend>(&id, tensor);
        }
        Ok(())
    }
}
