//! A tensor as an argument of a kernel: how its axes follow the call's, and how it is read.

use super::{Arguments, Binding, Operand};
use crate::gpu::shader::{Access, View};

/// The axes that a call is halved along, after batch, heads and queries.
pub const KEYS: usize = 3;
pub const PAGES: usize = 4;

pub type Input = Argument<false>;
pub type Output = Argument<true>;

#[derive(Clone, Copy, Debug)]
pub struct Argument<const IS_WRITTEN: bool>(TensorArgument);

/// An input or an output, once its interface has named it.
#[derive(Clone, Copy, Debug)]
pub struct TensorArgument {
    pub name: &'static str,
    /// Its index among the views of the parameters.
    pub view: usize,
    pub access: Access,
    pub operand: Operand,
    /// Which of the call's axes each of its own follows. Cutting the call along one shrinks it.
    pub axes: [Option<usize>; 4],
    /// Whether its columns are features, whose count is part of the shader.
    pub has_features: bool,
    /// Whether each quad of four columns is read or written as one.
    pub wide: bool,
    /// Whether it must be declared as 32-bit words, however else the device could read it.
    pub needs_plain_words: bool,
    /// Whether a dispatch touches only some of its rows, so that its size says nothing of the work.
    pub is_pool: bool,
}

impl<const IS_WRITTEN: bool> Argument<IS_WRITTEN> {
    /// A row for each query, whole.
    pub fn of_rows(operand: Operand) -> Self {
        Self::following([Some(0), Some(1), Some(2), None], operand)
    }

    /// A row for each key.
    pub fn of_keys(operand: Operand) -> Self {
        Self::following([Some(0), Some(1), Some(KEYS), None], operand)
    }

    /// Some pages of a pool, whole.
    pub fn of_pages(operand: Operand) -> Self {
        Self::of_pool(Some(PAGES), operand)
    }

    /// All the pages of some heads of a pool.
    pub fn of_whole_pool(operand: Operand) -> Self {
        Self::of_pool(None, operand)
    }

    fn of_pool(first_axis: Option<usize>, operand: Operand) -> Self {
        let Self(tensor) = Self::following([first_axis, Some(1), None, None], operand);
        Self(TensorArgument { is_pool: true, ..tensor })
    }

    /// An element for each query and key.
    pub fn of_pairs(operand: Operand) -> Self {
        Self::following([0, 1, 2, KEYS].map(Some), operand)
    }

    /// All of each head.
    pub fn of_heads(operand: Operand) -> Self {
        Self::following([Some(0), Some(1), None, None], operand)
    }

    /// It does not shrink with the block's batch.
    pub fn in_every_batch(mut self) -> Self {
        self.0.axes[0] = None;
        self
    }

    /// Its rows are features, which `NAME_quad` and `NAME_write_quad` take four at a time.
    pub fn in_quads(self) -> Self {
        Self(TensorArgument { has_features: true, wide: self.0.operand.is_wide(), ..self.0 })
    }

    /// It is known to lie in aligned quads, and its length is not part of the shader.
    pub fn wide(self) -> Self {
        Self(TensorArgument { wide: true, ..self.0 })
    }

    pub fn in_plain_words(self) -> Self {
        Self(TensorArgument { needs_plain_words: true, ..self.0 })
    }

    fn following(axes: [Option<usize>; 4], operand: Operand) -> Self {
        Self(TensorArgument {
            name: "",
            view: 0,
            access: if IS_WRITTEN { Access::Write } else { Access::Read },
            operand,
            axes,
            has_features: false,
            wide: false,
            is_pool: false,
            // 16-bit results are rounded by the shader.
            needs_plain_words: IS_WRITTEN && operand.dtype.size() < 4,
        })
    }
}

impl Input {
    /// For a tensor of words that a common piece reads, in a kernel that writes to it.
    pub fn also_written(self) -> Self {
        Self(TensorArgument { access: Access::Write, ..self.0 })
    }
}

impl Output {
    pub fn atomic(self) -> Self {
        Self(TensorArgument { access: Access::Atomic, ..self.0 })
    }
}

impl<const IS_WRITTEN: bool> Binding for Argument<IS_WRITTEN> {
    fn add_to(&self, [name, _]: [&'static str; 2], arguments: &mut Arguments) {
        let view = arguments.add_view(name, View::default());
        arguments.tensors.push(TensorArgument { name, view, ..self.0 });
    }
}
