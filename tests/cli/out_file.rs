//! `--out` holds a complete result, or whatever it held before.

use crate::sandbox::Sandbox;
use crate::tensors::Tensor;
use safetensors::Dtype;
use std::fs;

const NAMES: [&str; 2] = ["result.npz", "result.safetensors"];

/// Fails while opening the input, while checking options, and while looking for a device.
fn fail_at_each_stage(sandbox: &Sandbox, out: &str) {
    sandbox.exits(2, &format!("run absent.npz --out {out}"));
    sandbox.exits(2, &format!("run qkv.safetensors --temperature 0 --out {out}"));
    sandbox.exits_without_adapter(2, &format!("run qkv.safetensors --backend gpu --out {out}"));
}

#[test]
fn a_failed_run_leaves_no_file() {
    let sandbox = Sandbox::with_qkv(&[]);
    for out in NAMES {
        fail_at_each_stage(&sandbox, out);
        assert_eq!(sandbox.files(), ["qkv.safetensors"]);
    }
}

#[test]
fn only_a_successful_run_replaces_a_file() {
    for out in NAMES {
        let sandbox = Sandbox::with_qkv(&[]);
        fs::write(sandbox.path(out), "earlier").unwrap();
        fail_at_each_stage(&sandbox, out);
        assert_eq!(fs::read(sandbox.path(out)).unwrap(), b"earlier");

        sandbox.on_gpu(&format!("run qkv.safetensors --out {out}"));
        sandbox.load(out)["out"].assert_is(&[3, 1], &[2.0; 3], 3e-5);
        assert_eq!(sandbox.files(), ["qkv.safetensors", out]);
    }
}

/// The shell's limit on file size stands in for a full disk.
#[cfg(unix)]
#[test]
fn a_write_that_fails_midway_keeps_the_old_file() {
    for out in NAMES {
        let sandbox = Sandbox::new();
        sandbox.save("in.npy", &[("", Tensor::f32(&[10_000], vec![0.0; 10_000]))]);
        fs::write(sandbox.path(out), "earlier").unwrap();
        let output = std::process::Command::new("sh")
            .args(["-c", r#"trap '' XFSZ; ulimit -f 8; exec "$@""#, "sh"])
            .arg(env!("CARGO_BIN_EXE_attnscope"))
            .args(["softmax", "in.npy", "--backend", "reference", "--out", out])
            .current_dir(sandbox.path(""))
            .output()
            .unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(2), "{stderr}");
        crate::sandbox::assert_mentions(&stderr, &["cannot write --out", out]);
        assert_eq!(fs::read(sandbox.path(out)).unwrap(), b"earlier");
        assert_eq!(sandbox.files(), ["in.npy", out]);
    }
}

#[test]
fn unusable_destinations_are_refused() {
    let sandbox = Sandbox::with_qkv(&[]);
    let input = fs::read(sandbox.path("qkv.safetensors")).unwrap();
    sandbox.refuses("run qkv.safetensors --out result.txt", &[".safetensors or .npz"]);
    sandbox.refuses("run qkv.safetensors --out absent/result.npz", &["no folder"]);
    sandbox.refuses("run qkv.safetensors --out ./qkv.safetensors", &["also an input"]);
    assert_eq!(fs::read(sandbox.path("qkv.safetensors")).unwrap(), input);
    assert_eq!(sandbox.files(), ["qkv.safetensors"]);
}

#[test]
fn no_command_replaces_a_file_of_inputs() {
    let (sandbox, x) = (Sandbox::with_qkv(&[]), Tensor::f32(&[1, 1], [0.0]));
    sandbox.save("layer.npz", &[("Query", x.clone()), ("key", x.clone())]);
    sandbox.save("scores.safetensors", &[("scores", x.clone())]);
    sandbox.save("array.npy", &[("", x)]);
    let tensor_files = ["layer.npz", "scores.safetensors"];
    for (command, targets) in [
        ("run qkv.safetensors", &tensor_files[..]),
        ("stream qkv.safetensors", &tensor_files),
        ("softmax --values 1,2", &tensor_files),
        ("report qkv.safetensors", &["layer.npz", "array.npy"]),
    ] {
        for target in targets {
            let before = fs::read(sandbox.path(target)).unwrap();
            sandbox.refuses(&format!("{command} --out {target}"), &[target, "would be lost"]);
            assert_eq!(fs::read(sandbox.path(target)).unwrap(), before);
        }
    }
}

#[test]
fn bf16_cannot_go_to_npz() {
    let sandbox = Sandbox::new();
    let one = Tensor::new(Dtype::BF16, &[1, 1], [1.0]);
    sandbox.save("in.safetensors", &["q", "k", "v"].map(|name| (name, one.clone())));
    sandbox.refuses("run in.safetensors --out result.npz", &["bf16", ".safetensors"]);
    assert_eq!(sandbox.files(), ["in.safetensors"]);
}

#[cfg(unix)]
#[test]
fn a_link_is_followed_whether_or_not_its_file_exists() {
    let sandbox = Sandbox::with_qkv(&[]);
    std::os::unix::fs::symlink("real.npz", sandbox.path("link.npz")).unwrap();
    for _ in 0..2 {
        sandbox.exits(0, "run qkv.safetensors --backend cpu --out link.npz");
        assert!(sandbox.path("link.npz").is_symlink());
        sandbox.load("real.npz")["out"].assert_is(&[3, 1], &[2.0; 3], 1e-6);
    }
    std::os::unix::fs::symlink("loop.npz", sandbox.path("loop.npz")).unwrap();
    sandbox.refuses("run qkv.safetensors --out loop.npz", &["loop.npz", "a loop"]);
}
