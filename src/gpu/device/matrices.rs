//! Finds out which cooperative matrices (tensor cores) a device can use.

use crate::gpu::hardware::{MatrixType, is_software};
use crate::spec::DType;
use wgpu::{Adapter, AdapterInfo, Backend, CooperativeScalarType, Features};

/// Set to anything but 0, it keeps every `Gpu` from using or asking for matrices.
const SWITCH: &str = "ATTNSCOPE_NO_MATRICES";

pub fn are_switched_off() -> bool {
    std::env::var_os(SWITCH).is_some_and(|value| !value.is_empty() && value != "0")
}

/// On Vulkan the shaders go in as SPIR-V of our own, which needs passthrough.
pub fn features(backend: Backend) -> Features {
    let on_vulkan =
        if backend == Backend::Vulkan { Features::PASSTHROUGH_SHADERS } else { Features::empty() };
    Features::EXPERIMENTAL_COOPERATIVE_MATRIX
        | Features::SHADER_F16
        | Features::SUBGROUP
        | on_vulkan
}

/// wgpu does not check a shader's matrices against what the adapter offers.
pub fn of_adapter(adapter: &Adapter) -> Vec<MatrixType> {
    let (info, offered) = (adapter.get_info(), adapter.cooperative_matrix_properties());
    if !adapter.features().contains(features(info.backend)) {
        return Vec::new();
    }
    let is_offered = |&MatrixType { size, element }: &MatrixType| {
        let scalar = match element {
            DType::F16 => CooperativeScalarType::F16,
            _ => CooperativeScalarType::F32,
        };
        offered.iter().any(|m| {
            [m.m_size, m.n_size, m.k_size] == [size as u32; 3]
                && (m.ab_type, m.cr_type) == (scalar, CooperativeScalarType::F32)
        })
    };
    let halves = [16, 8].map(|size| MatrixType { size, element: DType::F16 });
    if is_software(&info) {
        // lavapipe offers 8 and runs 16 too, but crashes on both unless its subgroups are 8 wide.
        let runs = is_offered(&halves[1]) && info.subgroup_max_size == 8;
        return if runs { halves.into() } else { Vec::new() };
    }
    // Elsewhere f32 matrices may keep only 10 bits of each operand.
    let on_metal =
        (info.backend == Backend::Metal).then_some(MatrixType { size: 8, element: DType::F32 });
    halves.into_iter().chain(on_metal).filter(is_offered).collect()
}

/// Only an adapter lists its matrices, and a device does not keep its own, so this finds it again.
#[cfg(not(target_family = "wasm"))]
pub fn of_borrowed(device: &wgpu::Device) -> Vec<MatrixType> {
    let info = device.adapter_info();
    if are_switched_off() || !device.features().contains(features(info.backend)) {
        return Vec::new();
    }
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    (descriptor.backends, descriptor.flags) = (info.backend.into(), wgpu::InstanceFlags::empty());
    let adapters = pollster::block_on(super::adapters::enumerate(descriptor));
    let identity = |info: AdapterInfo| (info.name, info.vendor, info.device, info.driver_info);
    let own = adapters.iter().find(|other| identity(other.get_info()) == identity(info.clone()));
    own.map(of_adapter).unwrap_or_default()
}

#[cfg(target_family = "wasm")]
pub fn of_borrowed(_: &wgpu::Device) -> Vec<MatrixType> {
    Vec::new()
}

/// What a device that was opened with matrices lacks for the kernels to use them.
pub fn missing_features(info: &AdapterInfo, enabled: Features) -> Option<Features> {
    let missing = features(info.backend) - enabled;
    let is_wanted = enabled.contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);
    (is_wanted && !missing.is_empty() && !are_switched_off()).then_some(missing)
}
