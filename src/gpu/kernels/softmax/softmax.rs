//! Launches `shaders/softmax/softmax.wgsl`.

use crate::gpu::dispatch::{Arguments, Input, Output, Pass, interface};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::common::{MergeLanes, OnlineSoftmax, RowResults, RowState};
use crate::gpu::kernels::launcher::{Division, Launch, Launcher};
use crate::gpu::shader::source;
use crate::spec::Stats;

/// Threads, and the logits that each holds.
pub type Geometry = (usize, usize);

pub const STANDARD: Geometry = (256, 32);
/// Holds 32,768 logits, at the price of one workgroup to a core.
pub const LONG: Geometry = (512, 64);

interface! {
    struct Softmax {
        constants {
            held_quads: usize,
            /// The threads that go through one run of memory together.
            neighbours: usize,
            loads_ahead: bool,
        }
        shared {
            merging: MergeLanes,
        }
    }
}

interface! {
    struct Rows {
        bindings {
            scores: Option<Input>,
            weights: Output,
        }
        params {
            lanes: usize,
        }
    }
}

impl Launch for (Softmax, Division) {
    fn add_arguments(&self, pass: &Pass<'_>, results: &RowResults, to: &mut Arguments) {
        let (kernel, division) = self;
        let scores = pass.call.scores.map(|scores| pass.pairs_of(scores));
        let weights = pass.pairs_of(pass.call.weights.expect("a softmax binds its weights"));
        let mut rows = Rows {
            scores: scores.map(Input::of_pairs),
            weights: Output::of_pairs(weights),
            lanes: division.lanes(pass.keys.len()),
        };
        if weights.is_wide() && scores.is_none_or(|scores| scores.is_wide()) {
            (rows.scores, rows.weights) = (rows.scores.map(Input::wide), rows.weights.wide());
        }
        to.add(&[kernel, &rows, &OnlineSoftmax::new(pass), results]);
    }
}

pub fn launcher(
    hardware: &Hardware,
    wanted: Stats,
    (usual, held): Geometry,
    threads: Option<usize>,
) -> Option<Launcher> {
    let threads = threads.unwrap_or(usual);
    let fits = (32..=hardware.most_threads()).contains(&threads)
        && threads.is_power_of_two()
        && RowState::bytes(wanted) * threads <= hardware.workgroup_bytes();
    // Software drivers keep a GPU's ways in the kernel that they do not prefer, so that it is tested
    // as hardware runs it.
    let suits_software = hardware.is_software && held > STANDARD.1;
    // As many as run in step.
    let neighbours = if suits_software { 8 } else { 32 };
    let kernel = Softmax {
        held_quads: held / 4,
        neighbours,
        loads_ahead: !suits_software,
        merging: MergeLanes::new(hardware, threads),
    };
    let (source, division) =
        (source!("softmax/softmax"), Division::Lanes { threads, held, neighbours });
    fits.then(|| Launcher::new((kernel, division), source, threads, division, threads * held))
}

/// For weights alone. Any device can run it.
pub fn standard(hardware: &Hardware) -> Launcher {
    launcher(hardware, Stats::empty(), STANDARD, None)
        .expect("within the limits that every device has")
}
