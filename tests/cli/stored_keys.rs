//! Packed sequences, pages and 8-bit keys, from files.

use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::Tensor;
use safetensors::Dtype;

const BACKENDS: [&str; 2] = ["--backend reference", "--backend cpu"];

fn integers(shape: &[usize], values: &[f64]) -> Tensor {
    Tensor::new(Dtype::I64, shape, values)
}

fn filled(shape: &[usize], value: f64) -> Tensor {
    Tensor::f32(shape, vec![value; shape.iter().product()])
}

/// Holds `in.safetensors`. A later tensor replaces an earlier one of the same name.
fn holding(tensors: &[(&str, Tensor)], extra: &[(&str, Tensor)]) -> Sandbox {
    let kept = tensors.iter().filter(|(name, _)| extra.iter().all(|(other, _)| other != name));
    let sandbox = Sandbox::new();
    sandbox.save("in.safetensors", &Vec::from_iter(kept.chain(extra).cloned()));
    sandbox
}

/// As `[N, H, D]`: sequences of 2, 0 and 3 tokens, and a row of padding. Scores are 0.
fn packed() -> Vec<(&'static str, Tensor)> {
    let values = (1..=6).flat_map(|token| [f64::from(token), -f64::from(token)]);
    vec![
        ("q", filled(&[6, 2, 1], 0.0)),
        ("k", filled(&[6, 2, 1], 0.0)),
        ("v", Tensor::f32(&[6, 2, 1], Vec::from_iter(values))),
        ("query_starts", integers(&[4], &[0.0, 2.0, 2.0, 5.0])),
    ]
}

/// As `[pages, S, Hkv, D]`, with three pages of one slot for two heads. Sequence 0 has pages 2 and
/// 0, and sequence 1 has page 1. The bytes of `v` are 1, 2, 4, 8, 16 and 448 in fp8.
fn paged() -> Vec<(&'static str, Tensor)> {
    let fp8 = [0x38, 0x40, 0x48, 0x50, 0x58, 0x7e].map(f64::from);
    vec![
        ("q", filled(&[2, 1, 2, 1], 1.0)),
        ("k", Tensor::new(Dtype::I8, &[3, 1, 2, 1], [-128.0, 3.0, 5.0, 7.0, -64.0, 3.0])),
        ("k_scale", Tensor::new(Dtype::F64, &[3, 1, 2, 1], [0.25, 2.0, 1.0, 1.0, 0.5, 2.0])),
        ("v", Tensor::new(Dtype::F8_E4M3, &[3, 1, 2, 1], fp8)),
        ("v_scale", Tensor::f32(&[2, 1], [1.0, 0.5])),
        ("page_table", integers(&[2, 3], &[2.0, 0.0, -1.0, 1.0, 2f64.powi(40), -(2f64.powi(40))])),
        ("key_lengths", integers(&[2], &[2.0, 1.0])),
    ]
}

#[test]
fn packed_sequences_keep_their_layout_and_count_keys_from_their_starts() {
    let sandbox = holding(&packed(), &[]);
    let line = "in.safetensors --layout bnhd --causal";
    for backend in BACKENDS {
        let flags = "--stats key_mass,visible_keys -o o.npz";
        let printed = sandbox.exits(0, &format!("run {line} {flags} {backend}"));
        let results = sandbox.load("o.npz");
        let out = [1.0, 1.5, 3.0, 3.5, 4.0, 0.0].map(|mean| [mean, -mean]).concat();
        results["out"].assert_is(&[6, 2, 1], &out, 1e-6);
        results["visible_keys"].assert_is(&[2, 6], &[1.0, 2.0, 1.0, 2.0, 3.0, 0.0].repeat(2), 0.0);
        let mass = [1.5, 0.5, 11.0 / 6.0, 5.0 / 6.0, 1.0 / 3.0, 0.0];
        results["key_mass"].assert_is(&[2, 6], &mass.repeat(2), 1e-6);
        // Both first keys are key 0, and together draw 10/3 from the 5 queries.
        assert_eq!(printed.row("1")[..3], ["1.8000", "0", "0.6667"]);
        assert_mentions(&printed.stdout, &["covers 5 queries", "with `query_starts`"]);
    }

    let sandbox = holding(&packed(), &[("key_starts", integers(&[4], &[0.0, 1.0, 3.0, 6.0]))]);
    let line = "in.safetensors --layout bnhd --target-entropy 1.0986123";
    let printed = sandbox.on_cpu(1, &format!("run {line} -o o.npz"));
    assert_mentions(&printed.stdout, &["4 of 10 rows could not reach"]);
    let results = sandbox.load("o.npz");
    results["out"].part(1, 0..1).assert_is(&[6, 1, 1], &[1.0, 1.0, 5.0, 5.0, 5.0, 0.0], 1e-6);
    assert_eq!(results["temperature"].shape, [2, 6]);
    sandbox.on_cpu(1, &format!("validate {line}"));
}

