//! A wgpu device, with what the kernels need to know and keep about it.

mod adapters;
mod ledger;
pub(crate) mod matrices;
mod pace;
mod pipelines;
mod pool;
mod readback;
mod scopes;
mod scratch;
mod submit;
mod trial_log;
mod tuning;
mod upload;
#[cfg(not(target_family = "wasm"))]
mod waiter;
#[cfg(target_os = "linux")]
mod wayland;

pub(crate) use adapters::enumerate;
pub(crate) use ledger::{Ledger, lost_job};
pub(crate) use pace::{Pace, UNTIMED};
pub(crate) use pipelines::Pipeline;
pub(crate) use pool::{Loan, Supply};
pub(crate) use scratch::{Memory, Scratch, Workspace};
pub(crate) use submit::Job;
pub(crate) use trial_log::{MatrixPass, Trial, Trials, feature_names};
pub use tuning::Tuning;

use crate::error::{Error, Result};
use crate::gpu::hardware::{Hardware, MatrixType};
use crate::gpu::kernels::Kernel;
use crate::gpu::tensor::Owner;
use ledger::Signing;
use pipelines::Pipelines;
use scopes::Late;
use std::sync::{Arc, Mutex, OnceLock};
use wgpu::BufferUsages;

/// Runs the WGSL kernels on one wgpu device.
///
/// Clones are cheap, and share the device and its compiled pipelines, of which the 256 last used are
/// kept. Any number of threads may use one at once. Once its device is lost, every call that reads
/// a result is an [`Error::Device`]; open a new `Gpu` to go on.
#[derive(Clone)]
pub struct Gpu {
    pub(crate) shared: Arc<Shared>,
    pub(crate) forced: Option<Kernel>,
    pub(crate) allows_matrices: bool,
    pub(crate) tuning: Option<Arc<Tuning>>,
    /// Of a host call or a stream.
    pub(crate) own_ledger: Option<Arc<Ledger>>,
}

pub(crate) struct Shared {
    device: wgpu::Device,
    queue: wgpu::Queue,
    info: wgpu::AdapterInfo,
    pub owner: Owner,
    /// With all that it offers. A call gets only what has passed its trial.
    pub hardware: Hardware,
    pub trials: Trials,
    pub pace: OnceLock<Pace>,
    pub pipelines: Pipelines,
    /// One for all caches, since a model has a cache a layer and their steps run one at a time.
    pub cache_workspace: Arc<Workspace>,
    /// The same for streams, which no caller's encoder reaches.
    pub stream_workspace: Arc<Workspace>,
    pub pool: Arc<pool::Pool>,
    #[cfg(not(target_family = "wasm"))]
    pub waiter: waiter::Waiter,
    pub submitting: Mutex<()>,
    pub late: Late,
    pub ledger: OnceLock<Arc<Ledger>>,
    pub signing: Arc<Signing>,
}

impl Gpu {
    pub(crate) fn on(
        device: wgpu::Device,
        queue: wgpu::Queue,
        matrices: Vec<MatrixType>,
    ) -> Result<Self> {
        let hardware =
            Hardware::new(&device.adapter_info(), device.limits(), device.features(), matrices)?;
        Ok(Self::with_hardware(device, queue, hardware, Trials::default()))
    }

    /// The same device with only these features, all taken on trust. It shares no kernel, error or
    /// lock that a call holds with this one, so it may run in the middle of a call.
    pub(crate) fn on_trial(&self, features: wgpu::Features) -> Self {
        let mut hardware = self.shared.hardware.clone();
        hardware.features = features;
        let (device, queue, pace) = (self.device(), self.queue(), Pace::untimed(&hardware));
        let trials = Trials::waived();
        let mut gpu = Self::with_hardware(device.clone(), queue.clone(), hardware, trials);
        let shared = Arc::get_mut(&mut gpu.shared).expect("it has no clone yet");
        (shared.pace, shared.signing) = (pace.into(), self.shared.signing.clone());
        gpu
    }

    pub(crate) fn with_hardware(
        device: wgpu::Device,
        queue: wgpu::Queue,
        hardware: Hardware,
        trials: Trials,
    ) -> Self {
        let (info, owner) = (device.adapter_info(), Owner::of(&device));
        let shared = Shared {
            device,
            queue,
            info,
            owner,
            hardware,
            trials,
            pace: OnceLock::new(),
            pipelines: Pipelines::default(),
            cache_workspace: Arc::default(),
            stream_workspace: Arc::default(),
            pool: Arc::default(),
            #[cfg(not(target_family = "wasm"))]
            waiter: Default::default(),
            submitting: Mutex::default(),
            late: Late::default(),
            ledger: OnceLock::new(),
            signing: Arc::default(),
        };
        #[allow(clippy::arc_with_non_send_sync, reason = "it is both, outside a browser")]
        Self {
            shared: Arc::new(shared),
            forced: None,
            allows_matrices: true,
            tuning: None,
            own_ledger: None,
        }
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

    pub(crate) fn limits(&self) -> &wgpu::Limits {
        &self.shared.hardware.limits
    }

    /// A zeroed buffer of at least `bytes`.
    pub(crate) fn buffer(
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
