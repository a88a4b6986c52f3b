//! What every pass shares: the division into tasks, which keys are visible, and the tile loop.

mod call;
mod grid;
mod tile;
mod visibility;

pub use call::Call;
pub use grid::{Grid, Parts, Region};
pub use tile::{Keys, Row, STRIP_ROWS, Strip, Tile, each_tile_that_sees, gather};
pub use visibility::{Band, Visibility};
