//! The one list of what runs a call: the reference, the CPU at each SIMD level, and every
//! kernel able to.

use attnscope::{Attention, Backend, Cpu, Gpu, Inputs, Kernel, Reference, Tensor, wgpu};
use std::sync::Mutex;

/// A GPU that no other running test has, since lavapipe compiles on one thread a device. It is
/// passed on afterwards, with the shaders that it compiled.
pub fn gpu() -> &'static Gpu {
    static IDLE: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());
    struct Lease(&'static Gpu);
    impl Drop for Lease {
        fn drop(&mut self) {
            IDLE.lock().unwrap().push(self.0);
        }
    }
    thread_local!(static LEASE: Lease = {
        let idle = IDLE.lock().unwrap().pop();
        Lease(idle.unwrap_or_else(|| Box::leak(Box::new(open()))))
    });
    LEASE.with(|lease| lease.0)
}

fn open() -> Gpu {
    Gpu::from_adapter(&adapter()).unwrap()
}

/// The most scratch memory that the docs allow a call on this device, and room for its tables.
pub fn scratch_cap() -> u64 {
    if gpu().is_software() { 33 << 20 } else { 97 << 20 }
}

pub fn adapter() -> wgpu::Adapter {
    Gpu::adapters().into_iter().next().expect("these tests need an adapter")
}

/// A device as an engine would bring it: these limits, and no optional feature.
pub fn borrowed_gpu(required_limits: wgpu::Limits) -> Gpu {
    borrow(wgpu::DeviceDescriptor { required_limits, ..Default::default() })
}

/// A device with the adapter's limits, and those of these features that it has.
pub fn gpu_with(features: wgpu::Features) -> Gpu {
    let adapter = adapter();
    let (required_limits, required_features) = (adapter.limits(), features & adapter.features());
    borrow(wgpu::DeviceDescriptor { required_limits, required_features, ..Default::default() })
}

fn borrow(descriptor: wgpu::DeviceDescriptor<'_>) -> Gpu {
    let adapter = adapter();
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).unwrap();
    Gpu::from_wgpu(device, queue).unwrap()
}

/// `gpu` pinned to each kernel that can run the call, with that kernel's name.
pub fn kernels(gpu: &Gpu, attn: &Attention, inputs: &Inputs<Tensor<'_>>) -> Vec<(String, Gpu)> {
    let mut kernels = gpu.kernels_for(attn, &inputs.map(Tensor::layout)).unwrap();
    assert_eq!(gpu.passed_over(), [], "these would go untested");
    assert!(!kernels.is_empty(), "no kernel runs {}", describe(attn, inputs));
    let default = kernels[0];
    kernels.retain(|&kernel| kernel == default || !is_tested_elsewhere(kernel));
    kernels.into_iter().map(|kernel| (format!("{kernel:?}"), gpu.with_kernel(kernel))).collect()
}

/// CI runs the tests on a software driver and as hardware, and forces each kernel in only one of them.
fn is_tested_elsewhere(kernel: Kernel) -> bool {
    let names = std::env::var("ATTNSCOPE_TESTED_ELSEWHERE").unwrap_or_default();
    names.split_terminator(',').any(|name| name.parse::<Kernel>().unwrap() == kernel)
}

/// Every way to run a valid call, by name. The reference comes first.
pub fn backends(attn: &Attention, inputs: &Inputs<Tensor<'_>>) -> Vec<(String, Box<dyn Backend>)> {
    with_host_backends(kernels(gpu(), attn, inputs))
}

/// Each backend with its own choice of kernel, for calls that have no list of kernels.
pub fn default_backends() -> Vec<(String, Box<dyn Backend>)> {
    with_host_backends(vec![("Gpu".into(), gpu().clone())])
}

fn with_host_backends(gpus: Vec<(String, Gpu)>) -> Vec<(String, Box<dyn Backend>)> {
    fn boxed(name: String, backend: impl Backend + 'static) -> (String, Box<dyn Backend>) {
        (name, Box::new(backend))
    }
    let mut all = vec![boxed("Reference".into(), Reference)];
    all.extend(Cpu::levels().into_iter().map(|level| boxed(format!("{level:?}"), level)));
    all.extend(gpus.into_iter().map(|(name, gpu)| boxed(name, gpu)));
    all
}

/// The call, for a failure's message.
pub fn describe(attn: &Attention, inputs: &Inputs<Tensor<'_>>) -> String {
    let tensors = inputs.iter().map(|(name, tensor)| format!("{name} {}", tensor.layout()));
    format!("{} with {attn:?}", tensors.collect::<Vec<_>>().join(", "))
}
