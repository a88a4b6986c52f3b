//! Launches `shaders/softmax.wgsl`, and the two kernels that work with it.

use super::{Division, Hardware, Launcher};
use crate::gpu::shader::source;

/// Threads, and the logits that each holds.
pub type Geometry = (usize, usize);

pub const STANDARD: Geometry = (256, 32);
/// Holds 32,768 logits, at the price of one workgroup to a core.
pub const LONG: Geometry = (512, 64);

pub fn launcher(
    hardware: &Hardware,
    (usual, held): Geometry,
    threads: Option<usize>,
) -> Option<Launcher> {
    let threads = threads.unwrap_or(usual);
    let fits = threads <= hardware.most_threads()
        && 24 * threads <= hardware.limits.max_compute_workgroup_storage_size as usize;
    // Software drivers keep a GPU's ways in the kernel that they do not prefer, so that it is tested
    // as hardware runs it.
    let suits_software = hardware.is_software && held > STANDARD.1;
    // As many as run in step.
    let neighbours = if suits_software { 8 } else { 32 };
    let division = Division::Lanes { threads, held, neighbours };
    let launcher = Launcher::new(source!("softmax"), division, threads * held)
        .with_flag("SUBGROUPS", hardware.has_subgroups(threads))
        .with_flag("NUMBERED_SUBGROUPS", hardware.numbers_subgroups)
        .with_flag("LOADS_AHEAD", !suits_software);
    (fits && threads.is_power_of_two() && threads >= 32).then(|| {
        launcher.with([("THREADS", threads), ("NEIGHBOURS", neighbours), ("HELD_QUADS", held / 4)])
    })
}

/// One that any device can run.
pub fn standard(hardware: &Hardware) -> Launcher {
    launcher(hardware, STANDARD, None).expect("within the limits that every device has")
}

pub fn entropy_launcher(hardware: &Hardware) -> Launcher {
    // A software driver does not wait for loads, and would only waste passes on short rows.
    let passes = if hardware.is_software { 1 } else { 4 };
    Launcher { source: source!("entropy"), ..standard(hardware) }.with([("PASSES", passes)])
}

/// The dot products that a softmax in place turns into attention's weights.
pub fn scores_launcher() -> Launcher {
    Launcher::tiled(source!("scores"), 64, [32, 32], 32)
}
