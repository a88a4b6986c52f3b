//! `bench` on the CPU backend, with shapes small enough to take no time.

use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::assert_near;
use serde_json::{Value, json};

const SHAPE: &str = "--heads 2 --kv-heads 1 --queries 4 --keys 4 --head-dim 8 --runs 1";

fn lines(flags: &str) -> Vec<Value> {
    Sandbox::new().on_cpu(3, &format!("bench {flags} --json")).json_lines()
}

/// The operations or bytes that a rate was worked out from.
fn total(line: &Value, rate: &str) -> f64 {
    line[rate].as_f64().unwrap() * line["median_ms"].as_f64().unwrap() * 1e6
}

#[test]
fn json_has_the_keys_of_the_gpu_with_null_for_those_about_a_device() {
    let flags = format!("{SHAPE} --causal");
    let line = &lines(&format!("{flags} --simd scalar"))[0];
    let on_gpu = &Sandbox::new().on_gpu(&format!("bench {flags} --json")).json_lines()[0];
    let keys = |line: &Value| line.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    assert_eq!(keys(line), keys(on_gpu));
    let expected = json!({
        "backend": "cpu", "kernel": "scalar", "threads": 3, "operation": "attention",
        "adapter": null, "driver": null, "software": null, "device_ms": null, "extra_bytes": null,
        "submissions": null,
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&line[key], value, "{key}");
    }
    // Two heads of 10 visible pairs, each with two products of 8 multiplications and additions.
    assert_near(total(line, "gflops"), 640.0, 1e-3);
    let number = |key: &str| line[key].as_f64().unwrap();
    assert_near(number("share_of_fma") * number("fma_gflops") / number("gflops"), 1.0, 1e-6);
    assert_near(number("share_of_copy") * number("copy_gb_per_s") / number("gb_per_s"), 1.0, 1e-6);
}

#[test]
fn every_kind_of_case_is_checked_and_timed_in_every_type() {
    let cases = "prefill,causal,decode,stream,softmax,ragged,prefill-backward,causal-backward";
    let shape = "--batch 3 --heads 4 --kv-heads 2 --queries 5 --keys 40 --head-dim 16 --runs 1";
    let lines = lines(&format!("--case {cases} {shape} --stats entropy,lse --dtype f32,f16,bf16"));
    let names: Vec<_> =
        lines.iter().step_by(3).map(|line| line["case"].as_str().unwrap()).collect();
    assert_eq!(names.join(","), cases);
    assert!(lines.iter().all(|line| line["median_ms"].as_f64().unwrap() > 0.0));
}

#[test]
fn per_key_statistics_and_summaries_are_checked_and_timed() {
    let stats = ["entropy", "key_mass", "visible_queries", "head_summary", "width_by_position"];
    // The second is too large for the reference, so its totals are checked.
    for shape in ["--batch 2 --queries 9 --keys 12", "--queries 2100 --keys 2100"] {
        let flags = "--heads 2 --kv-heads 1 --head-dim 16 --causal --window 5 --runs 1";
        let line = &lines(&format!("{shape} {flags} --stats {}", stats.join(",")))[0];
        assert!(line["stats"] == json!(stats) && line["median_ms"].is_number(), "{line}");
    }
}

#[test]
fn a_backward_case_counts_its_forward_pass_and_says_so() {
    let line = &lines(&format!("--case causal-backward {SHAPE}"))[0];
    assert_eq!(line["operation"], "forward+backward");
    assert_near(total(line, "gflops"), 20.0 * 7.0 * 16.0, 1e-3);
    // q, out and their gradients have 64 elements each, k, v and theirs 32, entropy and its own 8.
    assert_near(total(line, "gb_per_s"), 4.0 * (256.0 + 128.0 + 16.0), 1e-3);

    let printed = Sandbox::new().on_cpu(1, &format!("bench --case causal,causal-backward {SHAPE}"));
    assert_mentions(&printed.stdout, &["backend cpu, kernel ", "with 1 thread\n", "GFLOP/s"]);
    assert_mentions(&printed.stdout, &["causal-backward takes ", "forward and backward together"]);
    assert!(!printed.stdout.contains("device"), "{}", printed.stdout);
}

#[test]
fn a_case_that_does_not_fit_is_skipped_and_the_rest_run() {
    // Petabytes of queries, and a softmax that has no head size.
    let shape = "--queries 400 --keys 9 --head-dim 4000000000 --kv-heads 1 --heads 512 --runs 1";
    let lines = lines(&format!("--case decode,softmax {shape}"));
    assert_mentions(lines[0]["skipped"].as_str().unwrap(), &["bytes of memory"]);
    assert!(lines[1]["median_ms"].is_number());
}
