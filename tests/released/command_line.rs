//! The released commands, flags, names in files and JSON keys.

use crate::{ENTROPY, LN_3, assert_near};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::Value;
use std::process::Command;

const INPUT: &str = "--layout=bhnd --layout=bnhd --unpack-limit=1GiB --ignore-metadata";
const ATTENTION: &str = "--causal --lookahead=1 --window=2 --keep-first=1 --query-offset=-1 \
    --scale=1 --softcap=30 --temperature=2 --softmax1 --stats=entropy,lse --prefix=2";
const BACKEND: &str = "--backend=auto --backend=gpu --backend=cpu --matrices --simd=scalar";
const RESULTS: &str = "--backend=reference --out=x.npz -ox.npz";
const BENCH: &str = "--json --runs=1 --wgsl=x --dtype=f32,f16,bf16 --batch=1 --heads=1 \
    --kv-heads=1 --queries=1 --keys=1 --head-dim=1 --value-dim=1 \
    --case=prefill,causal,decode,stream,softmax,ragged,prefill-backward,causal-backward \
    --case=prefill-4k,causal-4k,window-32k,decode-128k,softmax-32k";
const STREAM: &str = "--chunk=2 --rope-theta=1e4 --rope-features=2 --rope-adjacent";
const TARGET: &str = "--target-entropy=1";

/// Runs on no adapter, requires this exit status, and returns all that was printed.
#[track_caller]
fn attnscope(status: i32, line: &str, folder: &std::path::Path) -> [String; 2] {
    let mut command = Command::new(env!("CARGO_BIN_EXE_attnscope"));
    command.env("WGPU_ADAPTER_NAME", "no such adapter").current_dir(folder);
    let output = command.args(line.split_whitespace()).output().unwrap();
    let printed = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "attnscope {line}\n{}", printed.concat());
    printed
}

#[test]
fn commands_and_flags() {
    let folder = tempfile::tempdir().unwrap();
    let commands: [(&str, &[&str]); 8] = [
        ("demo", &[BACKEND, "--backend=reference"]),
        ("devices", &["--json --matrices"]),
        ("run", &[BACKEND, INPUT, ATTENTION, TARGET, RESULTS]),
        ("softmax", &[BACKEND, INPUT, ATTENTION, TARGET, RESULTS, "--values=-1,2"]),
        ("stream", &[BACKEND, INPUT, ATTENTION, STREAM, RESULTS]),
        ("report", &[BACKEND, INPUT, ATTENTION, TARGET, RESULTS]),
        ("validate", &[BACKEND, INPUT, ATTENTION, TARGET]),
        ("bench", &[BACKEND, ATTENTION, BENCH]),
    ];
    for (command, groups) in commands {
        // The flags before `--help` are parsed, with their values, and nothing runs.
        attnscope(2, &format!("{command} --no-such-flag --help"), folder.path());
        for flag in groups.iter().flat_map(|group| group.split_whitespace()) {
            attnscope(0, &format!("{command} {flag} --help"), folder.path());
        }
        // The kernels' names are not promised.
        let [help, _] = attnscope(0, &format!("{command} --help"), folder.path());
        assert!(command == "devices" || help.contains("--kernel <"), "{help}");
    }
    attnscope(2, "bench --dtype=f7 --help", folder.path());
    attnscope(0, "--version", folder.path());
}

#[test]
fn a_capture_in_and_results_out() {
    let folder = tempfile::tempdir().unwrap();
    let tensors: [(&str, &[f32]); 4] =
        [("q", &[2.0]), ("k", &[0.0, LN_3]), ("v", &[4.0, 8.0]), ("d_out", &[1.0])];
    let bytes = tensors.map(|(name, values)| {
        (name, values.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>())
    });
    let views = bytes.iter().map(|(name, bytes)| {
        (*name, TensorView::new(Dtype::F32, vec![bytes.len() / 4, 1], bytes).unwrap())
    });
    let metadata = [("attnscope.format", "1"), ("causal", "true"), ("scale", "0.5")];
    let metadata = metadata.map(|(key, value)| (key.to_owned(), value.to_owned()));
    let capture = safetensors::serialize(views, Some(metadata.into())).unwrap();
    std::fs::write(folder.path().join("in.safetensors"), capture).unwrap();

    attnscope(0, "run in.safetensors --out out.safetensors", folder.path());
    let file = std::fs::read(folder.path().join("out.safetensors")).unwrap();
    let results = SafeTensors::deserialize(&file).unwrap();
    for (name, expected) in [("out", &[7.0][..]), ("entropy", &[ENTROPY]), ("d_v", &[0.25, 0.75])] {
        let tensor = results.tensor(name).unwrap();
        let words = tensor.data().as_chunks().0.iter();
        assert_near(&words.map(|&word| f32::from_le_bytes(word)).collect::<Vec<_>>(), expected);
    }
    attnscope(2, "run missing.safetensors", folder.path());
}

#[test]
fn json_keys() {
    let folder = tempfile::tempdir().unwrap();
    for (line, keys) in [
        (
            "devices --json",
            "name backend api software driver features limits kernels default_kernels threads auto",
        ),
        (
            "bench --json --backend cpu --heads 1 --queries 4 --keys 4 --runs 1",
            "case dtype stats median_ms min_ms max_ms device_ms runs gflops gb_per_s copy_gb_per_s \
             fma_gflops share_of_copy share_of_fma extra_bytes backend kernel adapter driver \
             software threads operation batch heads kv_heads queries keys head_dim value_dim \
             ragged causal lookahead window keep_first",
        ),
    ] {
        let object: Value = serde_json::from_str(&attnscope(0, line, folder.path())[0]).unwrap();
        assert_eq!(object["backend"], "cpu");
        for key in keys.split_whitespace() {
            assert!(object.get(key).is_some(), "no `{key}` in {object}");
        }
    }
}
