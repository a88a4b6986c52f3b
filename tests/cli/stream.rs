//! `stream`, against results that are worked out here.

use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::{Tensor, assert_near};
use safetensors::Dtype;

const FEATURES: usize = 16;

/// Tokens whose scores are all 0, so that `out` is the mean of the values held: 1, 2, 3 and so on.
fn counting(rows: &[usize]) -> Vec<(&'static str, Tensor)> {
    let count = rows.iter().product::<usize>();
    let zeros = Tensor::f32(&[rows, &[FEATURES]].concat(), vec![0.0; count * FEATURES]);
    let values: Vec<_> = (1..=count).map(|value| value as f64).collect();
    vec![("q", zeros.clone()), ("k", zeros), ("v", Tensor::f32(&[rows, &[1]].concat(), values))]
}

/// Holds `in.safetensors`. A tensor of `extra` replaces one of the same name.
fn holding(mut tensors: Vec<(&'static str, Tensor)>, extra: &[(&'static str, Tensor)]) -> Sandbox {
    tensors.retain(|(name, _)| extra.iter().all(|(other, _)| other != name));
    let sandbox = Sandbox::new();
    sandbox.save("in.safetensors", &[&tensors, extra].concat());
    sandbox
}

fn lengths(values: &[f64]) -> Tensor {
    Tensor::new(Dtype::I64, &[values.len()], values)
}

#[test]
fn each_policy_gives_the_same_results_in_chunks_of_any_size() {
    let sandbox = holding(counting(&[5]), &[]);
    for (policy, out, held) in [
        ("--causal", [1.0, 1.5, 2.0, 2.5, 3.0], [1.0, 2.0, 3.0, 4.0, 5.0]),
        ("--window 2", [1.0, 1.5, 2.5, 3.5, 4.5], [1.0, 2.0, 2.0, 2.0, 2.0]),
        ("--window 1 --keep-first 1", [1.0, 1.5, 2.0, 2.5, 3.0], [1.0, 2.0, 2.0, 2.0, 2.0]),
        ("--window 9000000000", [1.0, 1.5, 2.0, 2.5, 3.0], [1.0, 2.0, 3.0, 4.0, 5.0]),
    ] {
        for chunk in ["", "--chunk 3", "--chunk 100"] {
            let results = sandbox.results(&format!("stream in.safetensors {policy} {chunk}"));
            results["out"].assert_is(&[5, 1], &out, 3e-5);
            results["entropy"].assert_is(&[5], &held.map(f64::ln), 3e-5);
        }
    }
}

#[test]
fn it_prints_the_backend_the_policy_and_a_line_per_head() {
    let sandbox = holding(counting(&[2, 3]), &[]);
    let printed = sandbox.on_gpu("stream in.safetensors --window 1 --keep-first 1 --chunk 2");
    let fed = "3 tokens in 2 chunks, keeping the first 1 and the last 1";
    assert_mentions(&printed.stdout, &["backend gpu, kernel ", fed, "mean entropy", "3 queries"]);
    // The rows see 1, 2 and 2 keys, and the second head's last is the mean of 4 and 6.
    let mean_entropy = 2.0 * 2f64.ln() / 3.0;
    assert!((printed.number("1", 0) - mean_entropy).abs() < 1e-3, "{}", printed.stdout);
    assert_eq!(printed.number("1", 3), 5.0);
}

/// With every `q` and `k` the same unit vector, a score is the cosine of the angle between slots.
#[test]
fn rotation_goes_by_slots_in_the_cache() {
    let unit = (0..5 * FEATURES).map(|index| f64::from(index % FEATURES == 2)).collect::<Vec<_>>();
    let unit = Tensor::f32(&[5, FEATURES], unit);
    let sandbox = holding(counting(&[5]), &[("q", unit.clone()), ("k", unit)]);
    let held: [&[f64]; 5] = [&[1.], &[1., 2.], &[1., 2., 3.], &[1., 3., 4.], &[1., 4., 5.]];
    // Feature 2 is in pair 2 of 8, in pair 1 of 8, in pair 0 of 2, and in none.
    for (flags, frequency) in [
        ("--backend gpu", 0.5),
        ("--backend cpu", 0.5),
        ("--backend reference", 0.5),
        ("--backend reference --rope-adjacent", 0.5f64.sqrt()),
        ("--backend reference --rope-features 4", 1.0),
        ("--backend reference --rope-features 2", 0.0),
    ] {
        let out = held.map(|values| {
            let weight = |back: usize| (back as f64 * frequency).cos().exp();
            let weighted = values.iter().rev().enumerate().map(|(back, v)| weight(back) * v);
            weighted.sum::<f64>() / (0..values.len()).map(weight).sum::<f64>()
        });
        let options = "--window 2 --keep-first 1 --scale 1 --rope-theta 16 --out out.npz";
        sandbox.exits(0, &format!("stream in.safetensors {options} {flags}"));
        sandbox.load("out.npz")["out"].assert_is(&[5, 1], &out, 5e-5);
    }
}

