//! The kernels that keep a cache's pages and fill them.

pub mod advance;
pub mod append;
pub mod edit;
pub mod evict;
pub mod list_keys;
pub mod relocate;
pub mod transfer;
