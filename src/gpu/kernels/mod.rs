//! The kernels, what each can run, and which one a device gets.

pub(super) mod backward;
pub(super) mod columns;
mod decode;
mod hardware;
mod launcher;
mod matrix;
pub(super) mod merge;
mod prefill;
mod rows;
pub(super) mod softmax;
mod weigh;

pub(super) use hardware::Hardware;
pub(super) use launcher::{Division, Launcher};

use super::Gpu;
use crate::spec::{Operation, Problem};
use crate::{Attention, Error, Inputs, Layout, Result};
use std::{fmt, str::FromStr};

/// One of the WGSL kernels. It prints as its name, and parses from it. `NAME/N` also sets its tile
/// size, for tuning.
///
/// The set of kernels is tuning too, and may differ between versions: get them from
/// [`Gpu::kernels_for`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// In `DESIGNS`.
    design: usize,
    tile: Option<usize>,
}

struct Design {
    name: &'static str,
    summary: &'static str,
    operation: Operation,
    /// None for a problem, device or tile size that it cannot run.
    launcher: fn(&Hardware, &Problem, Option<usize>) -> Option<Launcher>,
}

const DESIGNS: &[Design] = &[
    Design {
        name: "prefill",
        summary: "attention for many queries, in register tiles",
        operation: Operation::Attention,
        launcher: prefill::launcher,
    },
    Design {
        name: "decode",
        summary: "attention for a few queries, with the keys split",
        operation: Operation::Attention,
        launcher: decode::launcher,
    },
    Design {
        name: "matrix-16",
        summary: "attention for many f16 queries, on 16 x 16 cooperative matrices",
        operation: Operation::Attention,
        launcher: |hardware, problem, rows| matrix::launcher(hardware, problem, 16, rows),
    },
    Design {
        name: "matrix-8",
        summary: "attention for many f16 queries, on 8 x 8 cooperative matrices",
        operation: Operation::Attention,
        launcher: |hardware, problem, rows| matrix::launcher(hardware, problem, 8, rows),
    },
    Design {
        name: "rows",
        summary: "attention for software drivers, a thread per four rows",
        operation: Operation::Attention,
        launcher: |_, problem, rows| rows::launcher(problem, rows.unwrap_or(4)),
    },
    Design {
        name: "row",
        summary: "attention for software drivers, a thread per row",
        operation: Operation::Attention,
        launcher: |_, problem, tile| rows::launcher(problem, 1).filter(|_| tile.is_none()),
    },
    Design {
        name: "softmax",
        summary: "softmax, with the row held in registers",
        operation: Operation::Softmax,
        launcher: |hardware, _, threads| softmax::launcher(hardware, softmax::STANDARD, threads),
    },
    Design {
        name: "softmax-long",
        summary: "softmax, with rows of up to 32,768 held in registers",
        operation: Operation::Softmax,
        launcher: |hardware, _, threads| softmax::launcher(hardware, softmax::LONG, threads),
    },
    Design {
        name: "entropy",
        summary: "row entropy of given weights",
        operation: Operation::RowEntropy,
        launcher: |hardware, _, tile| tile.is_none().then(|| softmax::entropy_launcher(hardware)),
    },
];

/// The kernels that a device prefers for a problem, best first. The first that can run it does.
fn preferences(hardware: &Hardware, problem: &Problem) -> &'static [&'static str] {
    let rows_a_kv_head = problem.queries * problem.group();
    if problem.operation == Operation::Softmax {
        let fits_only_there = (8193..=32_768).contains(&problem.keys);
        return if fits_only_there || hardware.is_software {
            &["softmax-long"]
        } else {
            &["softmax"]
        };
    }
    match (hardware.is_software, rows_a_kv_head) {
        (true, ..=16) => &["row", "decode"],
        (true, _) => &["rows", "prefill"],
        (false, ..=32) => &["decode"],
        (false, _) => &["matrix-16", "matrix-8", "prefill"],
    }
}

impl Kernel {
    /// What it computes and how, in a line.
    pub fn summary(self) -> &'static str {
        self.design().summary
    }

    fn all() -> impl Iterator<Item = Self> {
        (0..DESIGNS.len()).map(|design| Self { design, tile: None })
    }

    fn design(self) -> &'static Design {
        &DESIGNS[self.design]
    }

    fn launcher(self, hardware: &Hardware, problem: &Problem) -> Option<Launcher> {
        let design = Some(self.design()).filter(|design| design.operation == problem.operation)?;
        (design.launcher)(hardware, problem, self.tile)
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.design().name;
        f.pad(&self.tile.map_or(name.into(), |tile| format!("{name}/{tile}")))
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({self})")
    }
}

impl FromStr for Kernel {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, tile) =
            text.split_once('/').map_or((text, None), |(name, tile)| (name, Some(tile)));
        match (
            Self::all().find(|kernel| kernel.design().name == name),
            tile.map(str::parse).transpose(),
        ) {
            (Some(kernel), Ok(tile)) => Ok(Self { tile, ..kernel }),
            _ => Err(Error::argument(
                "kernel",
                format!("{text:?}"),
                one_of(&Self::all().collect::<Vec<_>>()),
            )),
        }
    }
}

fn one_of(kernels: &[Kernel]) -> String {
    format!("one of {}", kernels.iter().map(Kernel::to_string).collect::<Vec<_>>().join(", "))
}

impl Gpu {
    /// Every kernel that this device can run.
    pub fn kernels(&self) -> Vec<Kernel> {
        let runs_here = |kernel: &Kernel| {
            kernel.design().name.strip_prefix("matrix-").is_none_or(|size| {
                self.shared.hardware.matrix_sizes.iter().any(|offered| offered.to_string() == size)
            })
        };
        Kernel::all().filter(runs_here).collect()
    }

    /// The kernels that can run this call on this device, the default first.
    pub fn kernels_for(
        &self,
        attention: &Attention,
        inputs: &Inputs<impl AsRef<Layout>>,
    ) -> Result<Vec<Kernel>> {
        Ok(self
            .candidates(&Problem::new(attention, &inputs.map(|tensor| tensor.as_ref().clone()))?))
    }

    /// The same device, running only this kernel. A call that it cannot run is an error.
    #[must_use]
    pub fn with_kernel(&self, kernel: Kernel) -> Self {
        Self { forced: Some(kernel), ..self.clone() }
    }

    pub(super) fn choose(&self, problem: &Problem) -> Result<(Kernel, Launcher)> {
        let candidates = self.candidates(problem);
        let kernel = self.forced.unwrap_or(candidates[0]);
        let launcher = kernel.launcher(&self.shared.hardware, problem);
        let unfit =
            || Error::argument("kernel", kernel, format!("{} for this call", one_of(&candidates)));
        Ok((kernel, launcher.ok_or_else(unfit)?))
    }

    fn candidates(&self, problem: &Problem) -> Vec<Kernel> {
        let hardware = &self.shared.hardware;
        let preferred = preferences(hardware, problem);
        let mut able: Vec<_> =
            Kernel::all().filter(|kernel| kernel.launcher(hardware, problem).is_some()).collect();
        able.sort_by_key(|kernel| {
            preferred.iter().position(|name| *name == kernel.design().name).unwrap_or(usize::MAX)
        });
        able
    }
}
