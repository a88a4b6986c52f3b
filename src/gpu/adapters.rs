//! Finds adapters and opens a device on one.

use super::Gpu;
use super::owner::Owner;
use crate::{Error, Result};
use wgpu::{Adapter, DeviceType, Features, PowerPreference};

impl Gpu {
    /// Opens the best adapter: a hardware one if there is one, else a software one.
    ///
    /// `WGPU_BACKEND`, `WGPU_ADAPTER_NAME` and `WGPU_POWER_PREF` narrow the choice.
    #[cfg(not(target_family = "wasm"))]
    pub fn new() -> Result<Self> {
        pollster::block_on(Self::new_async())
    }

    /// Opens the best hardware adapter, if there is one. Otherwise the [`Cpu`](crate::Cpu) is faster
    /// than any software driver.
    #[cfg(not(target_family = "wasm"))]
    pub fn hardware() -> Result<Option<Self>> {
        let adapters =
            Self::adapters().into_iter().filter(|adapter| !is_software(&adapter.get_info()));
        pollster::block_on(first_that_opens(adapters))
    }

    /// The adapters that can run the kernels, best first.
    #[cfg(not(target_family = "wasm"))]
    pub fn adapters() -> Vec<Adapter> {
        pollster::block_on(Self::adapters_async())
    }

    /// Opens a device of its own on this adapter, with the adapter's full limits.
    #[cfg(not(target_family = "wasm"))]
    pub fn from_adapter(adapter: &Adapter) -> Result<Self> {
        pollster::block_on(Self::from_adapter_async(adapter))
    }

    /// [`new`](Self::new) without blocking.
    pub async fn new_async() -> Result<Self> {
        first_that_opens(Self::adapters_async().await).await?.ok_or_else(|| {
            let set = |name| Some(format!(" with {name}={:?}", std::env::var(name).ok()?));
            let filters: String =
                ["WGPU_BACKEND", "WGPU_ADAPTER_NAME"].into_iter().filter_map(set).collect();
            Error::NoAdapter {
                reason: format!("wgpu found none that runs compute shaders{filters}"),
            }
        })
    }

    /// [`adapters`](Self::adapters) without blocking.
    pub async fn adapters_async() -> Vec<Adapter> {
        let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
        // A debug build would otherwise hand each unrolled shader's source to the driver too.
        descriptor.flags = wgpu::InstanceFlags::empty();
        let descriptor = descriptor.with_env();
        let backends = descriptor.backends;
        let mut adapters = wgpu::Instance::new(descriptor).enumerate_adapters(backends).await;

        let wanted = std::env::var("WGPU_ADAPTER_NAME").unwrap_or_default().to_lowercase();
        adapters.retain(|adapter| {
            adapter
                .get_downlevel_capabilities()
                .flags
                .contains(wgpu::DownlevelFlags::COMPUTE_SHADERS)
                && adapter.get_info().name.to_lowercase().contains(&wanted)
        });
        let preferred = match PowerPreference::from_env() {
            Some(PowerPreference::LowPower) => DeviceType::IntegratedGpu,
            _ => DeviceType::DiscreteGpu,
        };
        adapters.sort_by_cached_key(|adapter| {
            let info = adapter.get_info();
            (is_software(&info), info.backend == wgpu::Backend::Gl, info.device_type != preferred)
        });
        adapters
    }

    /// [`from_adapter`](Self::from_adapter) without blocking.
    pub async fn from_adapter_async(adapter: &Adapter) -> Result<Self> {
        let descriptor = device_descriptor(adapter, Features::empty());
        let (device, queue) = adapter.request_device(&descriptor).await.map_err(Error::device)?;
        Self::on(device, queue, Owner::unique(), Vec::new())
    }

    /// [`from_adapter`](Self::from_adapter), adding the kernels for f16 on cooperative matrices
    /// (tensor cores) if the adapter has them. Hardware then uses those for many queries.
    ///
    /// # Safety
    ///
    /// It turns on an experimental feature of wgpu, which may have bugs that are undefined
    /// behaviour: see [`wgpu::ExperimentalFeatures::enabled`]. Run `attnscope validate --matrices`
    /// on a device before relying on it.
    #[cfg(not(target_family = "wasm"))]
    pub unsafe fn from_adapter_with_matrices(adapter: &Adapter) -> Result<Self> {
        let needed =
            Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SHADER_F16 | Features::SUBGROUP;
        let sizes = matrix_sizes(adapter);
        if sizes.is_empty() || !adapter.features().contains(needed) {
            return Self::from_adapter(adapter);
        }
        // SAFETY: the caller accepts the same terms.
        let experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
        let descriptor =
            wgpu::DeviceDescriptor { experimental_features, ..device_descriptor(adapter, needed) };
        let (device, queue) =
            pollster::block_on(adapter.request_device(&descriptor)).map_err(Error::device)?;
        Self::on(device, queue, Owner::unique(), sizes)
    }
}

/// If none opens, the error is the first one's.
async fn first_that_opens(adapters: impl IntoIterator<Item = Adapter>) -> Result<Option<Gpu>> {
    let mut failure = None;
    for adapter in adapters {
        match Gpu::from_adapter_async(&adapter).await {
            Ok(gpu) => return Ok(Some(gpu)),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    failure.map_or(Ok(None), Err)
}

fn device_descriptor(adapter: &Adapter, needed: Features) -> wgpu::DeviceDescriptor<'static> {
    let useful = Features::SUBGROUP
        | Features::SHADER_F16
        | Features::SHADER_INT64
        | Features::TIMESTAMP_QUERY;
    wgpu::DeviceDescriptor {
        label: Some("attnscope"),
        required_limits: adapter.limits(),
        required_features: adapter.features() & useful | needed,
        ..Default::default()
    }
}

/// wgpu does not check a shader's matrices against what the adapter offers.
#[cfg(not(target_family = "wasm"))]
fn matrix_sizes(adapter: &Adapter) -> Vec<usize> {
    use wgpu::CooperativeScalarType::{F16, F32};
    let (info, offered) = (adapter.get_info(), adapter.cooperative_matrix_properties());
    let is_offered = |size: u32| {
        offered.iter().any(|m| {
            [m.m_size, m.n_size, m.k_size] == [size; 3] && (m.ab_type, m.cr_type) == (F16, F32)
        })
    };
    if is_software(&info) {
        // lavapipe offers 8 and runs 16 too, but crashes on both unless its subgroups are 8 wide.
        return if is_offered(8) && info.subgroup_max_size == 8 { vec![8, 16] } else { Vec::new() };
    }
    [8, 16].into_iter().filter(|&size| is_offered(size)).map(|size| size as usize).collect()
}

/// A virtual machine may pass llvmpipe on under another device type.
pub(super) fn is_software(info: &wgpu::AdapterInfo) -> bool {
    info.device_type == DeviceType::Cpu || info.name.to_lowercase().contains("llvmpipe")
}
