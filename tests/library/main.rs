//! The library's tests, as one target so that they link once and share compiled shaders.

mod analysis;
mod batches;
mod binding_limit;
mod cache;
mod cpu;
mod default_limits;
mod determinism;
mod device;
mod edge_cases;
mod engine;
mod errors;
mod faults;
mod finite_masks;
mod gradients;
mod independent_values;
mod key_offsets;
mod long_jobs;
mod matrices;
mod measures;
mod one_buffer;
mod optional_features;
mod partials;
mod per_key;
mod properties;
mod resources;
mod row_entropy;
mod scenario;
mod shapes;
mod submission_order;
mod threads;
mod tuning;
mod validation;
mod views;
mod visibility;
mod worked_figures;

use attnscope_test_support as support;