#[test]
fn either_tensor_of_lengths_ends_a_sequence_early() {
    let [queries, keys] = ["query_lengths", "key_lengths"].map(|name| (name, lengths(&[3.0, 1.0])));
    for extra in [vec![queries.clone()], vec![keys.clone()], vec![queries, keys]] {
        let sandbox = holding(counting(&[2, 1, 3]), &extra);
        let printed = sandbox.on_gpu("stream in.safetensors --chunk 2 --out out.npz");
        let out = [1.0, 1.5, 2.0, 4.0, 0.0, 0.0];
        sandbox.load("out.npz")["out"].assert_is(&[2, 1, 3, 1], &out, 3e-5);
        assert_mentions(&printed.stdout, &["covers 4 queries"]);
    }
}

#[test]
fn each_chunk_gets_its_own_temperatures() {
    let ones = Tensor::f32(&[3, FEATURES], [1.0; 3 * FEATURES]);
    for (temperature, logits) in [
        (Tensor::f32(&[3], [1.0, 2.0, 8.0]), [4.0, 2.0, 0.5]),
        (Tensor::f32(&[1, 1], [2.0]), [2.0; 3]),
    ] {
        let extra = [("q", ones.clone()), ("k", ones.clone()), ("temperature", temperature)];
        let sandbox = holding(counting(&[3]), &extra);
        let flags = "--chunk 2 --stats max_logit,argmax --backend reference --out out.npz";
        sandbox.exits(0, &format!("stream in.safetensors {flags}"));
        let results = sandbox.load("out.npz");
        results["max_logit"].assert_is(&[3], &logits, 1e-6);
        results["argmax"].assert_is(&[3], &[0.0; 3], 0.0);
    }
}

#[test]
fn a_sink_and_alibi_count_in_every_chunk() {
    let extra = [("sink", Tensor::f32(&[1], [0.0])), ("alibi", Tensor::f32(&[1], [2f64.ln()]))];
    let sandbox = holding(counting(&[3]), &extra);
    sandbox
        .exits(0, "stream in.safetensors --window 1 --keep-first 1 --backend reference -o o.npz");
    // The kept token is always one slot back, so the weights are 1/2, 1 and the sink's 1.
    sandbox.load("o.npz")["out"].assert_is(&[3, 1], &[0.5, 1.0, 1.4], 1e-6);
}

#[test]
fn out_keeps_the_layout_and_type_of_the_input() {
    let in_f16 = |(name, tensor)| (name, Tensor { dtype: Dtype::F16, ..tensor });
    let sandbox = holding(counting(&[3, 2]).into_iter().map(in_f16).collect(), &[]);
    sandbox.exits(0, "stream in.safetensors --layout bnhd --backend reference --out out.npz");
    let results = sandbox.load("out.npz");
    results["out"].assert_is(&[3, 2, 1], &[1.0, 2.0, 2.0, 3.0, 3.0, 4.0], 0.0);
    assert_eq!((results["out"].dtype, &results["entropy"].shape[..]), (Dtype::F16, &[2, 3][..]));
}

#[test]
fn no_tokens_give_empty_results() {
    let results = holding(counting(&[2, 0]), &[]).results("stream in.safetensors --window 4");
    results["out"].assert_is(&[2, 0, 1], &[], 0.0);
    results["entropy"].assert_is(&[2, 0], &[], 0.0);
}

