//! A Vulkan driver that passes every call on to lavapipe, but describes it as a discrete GPU, and
//! can lose jobs. `scripts/as-hardware` sets it up.
//!
//! `POSING_DRIVER_WRAPS` names lavapipe's library.

mod drops;
mod pose;

use ash::vk;
use libloading::Library;
use std::ffi::{CStr, c_char};
use std::mem::transmute_copy;
use std::sync::{LazyLock, OnceLock};

type Function = unsafe extern "system" fn();

static LAVAPIPE: LazyLock<Library> = LazyLock::new(|| {
    let path = std::env::var_os("POSING_DRIVER_WRAPS").expect("POSING_DRIVER_WRAPS is not set");
    // SAFETY: a Vulkan driver is made to be loaded into any process.
    unsafe { Library::new(path) }.expect("cannot load the library in POSING_DRIVER_WRAPS")
});

static DEVICE_FINDER: OnceLock<vk::PFN_vkGetDeviceProcAddr> = OnceLock::new();

/// # Safety
///
/// Only the Vulkan loader may call it, as its interface to drivers lays down.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn vk_icdNegotiateLoaderICDInterfaceVersion(
    version: *mut u32,
) -> vk::Result {
    type Negotiate = unsafe extern "system" fn(*mut u32) -> vk::Result;
    // SAFETY: the interface gives the function this type, and the loader's pointer is valid.
    unsafe {
        // Later versions add entry points that this driver does not pass on.
        *version = (*version).min(5);
        match LAVAPIPE.get::<Negotiate>(b"vk_icdNegotiateLoaderICDInterfaceVersion") {
            Ok(negotiate) => negotiate(version),
            Err(_) => vk::Result::ERROR_INCOMPATIBLE_DRIVER,
        }
    }
}

/// # Safety
///
/// Only the Vulkan loader may call it, as its interface to drivers lays down.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn vk_icdGetInstanceProcAddr(
    instance: vk::Instance,
    name: *const c_char,
) -> Option<Function> {
    // SAFETY: the arguments are the loader's.
    unsafe { look_up(b"vk_icdGetInstanceProcAddr", instance, name) }
}

/// # Safety
///
/// Only the Vulkan loader may call it, as its interface to drivers lays down.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn vk_icdGetPhysicalDeviceProcAddr(
    instance: vk::Instance,
    name: *const c_char,
) -> Option<Function> {
    // SAFETY: the arguments are the loader's.
    unsafe { look_up(b"vk_icdGetPhysicalDeviceProcAddr", instance, name) }
}

/// The function that lavapipe's `finder` gives for `name`, or its replacement.
unsafe fn look_up(finder: &[u8], instance: vk::Instance, name: *const c_char) -> Option<Function> {
    // SAFETY: both finders have this type, and `name` is the loader's C string.
    unsafe {
        let real = LAVAPIPE.get::<vk::PFN_vkGetInstanceProcAddr>(finder).ok()?(instance, name)?;
        Some(stand_in(CStr::from_ptr(name), real))
    }
}

unsafe extern "system" fn look_up_on_device(
    device: vk::Device,
    name: *const c_char,
) -> Option<Function> {
    // SAFETY: the arguments are the loader's.
    unsafe { Some(stand_in(CStr::from_ptr(name), DEVICE_FINDER.wait()(device, name)?)) }
}

/// `real` must be lavapipe's function of that name.
unsafe fn stand_in(name: &CStr, real: Function) -> Function {
    // SAFETY: Vulkan gives each name one type, which is that of its slot and of its replacement.
    unsafe {
        match name.to_bytes() {
            b"vkGetDeviceProcAddr" => replace(&DEVICE_FINDER, real, look_up_on_device),
            b"vkGetPhysicalDeviceProperties" => replace(&pose::PROPERTIES, real, pose::properties),
            b"vkGetPhysicalDeviceProperties2" | b"vkGetPhysicalDeviceProperties2KHR" => {
                replace(&pose::ALL_PROPERTIES, real, pose::all_properties)
            }
            b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR" => {
                replace(&pose::MATRICES, real, pose::matrices)
            }
            b"vkQueueSubmit" => replace(&drops::SUBMIT, real, drops::submit),
            _ => real,
        }
    }
}

/// Keeps `real` in `slot`. `F` must be the type of function pointer that `real` truly has.
unsafe fn replace<F: Copy>(slot: &OnceLock<F>, real: Function, replacement: F) -> Function {
    // SAFETY: function pointers all have one size, and each is called only as its true type.
    unsafe {
        slot.get_or_init(|| transmute_copy(&real));
        transmute_copy(&replacement)
    }
}
