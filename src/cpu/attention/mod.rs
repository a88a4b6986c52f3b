//! The forward pass, and all the statistics that come from it.

mod forward;
pub mod key_statistics;
pub mod normalisers;
pub mod partial;
pub mod results;
mod row_state;
pub mod summary;
mod top_keys;
mod weighted_sums;

pub use forward::{TileState, attend, each_weight};
pub use row_state::{FinishedRow, Normaliser, RowState};