#[test]
fn a_capture_gives_defaults_and_a_note_on_rotation() {
    let sandbox = Sandbox::new();
    sandbox.save_capture("in.safetensors", &counting(&[3]), &[("causal", "true"), ("window", "2")]);
    let printed =
        sandbox.exits(0, "stream in.safetensors --rope-theta 1e4 --backend reference -o o.npz");
    assert_mentions(&printed.stderr, &["metadata: --window 2", "already rotated"]);
    sandbox.load("o.npz")["out"].assert_is(&[3, 1], &[1.0, 1.5, 2.5], 1e-6);
}

#[test]
fn masks_sums_by_key_and_summaries_are_those_of_one_call() {
    let shapes = [("q", 4, 1), ("k", 2, 2), ("v", 2, 3)];
    let qkv = shapes.map(|(name, heads, seed)| (name, Tensor::varied(&[2, heads, 9, 8], seed)));
    let flags = |shape: &[usize], hidden: fn(usize) -> bool| {
        let values = (0..shape.iter().product()).map(|at| f64::from(!hidden(at)));
        Tensor::new(Dtype::BOOL, shape, Vec::from_iter(values))
    };
    let ragged = ["query_lengths", "key_lengths"].map(|name| (name, lengths(&[9.0, 5.0])));
    // The last mask has one column, and hides every key from two queries.
    for (policy, masks) in [
        ("", [("mask", flags(&[9, 9], |at| at % 4 == 3)), ("bias", Tensor::varied(&[4, 1, 9], 4))]),
        (
            "--window 3 --keep-first 1 --softmax1",
            [
                ("mask", flags(&[9, 1], |at| at % 4 == 2)),
                ("bias", Tensor::varied(&[2, 1, 9, 9], 5)),
            ],
        ),
    ] {
        let sandbox = holding(qkv.to_vec(), &[&masks[..], &ragged].concat());
        for stats in ["key_mass,visible_queries,head_summary", "lse"] {
            let line = format!("in.safetensors --causal {policy} --stats {stats}");
            let whole = sandbox.exits(0, &format!("run {line} --backend reference -o run.npz"));
            let expected = sandbox.load("run.npz");
            for how in ["--backend reference", "--backend cpu --chunk 4"] {
                let printed = sandbox.exits(0, &format!("stream {line} {how} -o stream.npz"));
                let results = sandbox.load("stream.npz");
                assert!(results.keys().eq(expected.keys()), "{:?}", results.keys());
                for (name, tensor) in &expected {
                    results[name].assert_is(&tensor.shape, &tensor.values, 2e-5);
                }
                assert_eq!(printed.row("Each"), whole.row("Each"));
                assert_eq!(printed.row("head"), whole.row("head"));
            }
        }
    }
}

#[test]
fn kept_tokens_that_are_left_padding_get_a_note() {
    let sandbox =
        holding(counting(&[3]), &[("mask", Tensor::new(Dtype::BOOL, &[3], [0., 1., 1.]))]);
    let line = "stream in.safetensors --window 1";
    assert_eq!(sandbox.on_cpu(1, line).stderr, "");
    assert_mentions(
        &sandbox.on_cpu(1, &format!("{line} --keep-first 1")).stderr,
        &["left padding"],
    );
}

/// The second token has a score of ln 8, and all others 0.
#[test]
fn the_heaviest_older_token_stays_in_chunks_of_any_size() {
    let tokens = 600;
    let column =
        |value: fn(usize) -> f64| Tensor::f32(&[tokens, 1], Vec::from_iter((0..tokens).map(value)));
    let (q, k) = (column(|_| 1.0), column(|at| if at == 1 { 8f64.ln() } else { 0.0 }));
    let sandbox = holding(counting(&[tokens]), &[("q", q), ("k", k)]);
    // The first token has drawn 1 + 1/9 by the time that the second has drawn 8/9, so in chunks of 1
    // the second goes at once. A chunk sees all of itself, so in a longer one the second wins.
    for (chunk, last_out) in [(1, (1.0 + 600.0) / 2.0), (599, (8.0 * 2.0 + 600.0) / 9.0)] {
        let flags = format!("--window 1 --keep-heavy 1 --chunk {chunk} --stats key_mass -o o.npz");
        let printed = sandbox.on_cpu(1, &format!("stream in.safetensors {flags}"));
        assert_mentions(&printed.stdout, &["keeping the heaviest 1 and the last 1"]);
        let results = sandbox.load("o.npz");
        results["out"].part(0, 599..600).assert_is(&[1, 1], &[last_out], 1e-3);
        assert_eq!(results["key_mass"].shape, [tokens]);
        assert_near(results["key_mass"].values.iter().sum(), 600.0, 1e-2);
    }
}

