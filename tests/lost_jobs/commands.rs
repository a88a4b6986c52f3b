//! The command line.

use crate::driver::{MESSAGE, dropping, on_dropping_driver};
use std::fs;
use std::process::Command;

/// Requires the exit status of an error, a message that names the fault, and no file.
fn assert_fails(order: &str, line: &str) {
    let (folder, tuning) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let input = concat!(env!("CARGO_MANIFEST_DIR"), "/assets/gpt2_layer5.safetensors");
    let mut command = Command::new(env!("CARGO_BIN_EXE_attnscope"));
    command.args(line.split(' ').map(|word| if word == "INPUT" { input } else { word }));
    command.current_dir(&folder).env("ATTNSCOPE_TUNING_DIR", tuning.path());
    let output = dropping(order, || command.output().unwrap()).0;

    let errors = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(2), "{line}: {errors}");
    assert!(errors.contains(MESSAGE), "{line}: {errors}");
    assert_eq!(String::from_utf8(output.stdout).unwrap(), "", "{line} printed results");
    for folder in [folder, tuning] {
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0, "{line} wrote a file");
    }
}

#[test]
fn every_command_is_an_error_while_all_jobs_are_dropped() {
    on_dropping_driver(|| {
        for line in [
            "run INPUT --out result.safetensors",
            "run INPUT --out result.safetensors --backend gpu --target-entropy 1",
            "softmax --values 1,2,3 --out result.safetensors",
            "stream INPUT --out result.safetensors",
            "report INPUT",
            "demo",
            "validate",
            "validate INPUT",
            "bench --case decode --keys 64",
            "tune --kind decode",
        ] {
            assert_fails("all", line);
        }
    });
}

/// Its first jobs measure the device's peak, with a shader that is not the library's.
#[test]
fn bench_takes_no_lost_job_for_a_fast_one() {
    on_dropping_driver(|| assert_fails("submission 3", "bench --case decode --keys 64"));
}
