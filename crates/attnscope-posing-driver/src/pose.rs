//! Describes lavapipe as a discrete GPU, so that attnscope writes the shaders for hardware.
//!
//! With `POSING_DRIVER_AS_RDNA3` set, it also claims that chip's subgroups, workgroup memory and
//! matrices. lavapipe runs the shaders written for those, but not to the right results.

use ash::vk;
use std::sync::{LazyLock, OnceLock};

const WIDEST_SUBGROUP: u32 = 64;
const WORKGROUP_BYTES: u32 = 64 << 10;
const MATRIX_SIZE: u32 = 16;

static AS_RDNA3: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("POSING_DRIVER_AS_RDNA3").is_some());

// lavapipe's own functions. Each is set before its replacement is handed out.
pub static PROPERTIES: OnceLock<vk::PFN_vkGetPhysicalDeviceProperties> = OnceLock::new();
pub static ALL_PROPERTIES: OnceLock<vk::PFN_vkGetPhysicalDeviceProperties2> = OnceLock::new();
pub static MATRICES: OnceLock<vk::PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR> =
    OnceLock::new();

/// attnscope knows a software driver by its name too.
fn disguise(properties: &mut vk::PhysicalDeviceProperties) {
    let renamed = properties.device_name(c"posing as hardware").expect("a short name");
    *properties = renamed.device_type(vk::PhysicalDeviceType::DISCRETE_GPU);
    if *AS_RDNA3 {
        properties.limits.max_compute_shared_memory_size = WORKGROUP_BYTES;
    }
}

pub unsafe extern "system" fn properties(
    device: vk::PhysicalDevice,
    found: *mut vk::PhysicalDeviceProperties,
) {
    // SAFETY: Vulkan requires `found` to be writable, and lavapipe has just filled it.
    unsafe {
        PROPERTIES.wait()(device, found);
        disguise(&mut *found);
    }
}

pub unsafe extern "system" fn all_properties(
    device: vk::PhysicalDevice,
    found: *mut vk::PhysicalDeviceProperties2<'_>,
) {
    // SAFETY: Vulkan requires `found` to head a writable chain, whose links each name their type.
    unsafe {
        ALL_PROPERTIES.wait()(device, found);
        disguise(&mut (*found).properties);
        let mut link = (*found).p_next.cast::<vk::BaseOutStructure<'_>>();
        while *AS_RDNA3 && !link.is_null() {
            if (*link).s_type == vk::StructureType::PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES
            {
                let sizes = link.cast::<vk::PhysicalDeviceSubgroupSizeControlProperties<'_>>();
                (*sizes).max_subgroup_size = WIDEST_SUBGROUP;
            }
            link = (*link).p_next;
        }
    }
}

pub unsafe extern "system" fn matrices(
    device: vk::PhysicalDevice,
    count: *mut u32,
    found: *mut vk::CooperativeMatrixPropertiesKHR<'_>,
) -> vk::Result {
    // SAFETY: unless `found` is null, lavapipe has just filled `count` of them.
    unsafe {
        let result = MATRICES.wait()(device, count, found);
        if *AS_RDNA3 && !found.is_null() {
            for matrix in std::slice::from_raw_parts_mut(found, *count as usize) {
                [matrix.m_size, matrix.n_size, matrix.k_size] = [MATRIX_SIZE; 3];
            }
        }
        result
    }
}
