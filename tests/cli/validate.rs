//! `validate` on the user's tensors, and its suite on the CPU.

use crate::sandbox::{Printed, Sandbox, assert_mentions};
use crate::tensors::Tensor;

#[test]
fn each_operation_passes_with_status_0() {
    let sandbox = Sandbox::with_qkv(&[]);
    sandbox.save("row.npy", &[("", Tensor::f32(&[3], [0.7, 0.2, 0.1]))]);
    for (input, result) in [
        ("qkv.safetensors --causal", " out "),
        ("scores=row.npy", " weights "),
        ("weights=row.npy", " entropy "),
    ] {
        let printed = sandbox.exits(0, &format!("validate {input}"));
        assert_mentions(&printed.stdout, &[result, "tolerance", "passed."]);
        assert_mentions(&printed.stdout, &["backend gpu against", "backend cpu against"]);
    }
}

/// The first cell of each line that passed, without repeats.
fn checked(printed: &Printed) -> Vec<String> {
    let lines = printed.stdout.lines().filter(|line| line.ends_with(" pass"));
    let mut names: Vec<_> = lines.map(|line| line.split(' ').next().unwrap().to_owned()).collect();
    names.dedup();
    names
}

#[test]
fn auto_checks_the_kernels_and_then_every_level() {
    let (sandbox, line) = (Sandbox::with_qkv(&[]), "validate qkv.safetensors --causal");
    let (kernels, levels) = (checked(&sandbox.on_gpu(line)), sandbox.levels());
    assert!(!kernels.is_empty() && kernels.iter().all(|kernel| !levels.contains(kernel)));
    assert_eq!(checked(&sandbox.exits(0, line)), [kernels, levels.clone()].concat());
    assert_eq!(checked(&sandbox.on_cpu(2, line)), levels);
    assert_eq!(checked(&sandbox.exits(0, &format!("{line} --simd scalar"))), ["scalar"]);

    let printed = sandbox.exits_without_adapter(0, line);
    assert_eq!(checked(&printed), levels);
    assert_mentions(&printed.stderr, &["no GPU adapter", "the CPU backend alone"]);
}

#[test]
fn the_suite_passes_at_every_level_of_the_cpu() {
    let sandbox = Sandbox::new();
    let printed = sandbox.on_cpu(2, "validate");
    assert_eq!(printed.stderr, "");
    let lines_of = |level: &str| {
        let cell = format!(" {level} ");
        printed
            .stdout
            .lines()
            .filter(|line| line.contains(&cell) && line.ends_with(" pass"))
            .count()
    };
    let (levels, cases) = (sandbox.levels(), lines_of("scalar"));
    assert!(cases > 0 && levels.iter().all(|level| lines_of(level) == cases), "{}", printed.stdout);
    let total = format!("{} checks passed.", cases * levels.len());
    assert_mentions(&printed.stdout, &["gradients, f16, every option", &total]);
}

/// The first score is 1e60: the f64 reference holds it, and no f32 kernel can.
#[test]
fn a_result_out_of_tolerance_gives_status_1() {
    let sandbox = Sandbox::new();
    let (q, kv) = (Tensor::f32(&[1, 1], [1e30]), Tensor::f32(&[2, 1], [1e30, 1.0]));
    sandbox.save("in.npz", &[("q", q), ("k", kv.clone()), ("v", kv)]);
    for backend in ["gpu", "cpu"] {
        let printed = sandbox.exits(1, &format!("validate in.npz --backend {backend}"));
        assert_mentions(&printed.stdout, &["FAIL (NaN", "FAILED."]);
    }
}

/// f32 holds the first row's logits only to the nearest 8.
#[test]
fn rows_that_f32_cannot_decide_are_counted() {
    let sandbox = Sandbox::new();
    let scores = Tensor::f32(&[3, 2], [0.0, 2.0, 0.0, 2.0, 0.0, 2.0]);
    sandbox.save("in.npz", &[("scores", scores), ("bias", Tensor::f32(&[3, 1], [-9e7, 0.0, 0.0]))]);
    let printed = sandbox.on_cpu(2, "validate in.npz");
    assert_mentions(&printed.stdout, &["pass, 1 of 3 rows undecided", "that can be decided"]);
}
