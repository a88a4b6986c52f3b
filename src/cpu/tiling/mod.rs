//! What every pass shares: the division into tasks, which keys are visible, and the tile loop.

mod call;
mod grid;
mod keys;
mod sequence;
mod tile;
mod visibility;

pub use call::{Call, TILE_ROWS, splits_among};
pub use grid::{Grid, Parts, Region, Span};
pub use keys::{Columns, Keys, Places};
pub use tile::{Row, STRIP_ROWS, Strip, Tile, each_tile_that_sees, gather};
pub use visibility::{Band, Visibility, cutoff_under};
