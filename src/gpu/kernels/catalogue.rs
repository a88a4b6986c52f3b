//! The kernels that a user can name, what each can run, and which one a device gets.

use super::attention::{decode, matrix, prefill, rows};
use super::common::has_few_rows;
use super::launcher::Launcher;
use super::softmax::{entropy, softmax};
use crate::error::{Error, Result};
use crate::gpu::hardware::Hardware;
use crate::spec::{DType, Operation, Problem};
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
    needs: Needs,
    /// None for a problem, device or tile size that it cannot run.
    launcher: fn(&Hardware, &Problem, Option<usize>) -> Option<Launcher>,
}

/// What a device must have, to offer a kernel at all.
#[derive(Clone, Copy)]
enum Needs {
    Nothing,
    /// Cooperative matrices of this size.
    Matrices(usize),
    /// A compiler that can take a shader which is unrolled over features.
    Unrolling,
}

const DESIGNS: &[Design] = &[
    Design {
        name: "prefill",
        tiles: &[16, 32, 64, 128],
        summary: "attention for many queries, in register tiles",
        operation: Operation::Attention,
        needs: Needs::Nothing,
        launcher: prefill::launcher,
    },
    Design {
        name: "decode",
        tiles: &[1, 2, 4, 8, 16],
        summary: "attention for a few queries, with the keys split",
        operation: Operation::Attention,
        needs: Needs::Nothing,
        launcher: decode::launcher,
    },
    Design {
        name: "matrix-16",
        tiles: &[16, 32, 64, 128],
        summary: "attention on 16 x 16 cooperative matrices (tensor cores)",
        operation: Operation::Attention,
        needs: Needs::Matrices(16),
        launcher: |hardware, problem, rows| matrix::launcher(hardware, problem, 16, rows),
    },
    Design {
        name: "matrix-8",
        tiles: &[16, 32, 64],
        summary: "attention on 8 x 8 cooperative matrices (tensor cores)",
        operation: Operation::Attention,
        needs: Needs::Matrices(8),
        launcher: |hardware, problem, rows| matrix::launcher(hardware, problem, 8, rows),
    },
    Design {
        name: "rows",
        tiles: &[1, 2, 4, 6],
        summary: "attention for software drivers, a few rows to each thread",
        operation: Operation::Attention,
        needs: Needs::Unrolling,
        launcher: rows::launcher,
    },
    Design {
        name: "softmax",
        tiles: &[64, 128, 256, 512],
        summary: "softmax, with the row held in registers",
        operation: Operation::Softmax,
        needs: Needs::Nothing,
        launcher: |hardware, problem, threads| {
            softmax::launcher(hardware, problem.stats(), softmax::STANDARD, threads)
        },
    },
    Design {
        name: "softmax-long",
        tiles: &[256, 512, 1024],
        summary: "softmax, with rows of up to 32,768 held in registers",
        operation: Operation::Softmax,
        needs: Needs::Nothing,
        launcher: |hardware, problem, threads| {
            softmax::launcher(hardware, problem.stats(), softmax::LONG, threads)
        },
    },
    Design {
        name: "entropy",
        tiles: &[],
        summary: "row entropy of given weights",
        operation: Operation::RowEntropy,
        needs: Needs::Nothing,
        launcher: |hardware, _, tile| tile.is_none().then(|| entropy::launcher(hardware)),
    },
];

/// Every kernel, in the order that a device prefers them for a problem. The first that can run it does.
pub fn preferences(hardware: &Hardware, problem: &Problem) -> impl Iterator<Item = Kernel> + use<> {
    let rows_a_kv_head = problem.rows_per_kv_head();
    let fits_only_long = (8193..=32_768).contains(&problem.keys);
    let preferred: &[&str] = match (problem.operation, hardware.is_software) {
        (Operation::Softmax, true) => &["softmax-long"],
        (Operation::Softmax, false) if fits_only_long => &["softmax-long"],
        (Operation::Softmax, false) => &["softmax"],
        // Matrices are emulated there, and slower than these.
        (_, true) if rows_a_kv_head <= rows::FEW_ROWS => &["rows", "decode"],
        (_, true) => &["rows", "prefill"],
        _ if !has_few_rows(problem) => &["matrix-16", "matrix-8", "prefill"],
        // With such long keys `decode` has room for only a few rows, and would read them again and again.
        _ if problem.head_dim > 256 && rows_a_kv_head >= 16 => &["prefill"],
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

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..DESIGNS.len()).map(|design| Self { design, tile: None })
    }

    fn design(self) -> &'static Design {
        &DESIGNS[self.design]
    }

    /// The same kernel at each tile size worth timing. Not all fit every call and device.
    pub fn tiles(self) -> impl Iterator<Item = Self> {
        self.design().tiles.iter().map(move |&tile| Self { tile: Some(tile), ..self })
    }

    pub(crate) fn with_default_tile(self) -> Self {
        Self { tile: None, ..self }
    }

    /// Whether it runs on cooperative matrices (tensor cores).
    pub fn uses_matrices(self) -> bool {
        matches!(self.design().needs, Needs::Matrices(_))
    }

    pub(crate) fn is_offered(self, hardware: &Hardware) -> bool {
        match self.design().needs {
            Needs::Nothing => true,
            Needs::Matrices(size) => hardware.matrices.iter().any(|offered| offered.size == size),
            Needs::Unrolling => !hardware.has_fxc,
        }
    }

    pub(crate) fn launcher(self, hardware: &Hardware, problem: &Problem) -> Option<Launcher> {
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

pub fn one_of(kernels: impl Iterator<Item = Kernel>) -> String {
    format!("one of {}", kernels.map(|kernel| kernel.to_string()).collect::<Vec<_>>().join(", "))
}
