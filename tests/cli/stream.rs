//! `stream`, against results that are worked out here.

use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::Tensor;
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
fn options_that_cannot_apply_are_refused() {
    let sandbox = holding(counting(&[3]), &[]);
    for (flags, phrase) in [
        ("--lookahead 1", "--lookahead cannot"),
        ("--query-offset 0", "--query-offset cannot"),
        ("--target-entropy 1", "--target-entropy cannot"),
        ("--stats entropy,key_mass", "--stats key_mass cannot"),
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
        (vec![("mask", Tensor::new(Dtype::BOOL, &[3], [1.0; 3]))], "no `mask`"),
        (vec![("bias", Tensor::f32(&[3], [0.0; 3]))], "no `bias`"),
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
