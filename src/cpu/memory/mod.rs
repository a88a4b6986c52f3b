//! Where numbers lie: views of the inputs, pages of keys, scratch buffers, and tables of results.

mod buffer;
mod key_map;
mod key_tensor;
mod part;
mod table;
mod view;

pub use buffer::Buffer;
pub use key_map::{KeyMap, KeyStore, Pages, Run};
pub use key_tensor::KeyTensor;
pub use part::{Extent, Part};
pub use table::{Table, prefer_huge_pages};
pub use view::View;
