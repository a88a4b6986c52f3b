//! `stream --save` and `--resume`, against one unbroken stream.

use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::{Tensor, Tensors};
use safetensors::Dtype;
use std::fs;
use std::ops::Range;

const TOKENS: usize = 12;
const STATS: &str = "--stats entropy,argmax,prefix_mass,mean_distance";
/// That of `tests/data/cache_v1.safetensors`, which holds the first 8 tokens.
const STORED_POLICY: &str =
    "--cache-type q8 --window 2 --keep-first 1 --keep-heavy 1 --rope-theta 100 --rope-features 4";

/// Some tokens of two sequences, with two heads that share their keys.
fn tokens(range: Range<usize>) -> Vec<(&'static str, Tensor)> {
    let tensor = |(name, heads, features, seed)| {
        (name, Tensor::varied(&[2, heads, TOKENS, features], seed).part(2, range.clone()))
    };
    [("q", 2, 32, 1), ("k", 1, 32, 2), ("v", 1, 4, 3)].map(tensor).into()
}

/// Holds a file for each of these ranges of tokens, such as `0-8.npz`, and one for them all.
fn holding(edges: &[usize]) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.save("all.npz", &tokens(0..TOKENS));
    for edge in edges.windows(2) {
        sandbox.save(&format!("{}-{}.npz", edge[0], edge[1]), &tokens(edge[0]..edge[1]));
    }
    sandbox
}

#[track_caller]
fn results(sandbox: &Sandbox, line: &str) -> Tensors {
    sandbox.exits(0, &format!("stream {line} --out out.npz"));
    sandbox.load("out.npz")
}

#[track_caller]
fn assert_continues(found: &Tensors, unbroken: &Tensors, tokens: Range<usize>, tolerance: f64) {
    for (name, whole) in unbroken.iter().filter(|(name, _)| *name != "key_mass") {
        let expected = whole.part(2, tokens.clone());
        found[name].assert_is(&expected.shape, &expected.values, tolerance);
    }
}

#[test]
fn a_stream_in_parts_gives_the_results_of_one() {
    let edges = [0, 0, 2, 8, TOKENS];
    let sandbox = holding(&edges);
    // The first runs have fewer tokens than any of these policies keeps.
    for policy in [
        "--cache-type f16",
        "--window 3 --keep-first 3 --rope-theta 100 --rope-adjacent",
        "--window 200000 --cache-type q4",
        STORED_POLICY,
    ] {
        let common = format!("{STATS},key_mass --chunk 2 --backend cpu");
        let unbroken = results(&sandbox, &format!("all.npz {policy} {common}"));
        let mut mass = vec![0.0; 4 * TOKENS];
        for (run, edge) in edges.windows(2).enumerate() {
            let resume = "--resume cache.safetensors";
            let start = [policy, resume, &format!("{resume} {policy}"), resume][run].to_owned();
            let line = format!("{}-{}.npz {start} --save cache.safetensors", edge[0], edge[1]);
            let found = results(&sandbox, &format!("{line} {common}"));
            assert_continues(&found, &unbroken, edge[0]..edge[1], 1e-5);
            assert_eq!(found["key_mass"].shape, [2, 2, edge[1]]);
            for (at, value) in found["key_mass"].values.iter().enumerate() {
                mass[at / edge[1] * TOKENS + at % edge[1]] += value;
            }
        }
        unbroken["key_mass"].assert_is(&[2, 2, TOKENS], &mass, 1e-5);
    }
}

#[test]
fn a_cache_goes_from_one_backend_to_another() {
    let sandbox = holding(&[0, 4, 8, TOKENS]);
    let policy = "--window 3 --keep-first 1 --rope-theta 100";
    let unbroken = results(&sandbox, &format!("all.npz {policy} {STATS} --backend reference"));
    results(&sandbox, &format!("0-4.npz {policy} --save a.safetensors --backend cpu"));
    let line = format!("4-8.npz --resume a.safetensors --save b.safetensors {STATS} --backend gpu");
    assert_continues(&results(&sandbox, &line), &unbroken, 4..8, 5e-5);
    let line = format!("8-12.npz --resume b.safetensors {STATS} --backend reference");
    assert_continues(&results(&sandbox, &line), &unbroken, 8..TOKENS, 5e-5);
}

#[test]
fn a_file_of_the_first_format_resumes() {
    let sandbox = Sandbox::with_copy_of("tests/data/cache_v1.safetensors");
    sandbox.save("all.npz", &tokens(0..TOKENS));
    sandbox.save("rest.npz", &tokens(8..TOKENS));
    let unbroken =
        results(&sandbox, &format!("all.npz {STORED_POLICY} {STATS} --backend reference"));
    let line = format!("stream rest.npz --resume input.safetensors {STATS} --out out.npz");
    let printed = sandbox.exits(0, &format!("{line} --backend reference"));
    assert_continues(&sandbox.load("out.npz"), &unbroken, 8..TOKENS, 1e-5);
    let policy = "keeping the first 1, the heaviest 1 and the last 2";
    assert_mentions(&printed.stdout, &[policy, "cache: q8, 56 bytes a token, resumed at token 8"]);
}

