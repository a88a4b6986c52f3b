//! Opens a `Gpu`, on the best adapter or on the caller's device.

use super::device::{Gpu, enumerate, matrices};
use super::hardware::is_software;
use crate::error::{Error, Result};
use wgpu::{Adapter, DeviceType, Features, PowerPreference};

impl Gpu {
    /// Uses your device, so that the kernels can work on your buffers.
    ///
    /// WebGPU's default limits are enough. Kernels are chosen from the features and limits that
    /// the device was opened with, and its error and loss handlers are left alone. With the
    /// [useful features](Self::useful_features) it gets the fastest kernels.
    pub fn from_wgpu(device: wgpu::Device, queue: wgpu::Queue) -> Result<Self> {
        let matrices = matrices::of_borrowed(&device);
        Self::on(device, queue, matrices)
    }

    /// [`from_wgpu`](Self::from_wgpu) for a browser, where no later call can wait for the device to
    /// be checked and timed. This one does, so that f16 is read natively and long jobs are paced.
    pub async fn from_wgpu_async(device: wgpu::Device, queue: wgpu::Queue) -> Result<Self> {
        Self::from_wgpu(device, queue)?.ready().await
    }

    /// Natively both are left until a call needs them.
    async fn ready(self) -> Result<Self> {
        if cfg!(target_family = "wasm") {
            self.try_features().await?;
            self.time_once().await?;
        }
        Ok(self)
    }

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

    /// Opens a device of its own on this adapter, with the adapter's full limits and all its
    /// [useful features](Self::useful_features).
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
        let mut adapters = enumerate(descriptor.with_env()).await;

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
        Self::open(adapter, !matrices::are_switched_off()).await
    }

    /// [`from_adapter`](Self::from_adapter), with the adapter's cooperative matrices even where
    /// `ATTNSCOPE_NO_MATRICES` is set.
    ///
    /// # Safety
    ///
    /// That switch is the user's way round a driver whose matrices crash, which no check can catch.
    #[cfg(not(target_family = "wasm"))]
    pub unsafe fn from_adapter_with_matrices(adapter: &Adapter) -> Result<Self> {
        pollster::block_on(Self::open(adapter, true))
    }

    /// The optional features of this adapter that make the kernels faster. Ask for them when you
    /// open a device for [`from_wgpu`](Self::from_wgpu). If they include cooperative matrices, wgpu
    /// also needs [`ExperimentalFeatures::enabled`](wgpu::ExperimentalFeatures::enabled).
    pub fn useful_features(adapter: &Adapter) -> Features {
        useful_features(adapter, !matrices::are_switched_off())
    }

    async fn open(adapter: &Adapter, with_matrices: bool) -> Result<Self> {
        let useful = useful_features(adapter, with_matrices);
        let has_matrices = useful.contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);
        let mut descriptor = wgpu::DeviceDescriptor {
            label: Some("attnscope"),
            required_limits: adapter.limits(),
            required_features: useful | adapter.features() & Features::TIMESTAMP_QUERY,
            ..Default::default()
        };
        if has_matrices {
            // SAFETY: the one experimental feature is matrices. The kernels use only sizes that the
            // adapter runs, within arrays of their own, and under Vulkan's memory model there.
            descriptor.experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
        }
        let (device, queue) = match adapter.request_device(&descriptor).await {
            Err(_) if has_matrices => return Box::pin(Self::open(adapter, false)).await,
            opened => opened.map_err(Error::device)?,
        };
        let matrices = if has_matrices { matrices::of_adapter(adapter) } else { Vec::new() };
        Self::on(device, queue, matrices)?.ready().await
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

fn useful_features(adapter: &Adapter, with_matrices: bool) -> Features {
    let mut useful = Features::SUBGROUP | Features::SHADER_F16 | Features::SHADER_INT64;
    if with_matrices && !matrices::of_adapter(adapter).is_empty() {
        useful |= matrices::features(adapter.get_info().backend);
    }
    adapter.features() & useful
}
