//! What `shaders/common/weigh.wgsl` needs of a kernel's launcher.

use super::{Hardware, Launcher};

/// None if its workgroup memory and the kernel's `own_bytes` do not fit together.
pub fn add_to(
    launcher: Launcher,
    hardware: &Hardware,
    threads: usize,
    [rows, keys]: [usize; 2],
    own_bytes: usize,
) -> Option<Launcher> {
    let bytes = own_bytes + 2 * (4 * rows).next_multiple_of(16) + 20 * threads + 16;
    let fits = bytes <= hardware.limits.max_compute_workgroup_storage_size as usize;
    fits.then(|| launcher.with([("LANE_QUADS", (keys / 4).div_ceil(threads / rows))]))
}
