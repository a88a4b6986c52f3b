//! What every backend's cache shares: which pages a sequence has, and what lies in them.
//!
//! A sequence's tokens lie in its pages in order. Its first slots are *fixed*: they hold the kept
//! tokens, and then the heavy ones. As a window moves on, whole pages after those are dropped, so a
//! later token's slot is its place in the stream less the tokens dropped.

mod extent;
mod row;
mod saved;
mod table;

pub use extent::Extent;
pub use row::RowFormat;
pub use saved::SavedSequence;
pub use table::{Change, PageCopy, PageTable};
