//! Runs a test on the driver of `scripts/as-hardware`, and tells that what to drop.

use attnscope::{Error, Gpu, Result};
use std::process::Command;
use std::{env, fs, thread};

pub const MESSAGE: &str = "the GPU failed: a job did not run";

/// Runs `test` in a process of its own, since a process has one driver and one thing to drop.
pub fn on_dropping_driver(test: impl FnOnce()) {
    if env::var_os("POSING_DRIVER_DROPS").is_some() {
        return test();
    }
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/as-hardware"))
        .args(["--drop", ""])
        .arg(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().expect("the test's name")])
        // The shaders do too little work to repay optimising them.
        .env("GALLIVM_PERF", "nopt")
        .output()
        .unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() && printed.contains("ok. 1 passed"), "{printed}");
}

/// With the kernel that is quickest to compile, and no optional feature to try first.
pub fn plain_gpu() -> Gpu {
    let gpu = crate::support::backends::borrowed_gpu(Default::default());
    gpu.with_kernel("rows/1".parse().unwrap())
}

/// Also returns what is left of the order.
pub fn dropping<T>(order: &str, work: impl FnOnce() -> T) -> (T, String) {
    let path = env::var_os("POSING_DRIVER_DROPS").expect("the test is on the dropping driver");
    fs::write(&path, order).unwrap();
    let outcome = (work(), fs::read_to_string(&path).unwrap());
    fs::write(&path, "").unwrap();
    outcome
}

#[track_caller]
pub fn assert_is_lost<T>(label: &str, result: Result<T>) {
    match result {
        Err(error @ Error::Device { .. }) if error.to_string().starts_with(MESSAGE) => {}
        other => panic!("{label}: expected a lost job, found {:?}", other.map(drop)),
    }
}

/// Drops each submission of `work` in turn, and then each native command buffer. Some of those hold
/// only barriers, so `work` may succeed without one. It must check all that it reads.
///
/// Returns how many submissions it makes.
pub fn sweep(work: impl Fn() -> Result<()>) -> usize {
    work().unwrap();
    let [submissions, buffers] = ["submission", "buffer"].map(|unit| {
        let (mut dropped, mut errors) = (0, 0);
        loop {
            let order = format!("{unit} {}", dropped + 1);
            println!("dropping {order}");
            let (result, left) = dropping(&order, &work);
            if left != format!("{unit} 0") {
                result.expect("nothing was dropped");
                return (dropped, errors);
            }
            if result.is_err() || unit == "submission" {
                assert_is_lost(&order, result);
                errors += 1;
            }
            dropped += 1;
        }
    });
    assert!(buffers.1 > submissions.0, "{buffers:?} buffers were dropped and missed");
    submissions.0
}
