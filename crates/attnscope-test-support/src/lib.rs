//! What the native tests, the browser checks and the `worked_figures` example share. A browser gets
//! only the modules that neither block nor read files.

#[cfg(not(target_family = "wasm"))]
pub mod backends;
pub mod default_limits;
#[cfg(not(target_family = "wasm"))]
pub mod files;
pub mod gradients;
pub mod inputs;
#[cfg(not(target_family = "wasm"))]
pub mod runs;
pub mod serving;
pub mod variants;
#[cfg(not(target_family = "wasm"))]
pub mod worked_figures;

/// Inputs that own their tensors.
pub type Owned = attnscope::Inputs<attnscope::Tensor<'static>>;
