//! Score and mask functions: attention variants that you write once, as a closure over symbols.
//!
//! The closure is called once, and what it does to its symbols is recorded as an expression. That
//! expression becomes the WGSL inside each kernel, the CPU's vector code, the f64 reference and the
//! derivative.
//!
//! ```
//! use attnscope::functions::Table;
//! use attnscope::{Attention, Cpu, Inputs, Stats, ndarray::Array3};
//!
//! let slopes = Table::floats(0);
//! let attn = Attention::new()
//!     .mask_mod(|_b, _h, i, j| j.le(i) & ((i - j) % 2).eq(0)) // every other earlier key
//!     .score_mod(|score, _b, h, i, j| score - slopes.at([h]) * (i - j).to_real())
//!     .stats(Stats::VISIBLE_KEYS);
//!
//! let x = Array3::<f32>::ones((2, 8, 16));
//! let result = attn.run(&Cpu, &Inputs::new(&x, &x, &x).table_0(vec![0.5f32, 0.25]))?;
//! assert_eq!(result.visible_keys()?[[0, 7]], 4.0);
//! # Ok::<(), attnscope::Error>(())
//! ```
//!
//! In the repository, `docs/variants.md` is a guide.

mod bounds;
mod derivative;
pub(crate) mod graph;
mod hiding;
pub(crate) mod lanes;
mod query_terms;
mod ready_made;
mod symbols;
mod tiles;

pub use ready_made::{
    chunks, documents, neighbourhood_2d, prefix_lm, swin_relative_position, t5_bucket,
};
pub use symbols::{Bool, Int, Real, Symbol, Table, Value};
pub use tiles::MaskTiles;

pub(crate) use derivative::{FloatRead, Leaf, ScoreFunction};
pub(crate) use graph::Function;
pub(crate) use query_terms::QueryTerms;
pub(crate) use symbols::{trace_mask, trace_score};
pub(crate) use tiles::{Cover, HeadTiles, SMALLEST_TILE, TileGrid, hull};

/// The most operations, constants included, in one function.
pub const MOST_OPERATIONS: usize = 256;
/// The most reads of float tables in one score function.
pub const MOST_FLOAT_READS: usize = 8;
/// How many tables a call may have.
pub const TABLES: usize = 4;

/// The tables' names among a call's tensors.
pub(crate) const TABLE_NAMES: [&str; TABLES] = ["table_0", "table_1", "table_2", "table_3"];
/// The most axes of a table.
pub(crate) const TABLE_RANK: usize = 4;
