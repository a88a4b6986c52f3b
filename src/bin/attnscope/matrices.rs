//! Opens a device with cooperative matrices or without, as the user and the adapter allow.

use crate::terminal;
use attnscope::wgpu::{Adapter, Features};
use attnscope::{Gpu, Result};

const FEATURE: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX;

/// When a device gets cooperative matrices.
#[derive(Clone, Copy, PartialEq)]
pub enum Matrices {
    Never,
    /// Where a driver's fault cannot hang a GPU that other programs share.
    OnSoftware,
    Asked,
}

impl Matrices {
    pub fn open_best(self) -> Result<Gpu> {
        let adapters = if self == Self::Never { Vec::new() } else { Gpu::adapters() };
        // `Gpu::new` tries the other adapters too, and its error says how to get a driver.
        let Some(best) = adapters.first() else { return Gpu::new() };
        match self.open(best) {
            Err(_) if self != Self::Asked => Gpu::new(),
            gpu => gpu,
        }
    }

    pub fn open(self, adapter: &Adapter) -> Result<Gpu> {
        let name = adapter.get_info().name;
        if self == Self::Asked {
            let gpu = open_with_matrices(adapter)?;
            if !gpu.device().features().contains(FEATURE) {
                terminal::note(format!(
                    "{name} has no cooperative matrices that the kernels can use, so it runs \
                     without them"
                ));
            }
            return Ok(gpu);
        }
        let gpu = Gpu::from_adapter(adapter)?;
        if self == Self::OnSoftware && adapter.features().contains(FEATURE) {
            if gpu.is_software() {
                return open_with_matrices(adapter);
            }
            terminal::note(format!(
                "{name} has cooperative matrices: --matrices adds the kernels that use them"
            ));
        }
        Ok(gpu)
    }
}

fn open_with_matrices(adapter: &Adapter) -> Result<Gpu> {
    // SAFETY: the risk is a bug in wgpu's experimental support. Only the library's kernels use
    // the feature, and either the user opted in or the driver is a software one, on which those
    // kernels are tested.
    unsafe { Gpu::from_adapter_with_matrices(adapter) }
}
