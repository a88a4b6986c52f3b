//! A Vulkan driver that passes every call on to lavapipe, but describes it as a discrete GPU with
//! RDNA3's subgroups, workgroup memory and matrices. attnscope then writes the shaders for hardware.
//!
//! `POSING_DRIVER_WRAPS` names lavapipe's library, which runs those shaders though it offers less.

use ash::vk;
use libloading::Library;
use std::ffi::{CStr, c_char};
use std::mem::transmute_copy;
use std::sync::{LazyLock, OnceLock};

const WIDEST_SUBGROUP: u32 = 64;
const WORKGROUP_BYTES: u32 = 64 << 10;
const MATRIX_SIZE: u32 = 16;

type Function = unsafe extern "system" fn();

static LAVAPIPE: LazyLock<Library> = LazyLock::new(|| {
    let path = std::env::var_os("POSING_DRIVER_WRAPS").expect("POSING_DRIVER_WRAPS is not set");
    // SAFETY: a Vulkan driver is made to be loaded into any process.
    unsafe { Library::new(path) }.expect("cannot load the library in POSING_DRIVER_WRAPS")
});

// lavapipe's own functions. Each is set before its replacement is handed out.
static PROPERTIES: OnceLock<vk::PFN_vkGetPhysicalDeviceProperties> = OnceLock::new();
static ALL_PROPERTIES: OnceLock<vk::PFN_vkGetPhysicalDeviceProperties2> = OnceLock::new();
static MATRICES: OnceLock<vk::PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR> =
    OnceLock::new();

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
    // SAFETY: both finders have this type, and `name` is the loader's C string. Vulkan gives each
    // name one type, which is that of its slot and of its replacement.
    unsafe {
        let real = LAVAPIPE.get::<vk::PFN_vkGetInstanceProcAddr>(finder).ok()?(instance, name)?;
        Some(match CStr::from_ptr(name).to_bytes() {
            b"vkGetPhysicalDeviceProperties" => replace(&PROPERTIES, real, properties),
            b"vkGetPhysicalDeviceProperties2" | b"vkGetPhysicalDeviceProperties2KHR" => {
                replace(&ALL_PROPERTIES, real, all_properties)
            }
            b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR" => {
                replace(&MATRICES, real, matrices)
            }
            _ => real,
        })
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

/// attnscope knows a software driver by its name too.
fn disguise(properties: &mut vk::PhysicalDeviceProperties) {
    let renamed = properties.device_name(c"posing as hardware").expect("a short name");
    *properties = renamed.device_type(vk::PhysicalDeviceType::DISCRETE_GPU);
    properties.limits.max_compute_shared_memory_size = WORKGROUP_BYTES;
}

unsafe extern "system" fn properties(
    device: vk::PhysicalDevice,
    found: *mut vk::PhysicalDeviceProperties,
) {
    // SAFETY: Vulkan requires `found` to be writable, and lavapipe has just filled it.
    unsafe {
        PROPERTIES.wait()(device, found);
        disguise(&mut *found);
    }
}

unsafe extern "system" fn all_properties(
    device: vk::PhysicalDevice,
    found: *mut vk::PhysicalDeviceProperties2<'_>,
) {
    // SAFETY: Vulkan requires `found` to head a writable chain, whose links each name their type.
    unsafe {
        ALL_PROPERTIES.wait()(device, found);
        disguise(&mut (*found).properties);
        let mut link = (*found).p_next.cast::<vk::BaseOutStructure<'_>>();
        while !link.is_null() {
            if (*link).s_type == vk::StructureType::PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES
            {
                let sizes = link.cast::<vk::PhysicalDeviceSubgroupSizeControlProperties<'_>>();
                (*sizes).max_subgroup_size = WIDEST_SUBGROUP;
            }
            link = (*link).p_next;
        }
    }
}

unsafe extern "system" fn matrices(
    device: vk::PhysicalDevice,
    count: *mut u32,
    found: *mut vk::CooperativeMatrixPropertiesKHR<'_>,
) -> vk::Result {
    // SAFETY: unless `found` is null, lavapipe has just filled `count` of them.
    unsafe {
        let result = MATRICES.wait()(device, count, found);
        if !found.is_null() {
            for matrix in std::slice::from_raw_parts_mut(found, *count as usize) {
                [matrix.m_size, matrix.n_size, matrix.k_size] = [MATRIX_SIZE; 3];
            }
        }
        result
    }
}
