//! What one launch of a kernel is given: its tensors, parameters and constants, and its workgroups.

mod argument;
mod block;
mod call;
mod interface;
mod operand;
mod storage;

pub use argument::{Input, KEYS, Output, PAGES, TensorArgument};
pub use block::Block;
pub use call::{Call, MaskFindings, Pass, Tiles};
pub use interface::{
    Arguments, Binding, Constant, Interface, Names, PackedList, PackedTable, PackedView, Param,
};
pub(crate) use interface::{choices, interface};
pub use operand::{BufferId, Intermediate, Operand, Placed, STRIP_BYTES};
pub use storage::{CacheSlots, Pool, Scales, Starts};

use super::shader::{self, Source};

/// One kernel on one box of rows and keys.
#[derive(Clone)]
pub struct Dispatch {
    pub source: Source,
    pub arguments: Arguments,
    pub groups: u64,
    /// Its multiply-adds, or none where moving memory takes longer.
    pub work: Work,
    /// Whether it should share a step with one more of its shader, even outside a batch.
    pub is_one_of_two: bool,
}

/// In multiply-adds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub total: u64,
    /// The most that one workgroup does.
    pub heaviest: u64,
}

/// A dispatch's workgroups. The shader has the size of each as `THREADS`.
#[derive(Clone, Copy)]
pub struct Grid {
    pub threads: usize,
    pub groups: u64,
}

impl Grid {
    /// The largest workgroup that every device allows.
    pub const THREADS: usize = 256;

    pub const ONE_WORKGROUP: Self = Self { threads: 64, groups: 1 };

    /// A thread for each item.
    pub fn of_items(items: usize) -> Self {
        Self { threads: Self::THREADS, groups: items.div_ceil(Self::THREADS) as u64 }
    }
}

impl Dispatch {
    pub fn new(source: Source, grid: Grid, kernel: &dyn Interface) -> Self {
        let mut arguments = Arguments::default();
        kernel.add_to(&mut arguments);
        arguments.constants.push(("threads", shader::Constant::Count(grid.threads as u32)));
        Self { source, arguments, groups: grid.groups, work: Work::default(), is_one_of_two: false }
    }
}
