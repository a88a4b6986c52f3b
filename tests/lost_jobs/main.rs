//! On a driver that drops work and reports success, no result passes for a good one.
#![cfg(target_os = "linux")]

#[cfg(feature = "cli")]
mod commands;
mod device_tensors;
mod driver;
mod host_calls;

use attnscope_test_support as support;
