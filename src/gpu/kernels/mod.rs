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

pub(super) use hardware::{Hardware, MatrixType};
pub(super) use launcher::{Division, Launcher};

use crate::spec::{Operation, Problem};
use crate::{DType, Error, Result};
use std::{fmt, str::FromStr};

/// One of the WGSL kernels. It prints as its name, and parses from it. `NAME/N` also sets its tile
/// size, for tuning.
///
/// The set of kernels is tuning too, and may differ between versions: get them from
/// [`Gpu::kernels_for`](crate::Gpu::kernels_for).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// In `DESIGNS`.
    design: usize,
    tile: Option<usize>,
}

struct Design {
    name: &'static str,
    /// Those worth timing.
    tiles: &'static [usize],
    summary: &'static str,
    operation: Operation,
    /// None for a problem, device or tile size that it cannot run.
    launcher: fn(&Hardware, &Problem, Option<usize>) -> Option<Launcher>,
}

const DESIGNS: &[Design] = &[
    Design {
        name: "prefill",
        tiles: &[16, 32, 64, 128],
        summary: "attention for many queries, in register tiles",
        operation: Operation::Attention,
        launcher: prefill::launcher,
    },
    Design {
        name: "decode",
        tiles: &[1, 2, 4, 8, 16],
        summary: "attention for a few queries, with the keys split",
        operation: Operation::Attention,
        launcher: decode::launcher,
    },
    Design {
        name: "matrix-16",
        tiles: &[16, 32, 64, 128],
        summary: "attention on 16 x 16 cooperative matrices (tensor cores)",
        operation: Operation::Attention,
        launcher: |hardware, problem, rows| matrix::launcher(hardware, problem, 16, rows),
    },
    Design {
        name: "matrix-8",
        tiles: &[16, 32, 64],
        summary: "attention on 8 x 8 cooperative matrices (tensor cores)",
        operation: Operation::Attention,
        launcher: |hardware, problem, rows| matrix::launcher(hardware, problem, 8, rows),
    },
    Design {
        name: "rows",
        tiles: &[2, 4, 6],
        summary: "attention for software drivers, a thread per four rows",
        operation: Operation::Attention,
        launcher: |hardware, problem, rows| rows::launcher(hardware, problem, rows.unwrap_or(4)),
    },
    Design {
        name: "row",
        tiles: &[],
        summary: "attention for software drivers, a thread per row",
        operation: Operation::Attention,
        launcher: |hardware, problem, tile| {
            rows::launcher(hardware, problem, 1).filter(|_| tile.is_none())
        },
    },
    Design {
        name: "softmax",
        tiles: &[64, 128, 256, 512],
        summary: "softmax, with the row held in registers",
        operation: Operation::Softmax,
        launcher: |hardware, _, threads| softmax::launcher(hardware, softmax::STANDARD, threads),
    },
    Design {
        name: "softmax-long",
        tiles: &[256, 512, 1024],
        summary: "softmax, with rows of up to 32,768 held in registers",
        operation: Operation::Softmax,
        launcher: |hardware, _, threads| softmax::launcher(hardware, softmax::LONG, threads),
    },
    Design {
        name: "entropy",
        tiles: &[],
        summary: "row entropy of given weights",
        operation: Operation::RowEntropy,
        launcher: |hardware, _, tile| tile.is_none().then(|| softmax::entropy_launcher(hardware)),
    },
];

/// Whether a KV head has so few that reading K and V is most of the cost, and low tiles suit it.
pub(super) fn has_few_rows(problem: &Problem) -> bool {
    problem.queries * problem.group() <= 32
}

/// Every kernel, in the order that a device prefers them for a problem. The first that can run it does.
pub(super) fn preferences(
    hardware: &Hardware,
    problem: &Problem,
) -> impl Iterator<Item = Kernel> + use<> {
    let rows_a_kv_head = problem.queries * problem.group();
    let fits_only_long = (8193..=32_768).contains(&problem.keys);
    let preferred: &[&str] = match (problem.operation, hardware.is_software) {
        (Operation::Softmax, true) => &["softmax-long"],
        (Operation::Softmax, false) if fits_only_long => &["softmax-long"],
        (Operation::Softmax, false) => &["softmax"],
        // Matrices are emulated there, and slower than these.
        (_, true) if rows_a_kv_head <= 16 => &["row", "decode"],
        (_, true) => &["rows", "prefill"],
        _ if !has_few_rows(problem) => &["matrix-16", "matrix-8", "prefill"],
        // For bf16 the matrices would read K and V twice, and that is all of a decode's time.
        _ if rows_a_kv_head < 8 || problem.dtype == DType::BF16 => &["decode"],
        _ => &["matrix-16", "matrix-8", "decode"],
    };
    let mut all: Vec<_> = Kernel::all().collect();
    all.sort_by_key(|kernel| {
        preferred.iter().position(|name| *name == kernel.design().name).unwrap_or(usize::MAX)
    });
    all.into_iter()
}

impl Kernel {
    /// What it computes and how, in a line.
    pub fn summary(self) -> &'static str {
        self.design().summary
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        (0..DESIGNS.len()).map(|design| Self { design, tile: None })
    }

    fn design(self) -> &'static Design {
        &DESIGNS[self.design]
    }

    /// The same kernel at each tile size worth timing. Not all fit every call and device.
    pub fn tiles(self) -> impl Iterator<Item = Self> {
        self.design().tiles.iter().map(move |&tile| Self { tile: Some(tile), ..self })
    }

    pub(super) fn with_default_tile(self) -> Self {
        Self { tile: None, ..self }
    }

    /// Whether it runs on cooperative matrices (tensor cores).
    pub fn uses_matrices(self) -> bool {
        self.matrix_size().is_some()
    }

    fn matrix_size(self) -> Option<usize> {
        self.design().name.strip_prefix("matrix-")?.parse().ok()
    }

    pub(super) fn is_offered(self, hardware: &Hardware) -> bool {
        let has = |size| hardware.matrices.iter().any(|offered| offered.size == size);
        let is_unrolled = ["rows", "row"].contains(&self.design().name);
        self.matrix_size().is_none_or(has) && !(is_unrolled && hardware.has_fxc)
    }

    pub(super) fn launcher(self, hardware: &Hardware, problem: &Problem) -> Option<Launcher> {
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
            _ => Err(Error::argument("kernel", format!("{text:?}"), one_of(Self::all()))),
        }
    }
}

pub(super) fn one_of(kernels: impl Iterator<Item = Kernel>) -> String {
    format!("one of {}", kernels.map(|kernel| kernel.to_string()).collect::<Vec<_>>().join(", "))
}
