//! The kernels that read a call's inputs ahead of the others, and fill the packed inputs.

pub mod bf16_ranges;
pub mod find_mask_tiles;
pub mod mask_scan;
pub mod pack;
pub mod page_table;
pub mod starts;
