//! Opens Burn's wgpu device. Burn shows its wgpu handles only then, so they are kept here.

use crate::bridge::Runner;
use crate::{Error, Result};
use attnscope::Gpu;
use burn::tensor::Device;
use burn::tensor::wgpu::{WgpuInitError, WgpuOptions, WgpuSetup};
use std::sync::{Arc, Mutex, PoisonError};

/// Burn never closes a device, so none leaves this list.
static OPENED: Mutex<Vec<(Device, Arc<Runner>)>> = Mutex::new(Vec::new());

/// Burn's default wgpu device, ready for the kernels. Call `.autodiff()` on it to train.
///
/// The first call must come before any other use of that device. Later ones return it again.
pub fn device() -> Result<Device> {
    static DEFAULT: Mutex<Option<Device>> = Mutex::new(None);
    let mut default = DEFAULT.lock().unwrap_or_else(PoisonError::into_inner);
    match &*default {
        Some(device) => Ok(device.clone()),
        None => Ok(default.insert(device_with(Device::wgpu_options())?).clone()),
    }
}

/// Opens the device that [`Device::wgpu_options`] select, which must not be in use yet.
pub fn device_with(options: WgpuOptions) -> Result<Device> {
    let (device, setup) = options.init_with_setup().map_err(not_opened)?;
    Ok(remember(device, Gpu::from_wgpu(setup.device, setup.queue)?))
}

/// Makes a Burn device of your own wgpu device and queue. Call it once, and clone the result.
pub fn device_from_setup(setup: WgpuSetup) -> Result<Device> {
    let gpu = Gpu::from_wgpu(setup.device.clone(), setup.queue.clone())?;
    Ok(remember(Device::wgpu_options().setup(setup).init().map_err(not_opened)?, gpu))
}

/// The core crate's handle on a device that was opened here.
pub fn gpu(device: &Device) -> Result<Gpu> {
    Ok(runner(device)?.gpu.clone())
}

pub(crate) fn runner(device: &Device) -> Result<Arc<Runner>> {
    let opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    match opened.iter().find(|(known, _)| known == device) {
        Some((_, runner)) => Ok(runner.clone()),
        None => Err(Error::ForeignDevice { device: describe(device) }),
    }
}

/// Fails unless Burn could use tensors of both devices in one operation.
pub(crate) fn check_same(name: &'static str, found: &Device, wanted: &Device) -> Result<()> {
    if found != wanted {
        let expected = format!("one on {}, like the others: use `to_device`", describe(wanted));
        return Err(Error::argument(name, format!("a tensor on {}", describe(found)), expected));
    }
    match (found.gradient_checkpointing_strategy(), wanted.gradient_checkpointing_strategy()) {
        (Some(found), Some(wanted)) if found != wanted => Err(Error::argument(
            name,
            format!("gradient checkpointing {found:?}"),
            format!("{wanted:?}, like the other tensors"),
        )),
        _ => Ok(()),
    }
}

fn remember(device: Device, gpu: Gpu) -> Device {
    let entry = (device.clone(), Arc::new(Runner::new(gpu)));
    OPENED.lock().unwrap_or_else(PoisonError::into_inner).push(entry);
    device
}

fn describe(device: &Device) -> String {
    format!("{:?}", device.clone().without_autodiff())
}

fn not_opened(error: WgpuInitError) -> Error {
    Error::Open { reason: error.to_string() }
}