#[test]
fn each_cache_type_takes_its_bytes_and_loses_no_more_than_its_bits() {
    let varied = |seed, dtype| Tensor { dtype, ..Tensor::varied(&[2, 6, 64], seed) };
    let qkv = vec![("q", varied(1, Dtype::F32)), ("k", varied(2, Dtype::F16))];
    let line = "in.safetensors --causal -o o.npz";
    for (of_values, flags, stored, bytes, tolerance) in [
        (Dtype::F16, "", "f16", 512, 1e-5),
        (Dtype::BF16, "", "f32", 1024, 1e-5),
        (Dtype::F16, "--cache-type BF16", "bf16", 512, 1e-5),
        (Dtype::F16, "--cache-type q8", "q8", 272, 0.01),
        (Dtype::F16, "--cache-type q4", "q4", 160, 0.15),
    ] {
        let sandbox = holding(qkv.clone(), &[("v", varied(3, of_values))]);
        sandbox.exits(0, &format!("run {line} --backend reference"));
        let expected = sandbox.load("o.npz").remove("out").unwrap();
        let printed = sandbox.on_cpu(1, &format!("stream {line} {flags}"));
        assert_mentions(&printed.stdout, &[&format!("cache: {stored}, {bytes} bytes a token\n")]);
        sandbox.load("o.npz")["out"].assert_is(&expected.shape, &expected.values, tolerance);
    }
}

#[test]
fn options_that_cannot_apply_are_refused() {
    let sandbox = holding(counting(&[3]), &[]);
    for (flags, phrase) in [
        ("--lookahead 1", "--lookahead cannot"),
        ("--query-offset 0", "--query-offset cannot"),
        ("--target-entropy 1", "--target-entropy cannot"),
        ("--stats entropy,weights", "--stats weights cannot"),
        ("--keep-heavy 1", "needs --window"),
        ("--cache-type q2", "q8, q4"),
        ("--chunk 0", "--chunk"),
        ("--window 0", "window"),
        ("--rope-adjacent", "--rope-theta"),
        ("--rope-theta -1", "above 0"),
        ("--rope-theta 10 --rope-features 3", "even"),
    ] {
        sandbox.refuses(&format!("stream in.safetensors --backend reference {flags}"), &[phrase]);
    }
}

#[test]
fn tensors_that_cannot_apply_are_refused() {
    let line = "stream in.safetensors --backend reference";
    for (extra, phrase) in [
        (vec![("mask", Tensor::new(Dtype::BOOL, &[4], [1.0; 4]))], "1 or 3 columns"),
        (vec![("bias", Tensor::f32(&[2], [0.0; 2]))], "1 or 3 columns"),
        (vec![("bias", Tensor::f32(&[4, 3], [0.0; 12]))], "1 or 3 rows"),
        (vec![("query_starts", lengths(&[0.0, 3.0]))], "no `query_starts`"),
        (vec![("page_table", lengths(&[0.0]))], "no `page_table`"),
        (vec![("v", Tensor::new(Dtype::I8, &[3, 1], [0.0; 3]))], "--cache-type q8"),
        (vec![counting(&[2]).remove(0)], "`k` has 3 tokens and `q` has 2"),
        (vec![("q", Tensor::f32(&[3], [0.0; 3]))], "[N, D]"),
        (vec![("temperature", Tensor::f32(&[4], [1.0; 4]))], "`temperature`"),
        (vec![("temperature", Tensor::f32(&[3], [1.0, 1.0, 0.0]))], "tokens 2..3"),
        (vec![("key_lengths", lengths(&[4.0]))], "from 0 to 3"),
        (vec![("key_lengths", lengths(&[1.0, 1.0]))], "one value per sequence"),
        (vec![("key_lengths", lengths(&[1.0])), ("query_lengths", lengths(&[2.0]))], "differ"),
    ] {
        holding(counting(&[3]), &extra).refuses(line, &[phrase]);
    }
    holding(counting(&[3])[..2].to_vec(), &[]).refuses(line, &["no `v`"]);
}
