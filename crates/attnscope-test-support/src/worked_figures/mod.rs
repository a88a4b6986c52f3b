//! Figures about attention, which the `worked_figures` example prints and the tests check.

pub mod experiment;
pub mod topics;
