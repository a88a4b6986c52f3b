//! What every pass shares: the division into tasks, which keys are visible, and the tile loop.

mod call;
mod grid;
mod keys;
mod mask_function;
mod reading;
mod score_function;
mod sequence;
mod tile;
mod visibility;
mod walking;

pub use call::{Call, TILE_ROWS, splits_among};
pub use grid::{Grid, Parts, Region, Span};
pub use keys::{Columns, Keys, Places};
pub use mask_function::MaskFunction;
pub use reading::PIECE;
pub use tile::{Row, STRIP_ROWS, Strip, Tile};
pub use visibility::{Band, Visibility, cutoff_under};
pub use walking::{each_tile_that_sees, gather, of_each_row};
