//! One test target, so that Burn is linked once. Expected values come from Burn's own operations
//! on its flex backend, which compiles no shader.

mod attention;
mod common;
mod devices;
mod errors;
mod mha;
mod plain;
mod records;
mod released;
mod sigma_reparam;
mod tokens;
mod variants;
