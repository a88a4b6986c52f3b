//! A wgpu device, with what the kernels need to know and keep about it.

use super::bind::Workspace;
use super::kernels::{Hardware, Kernel};
use super::owner::Owner;
use super::pipelines::Pipelines;
use super::scopes::Late;
use crate::{Error, Result};
use std::sync::{Arc, Mutex};
use wgpu::BufferUsages;

/// Runs the WGSL kernels on one wgpu device.
///
/// Clones are cheap, and share the device and its compiled pipelines, of which the 256 last used are
/// kept. Any number of threads may use one at once. Once its device is lost, every call that reads
/// a result is an [`Error::Device`]; open a new `Gpu` to go on.
#[derive(Clone)]
pub struct Gpu {
    pub(super) shared: Arc<Shared>,
    pub(super) forced: Option<Kernel>,
}

pub(super) struct Shared {
    device: wgpu::Device,
    queue: wgpu::Queue,
    info: wgpu::AdapterInfo,
    pub owner: Owner,
    pub hardware: Hardware,
    pub pipelines: Pipelines,
    /// One for all caches, since a model has a cache a layer and their steps run one at a time.
    pub cache_workspace: Arc<Workspace>,
    /// The same for streams. A caller's own submission may land between the parts of their jobs.
    pub stream_workspace: Arc<Workspace>,
    pub pool: Arc<super::pool::Pool>,
    #[cfg(not(target_family = "wasm"))]
    pub waiter: super::waiter::Waiter,
    pub submitting: Mutex<()>,
    pub late: Late,
}

impl Gpu {
    /// Uses your device, so that the kernels can work on your buffers.
    ///
    /// WebGPU's default limits are enough. Kernels are chosen from the features and limits that
    /// the device was opened with, and its error and loss handlers are left alone.
    pub fn from_wgpu(device: wgpu::Device, queue: wgpu::Queue) -> Result<Self> {
        Self::on(device, queue, Owner::default(), Vec::new())
    }

    pub(super) fn on(
        device: wgpu::Device,
        queue: wgpu::Queue,
        owner: Owner,
        matrix_sizes: Vec<usize>,
    ) -> Result<Self> {
        let info = device.adapter_info();
        let hardware = Hardware::new(&device, super::adapters::is_software(&info), matrix_sizes)?;
        let shared = Shared {
            device,
            queue,
            info,
            owner,
            hardware,
            pipelines: Pipelines::default(),
            cache_workspace: Arc::default(),
            stream_workspace: Arc::default(),
            pool: Arc::default(),
            #[cfg(not(target_family = "wasm"))]
            waiter: Default::default(),
            submitting: Mutex::default(),
            late: Late::default(),
        };
        #[allow(clippy::arc_with_non_send_sync, reason = "it is both, outside a browser")]
        Ok(Self { shared: Arc::new(shared), forced: None })
    }

    /// The wgpu device.
    pub fn device(&self) -> &wgpu::Device {
        &self.shared.device
    }

    /// The device's queue.
    pub fn queue(&self) -> &wgpu::Queue {
        &self.shared.queue
    }

    /// The adapter's name, driver and backend.
    pub fn info(&self) -> &wgpu::AdapterInfo {
        &self.shared.info
    }

    /// Whether the driver runs shaders on the CPU, as lavapipe does.
    pub fn is_software(&self) -> bool {
        self.shared.hardware.is_software
    }

    /// How many pipelines this device has compiled so far.
    pub fn pipelines_compiled(&self) -> u64 {
        self.shared.pipelines.compiled()
    }

    pub(super) fn limits(&self) -> &wgpu::Limits {
        &self.shared.hardware.limits
    }

    /// A zeroed buffer of at least `bytes`.
    pub(super) fn buffer(
        &self,
        what: &str,
        bytes: u64,
        usage: BufferUsages,
    ) -> Result<wgpu::Buffer> {
        let size = bytes.max(1).checked_next_multiple_of(4).unwrap_or(u64::MAX);
        Error::check_limit(
            format_args!("{what}, in bytes,"),
            size,
            "max_buffer_size",
            self.limits().max_buffer_size,
        )?;
        let descriptor =
            wgpu::BufferDescriptor { label: Some(what), size, usage, mapped_at_creation: false };
        self.catching(what, || self.device().create_buffer(&descriptor))
    }
}

impl std::fmt::Debug for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Gpu");
        fields
            .field("adapter", &self.info().name)
            .field("kernel", &self.forced)
            .finish_non_exhaustive()
    }
}
