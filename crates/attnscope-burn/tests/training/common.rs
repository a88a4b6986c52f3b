//! Devices, seeded values and comparisons.

use attnscope::wgpu;
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::wgpu::WgpuSetup;
use burn::tensor::{Bool, Device, FloatDType, Gradients, Tensor, TensorData};

pub const TOLERANCE: f32 = 1e-4;

pub fn gpu() -> Device {
    attnscope_burn::device().unwrap().autodiff()
}

pub fn cpu() -> Device {
    Device::flex().autodiff()
}

/// A wgpu device that nothing else uses.
pub fn own_setup() -> WgpuSetup {
    let instance =
        wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
    let descriptor =
        wgpu::DeviceDescriptor { required_limits: adapter.limits(), ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).unwrap();
    WgpuSetup { backend: adapter.get_info().backend, instance, adapter, device, queue }
}

/// Uniform in -1..1, and the same on every device.
pub fn random<const D: usize>(shape: [usize; D], seed: u64, device: &Device) -> Tensor<D> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let values: Vec<f32> = (0..shape.iter().product()).map(|_| rng.f32() * 2.0 - 1.0).collect();
    Tensor::from_data(TensorData::new(values, shape), device)
}

/// `rule` gets each element's index.
pub fn mask<const D: usize>(
    shape: [usize; D],
    device: &Device,
    rule: impl Fn([usize; D]) -> bool,
) -> Tensor<D, Bool> {
    let index = |flat: usize| {
        std::array::from_fn(|axis| flat / shape[axis + 1..].iter().product::<usize>() % shape[axis])
    };
    let values: Vec<_> = (0..shape.iter().product()).map(|flat| rule(index(flat))).collect();
    Tensor::from_data(TensorData::new(values, shape), device)
}

/// A loss whose gradient differs for each element.
pub fn weighted_sum<const D: usize>(x: Tensor<D>, seed: u64) -> Tensor<1> {
    let weights = random(x.dims(), seed, &x.device());
    (x.cast(FloatDType::F32) * weights).sum()
}

#[derive(Clone, Debug, PartialEq)]
pub struct Values {
    shape: Vec<usize>,
    pub values: Vec<f32>,
}

pub fn values<const D: usize>(tensor: &Tensor<D>) -> Values {
    Values { shape: tensor.dims().to_vec(), values: tensor.try_to_vec_as().unwrap() }
}

#[track_caller]
pub fn assert_close(what: &str, found: &Values, expected: &Values, tolerance: f32) {
    assert_eq!(found.shape, expected.shape, "{what}");
    for (index, (found, expected)) in found.values.iter().zip(&expected.values).enumerate() {
        assert!((found - expected).abs() <= tolerance, "{what}[{index}]: {found}, not {expected}");
    }
}

#[track_caller]
pub fn assert_all_close(found: &[(String, Values)], expected: &[(String, Values)], tolerance: f32) {
    assert_eq!(found.len(), expected.len());
    for ((name, found), (_, expected)) in found.iter().zip(expected) {
        assert_close(name, found, expected, tolerance);
    }
}

/// Gives every parameter seeded values, so that runs agree, and twins on two devices. Burn's own
/// seed would not do: tests that run together draw from one generator.
pub fn seeded<M: Module>(module: M, seed: u64) -> M {
    struct Seeder(u64);
    impl ModuleMapper for Seeder {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            if !param.val().is_require_grad() {
                return param;
            }
            self.0 += 1;
            param.map(|old| {
                (random(old.dims(), self.0, &old.device()) * 0.4).detach().require_grad()
            })
        }
    }
    with_seeded_vectors(module).map(&mut Seeder(seed))
}

/// Replaces the random start of each power iteration, whose unit vectors alone do not train.
pub fn with_seeded_vectors<M: Module>(module: M) -> M {
    struct Seeder;
    impl ModuleMapper for Seeder {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            if param.val().is_require_grad() {
                return param;
            }
            param.map(|old| {
                let vector = random(old.dims(), 0, &old.device());
                vector.clone() / vector.square().sum().sqrt().unsqueeze()
            })
        }
    }
    module.map(&mut Seeder)
}

/// The gradient of each parameter that trains, in the order of the fields.
pub fn parameter_gradients(module: &impl Module, grads: &Gradients) -> Vec<(String, Values)> {
    struct Collector<'a>(&'a Gradients, Vec<(String, Values)>);
    impl ModuleVisitor for Collector<'_> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if param.val().is_require_grad() {
                let name = format!("the gradient of parameter {}", self.1.len());
                let gradient = values(&param.val().grad(self.0).expect(&name));
                self.1.push((name, gradient));
            }
        }
    }
    let mut collector = Collector(grads, Vec::new());
    module.visit(&mut collector);
    collector.1
}
