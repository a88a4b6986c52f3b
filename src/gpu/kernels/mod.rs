//! A Rust file for each shader, of the same name and in the same folder as under `shaders/`. It says
//! what the shader takes, and how many workgroups run it. `common` does the same for the pieces that
//! shaders share.

pub mod attention;
pub mod backward;
pub mod cache;
mod catalogue;
pub mod common;
pub mod inputs;
mod launcher;
pub mod measures;
pub mod softmax;

pub use catalogue::{Kernel, one_of, preferences};
pub use launcher::{Division, Launcher};
