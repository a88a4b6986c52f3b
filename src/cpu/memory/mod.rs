//! Where numbers lie: views of the inputs, scratch buffers, and tables of results.

mod buffer;
mod table;
mod view;

pub use buffer::Buffer;
pub use table::{Part, Table};
pub use view::View;