#[test]
fn pools_and_their_scales_follow_the_layout() {
    let packed_queries =
        [("q", filled(&[2, 2, 1], 1.0)), ("query_starts", integers(&[3], &[0.0, 1.0, 2.0]))];
    for (extra, out_shape, logits) in [
        (&[][..], &[2, 1, 2, 1][..], Tensor::f32(&[2, 2, 1], [-32.0, 6.0, 5.0, 7.0])),
        (&packed_queries, &[2, 2, 1], Tensor::f32(&[2, 2], [-32.0, 5.0, 6.0, 7.0])),
    ] {
        let sandbox = holding(&paged(), extra);
        let line = "in.safetensors --layout bnhd --stats max_logit,key_mass";
        for backend in BACKENDS {
            let printed = sandbox.exits(0, &format!("run {line} {backend} -o o.npz"));
            let results = sandbox.load("o.npz");
            results["out"].assert_is(out_shape, &[8.5, 112.5, 4.0, 4.0], 1e-4);
            results["max_logit"].assert_is(&logits.shape, &logits.values, 1e-5);
            let mass = [[0.5, 0.5, 0.0].repeat(2), [1.0, 0.0, 0.0].repeat(2)].concat();
            results["key_mass"].assert_is(&[2, 2, 3], &mass, 1e-5);
            assert_eq!(printed.row("1")[..3], ["7.0000", "0", "0.7500"]);
            assert_eq!(printed.stderr, "");
        }
        sandbox.on_cpu(1, &format!("validate {line}"));
    }
}

#[test]
fn each_result_has_the_type_of_its_own_input() {
    let two = |dtype, values: [f64; 2]| Tensor::new(dtype, &[2, 1], values);
    let qkv = [
        ("Query", two(Dtype::F16, [0.0; 2])),
        ("k", two(Dtype::F64, [0.0; 2])),
        ("v", two(Dtype::BF16, [1.0, 3.0])),
    ];
    holding(&qkv, &[]).on_cpu(1, "run in.safetensors -o o.npz");
    let sandbox = holding(&qkv, &[("d_out", two(Dtype::F16, [1.0; 2]))]);
    sandbox.refuses("run in.safetensors -o o.npz", &["bf16", ".safetensors"]);
    sandbox.on_cpu(1, "run in.safetensors -o o.safetensors");
    let results = sandbox.load("o.safetensors");
    results["out"].assert_is(&[2, 1], &[2.0; 2], 0.0);
    let types = ["out", "d_q", "d_k", "d_v"].map(|name| results[name].dtype);
    assert_eq!(types, [Dtype::F16, Dtype::F16, Dtype::F32, Dtype::BF16]);
}

