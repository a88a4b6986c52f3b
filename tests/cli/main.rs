//! Runs the `attnscope` binary as a user would, and reads what it prints and writes.
#![cfg(feature = "cli")]

mod backends;
mod bench;
mod bench_cpu;
mod bench_pairs;
mod browser;
mod cache_file;
mod captures;
mod cpu;
mod faults;
mod gradients;
mod inputs;
mod loaders;
mod lying_files;
mod metadata;
mod options;
mod other_names;
mod out_file;
mod padding;
mod process;
mod report;
mod report_page;
mod resume;
mod sandbox;
mod saved_files;
mod softmax;
mod statistics;
mod stored_keys;
mod stream;
mod target_entropy;
mod tensors;
mod tune;
mod usage;
mod validate;
mod variants;