/// Scores are 0, so `out` is the mean of the visible values.
#[test]
fn each_sequence_goes_on_from_its_own_length_and_a_mask_reaches_back() {
    let part = |values: [f64; 4], extra| {
        let zeros = Tensor::f32(&[2, 1, 2, 1], [0.0; 4]);
        [("q", zeros.clone()), ("k", zeros), ("v", Tensor::f32(&[2, 1, 2, 1], values)), extra]
    };
    let sandbox = Sandbox::new();
    let lengths = ("key_lengths", Tensor::new(Dtype::I64, &[2], [2.0, 1.0]));
    sandbox.save("first.npz", &part([1.0, 2.0, 10.0, 99.0], lengths));
    sandbox.on_cpu(1, "stream first.npz --save cache.safetensors");
    for (shape, visible, out) in [
        (&[2][..], &[0.0, 1.0][..], [1.5, 7.0 / 3.0, 10.0, 20.0]),
        (&[3], &[0.0, 1.0, 1.0], [2.0, 8.0 / 3.0, 20.0, 25.0]),
        (&[2, 1], &[0.0, 1.0], [0.0, 2.5, 0.0, 20.0]),
    ] {
        let mask = ("mask", Tensor::new(Dtype::BOOL, shape, visible));
        // The capture's window would contradict the cache, but it is only a default.
        sandbox.save_capture(
            "next.safetensors",
            &part([3., 4., 20., 30.], mask),
            &[("window", "1")],
        );
        let found = results(&sandbox, "next.safetensors --resume cache.safetensors --backend cpu");
        found["out"].assert_is(&[2, 1, 2, 1], &out, 1e-5);
    }
}

#[test]
fn what_contradicts_the_cache_is_refused_and_leaves_it_as_it_was() {
    let sandbox = holding(&[0, 8, TOKENS]);
    sandbox.on_cpu(1, &format!("stream 0-8.npz {STORED_POLICY} --save full.safetensors"));
    sandbox.on_cpu(1, "stream 0-8.npz --save bare.safetensors");
    let before = fs::read(sandbox.path("full.safetensors")).unwrap();
    let line = |input: &str, cache: &str| {
        format!("stream {input} --resume {cache}.safetensors --save full.safetensors --backend cpu")
    };
    for flag in [
        "--cache-type f16",
        "--window 3",
        "--keep-heavy 0",
        "--rope-theta 101",
        "--rope-features 32",
        "--rope-adjacent",
    ] {
        for cache in ["full", "bare"] {
            let phrase = format!("{flag} contradicts");
            sandbox.refuses(&format!("{} {flag}", line("8-12.npz", cache)), &[&phrase]);
        }
    }
    sandbox.refuses(&line("8-12.npz --keep-first 0", "full"), &["which has --keep-first 1"]);
    for (axis, held) in [(0, "2 sequences"), (3, "32 features a key")] {
        let narrower = tokens(8..9).into_iter().map(|(name, x)| (name, x.part(axis, 0..1)));
        sandbox.save("other.npz", &Vec::from_iter(narrower));
        sandbox.refuses(&line("other.npz", "full"), &[held, "the input has 1"]);
    }
    assert_eq!(fs::read(sandbox.path("full.safetensors")).unwrap(), before);
}

#[test]
fn no_output_replaces_an_input_a_cache_or_another_output() {
    let sandbox = Sandbox::with_qkv(&[]);
    sandbox.save("other.safetensors", &tokens(0..1));
    sandbox.on_cpu(1, "stream qkv.safetensors --save cache.safetensors");
    fs::create_dir(sandbox.path("folder")).unwrap();
    let before = sandbox.files();
    for (flags, phrase) in [
        ("--save qkv.safetensors", "also an input"),
        ("--save other.safetensors", "would be lost"),
        ("--save cache.npz", "a cache is a .safetensors file"),
        ("--save absent/cache.safetensors", "no folder"),
        ("--save new.safetensors --out folder/../new.safetensors", "the same file"),
        ("--out cache.safetensors", "holds a saved cache"),
        ("--resume other.safetensors", "not a saved cache"),
        ("--resume absent.safetensors", "cannot read the cache absent.safetensors"),
    ] {
        sandbox.refuses(&format!("stream qkv.safetensors --backend cpu {flags}"), &[phrase]);
    }
    sandbox.refuses("run cache.safetensors", &["--resume"]);
    assert_eq!(sandbox.files(), before);
}