#[test]
fn tensors_that_cannot_serve_are_named() {
    let line = "run in.safetensors --layout bnhd --backend reference";
    let pool = |dtype| Tensor::new(dtype, &[3, 1, 2, 1], [0.0; 6]);
    let far = 2f64.powi(32);
    for (tensors, extra, phrases) in [
        (paged(), ("k", pool(Dtype::U8)), &["`k`", "u8", "i8"][..]),
        (paged(), ("v", pool(Dtype::F8_E5M2)), &["`v`", "F8_E5M2", "F8_E4M3"]),
        (paged(), ("k", pool(Dtype::I64)), &["`k`", "i64"]),
        (paged(), ("k", pool(Dtype::F16)), &["`k_scale`", "i8 or fp8"]),
        (paged(), ("q", pool(Dtype::F8_E4M3)), &["`q`", "fp8"]),
        (paged(), ("k_scale", filled(&[2, 1, 1], 1.0)), &["`k_scale`", "broadcasts"]),
        (paged(), ("page_table", integers(&[2, 2], &[0.0, far, 0.0, 0.0])), &["[0, 1]", "0 to 2"]),
        (paged(), ("page_table", filled(&[2, 2], 0.0)), &["`page_table`", "integer"]),
        (paged(), ("d_lse", filled(&[], 1.0)), &["gradients"]),
        (
            packed(),
            ("query_starts", integers(&[2], &[0.0, far])),
            &["`query_starts`", "4294967296"],
        ),
        (packed(), ("key_starts", integers(&[4], &[0.0, 3.0, 2.0, 5.0])), &["never fall"]),
        (packed(), ("bias", filled(&[1], 0.0)), &["`bias`", "`query_starts`"]),
    ] {
        holding(&tensors, &[extra]).refuses(line, phrases);
    }
    holding(&paged(), &[]).refuses(&format!("{line} --ignore v_scale"), &["`v_scale`", "fp8"]);
}

#[test]
fn a_report_finds_the_same_however_the_keys_are_stored() {
    // Key 3 of each sequence is a sink.
    let (mut q, k) = (Tensor::varied(&[2, 1, 40, 4], 1), Tensor::varied(&[2, 1, 40, 4], 2));
    q.values.iter_mut().for_each(|x| *x = x.abs());
    let byte = |(at, x): (usize, &f64)| if at / 4 % 40 == 3 { 127.0 } else { (x * 40.0).round() };
    let bytes = Vec::from_iter(k.values.iter().enumerate().map(byte));
    let scale = 1.0 / 32.0;
    let k = Tensor::f32(&k.shape, Vec::from_iter(bytes.iter().map(|x| x * scale)));
    let lengths =
        ["query_lengths", "key_lengths"].map(|name| (name, integers(&[2], &[40.0, 24.0])));
    let dense = [&[("q", q.clone()), ("k", k.clone()), ("v", k)][..], &lengths].concat();
    let in_pages = [
        ("k", Tensor::new(Dtype::I8, &[10, 1, 8, 4], bytes.clone())),
        ("k_scale", filled(&[], scale)),
        ("page_table", integers(&[2, 5], &Vec::from_iter((0..10).map(f64::from)))),
        ("v", Tensor::new(Dtype::I8, &[10, 1, 8, 4], bytes.clone())),
        ("v_scale", filled(&[], scale)),
    ];
    let packed = [
        ("q", Tensor::f32(&[1, 80, 4], q.values)),
        ("k", Tensor::new(Dtype::I8, &[1, 80, 4], bytes.clone())),
        ("k_scale", filled(&[80, 1], scale)),
        ("v", Tensor::new(Dtype::I8, &[1, 80, 4], bytes)),
        ("v_scale", filled(&[80, 1], scale)),
        ("temperature", filled(&[80], 1.0)),
        ("query_starts", integers(&[3], &[0.0, 40.0, 64.0])),
    ];
    let found = |sandbox: Sandbox| {
        let printed = sandbox.exits(0, "report in.safetensors --causal --backend reference").stdout;
        let is_finding = |line: &&str| !line.starts_with("mask:") && !line.starts_with("Wrote");
        Vec::from_iter(printed.lines().filter(is_finding)).join("\n")
    };
    let expected = found(holding(&dense, &[]));
    assert_mentions(&expected, &["2 sequences of 40 tokens", "on key 3", "changes `out`"]);
    assert_eq!(found(holding(&dense, &in_pages)), expected);
    assert_eq!(found(holding(&packed, &[])), expected);
}
