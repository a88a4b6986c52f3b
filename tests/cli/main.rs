//! Runs the `attnscope` binary as a user would, and reads what it prints and writes.
#![cfg(feature = "cli")]

mod backends;
mod bench;
mod captures;
mod inputs;
mod options;
mod out_file;
mod sandbox;
mod softmax;
mod tensors;
mod usage;
mod validate;
