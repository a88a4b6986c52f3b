//! Launches `shaders/softmax.wgsl`, and the two kernels that work with it.

use super::{Division, Hardware, Launcher};
use crate::gpu::shader::{Constant::Count, source};

pub fn launcher(_hardware: &Hardware) -> Launcher {
    let (threads, held) = (256, 32);
    Launcher {
        source: source!("softmax"),
        constants: vec![("THREADS", Count(threads as u32)), ("HELD_QUADS", Count(held as u32 / 4))],
        division: Division::Lanes { threads, held },
        most_keys: threads * held,
    }
}

pub fn entropy_launcher(hardware: &Hardware) -> Launcher {
    Launcher { source: source!("entropy"), ..launcher(hardware) }
}

/// The dot products that a softmax in place turns into attention's weights.
pub fn scores_launcher() -> Launcher {
    Launcher::tiled(source!("scores"), 64, [32, 32], 32)
}
