//! `--dropout`, `--gradients` and `--top`.

use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::Tensor;

#[test]
fn dropout_gives_the_same_out_in_a_run_and_a_stream_and_another_with_another_seed() {
    let sandbox = Sandbox::new();
    let [q, k, v] = [1, 2, 3].map(|seed| Tensor::varied(&[2, 12, 4], seed));
    // A tensor of this name is not dropout's seed.
    sandbox.save("in.npz", &[("q", q), ("k", k), ("v", v), ("seed", Tensor::f32(&[], [1.0]))]);
    let results =
        |line: &str| sandbox.results(&format!("{line} in.npz --causal --dropout 0.5 --top 2"));
    let (run, stream) = (results("run --seed 3"), results("stream --seed 3 --chunk 5"));
    for (name, columns) in [("out", 4), ("top_keys", 2), ("top_weights", 2)] {
        stream[name].assert_is(&[2, 12, columns], &run[name].values, 1e-5);
    }
    assert_ne!(results("run --seed 4")["out"].values, run["out"].values);
    sandbox.refuses("run in.npz --dropout 1", &["dropout", "under 1"]);
    assert_mentions(&sandbox.on_gpu("run in.npz --seed 3").stderr, &["--seed has no effect"]);
}

#[test]
fn gradients_of_a_bias_and_slopes_come_only_if_asked_for() {
    let (bias, alibi) = (Tensor::f32(&[3], [0.0; 3]), Tensor::f32(&[1], [0.0]));
    let sandbox =
        Sandbox::with_qkv(&[("bias", bias), ("alibi", alibi), ("d_lse", Tensor::f32(&[], [1.0]))]);
    assert!(!sandbox.results("run qkv.safetensors --causal").contains_key("d_bias"));
    // Attention is even, so each key gets its mass, and the slope loses each row's mean distance.
    let results = sandbox.results("run qkv.safetensors --causal --gradients bias,alibi");
    results["d_bias"].assert_is(&[3], &[11.0 / 6.0, 5.0 / 6.0, 1.0 / 3.0], 3e-5);
    results["d_alibi"].assert_is(&[1], &[-1.5], 3e-5);
    let printed = sandbox.on_gpu("validate qkv.safetensors --causal --gradients bias --top 2");
    assert_mentions(&printed.stdout, &["d_bias", "top_keys"]);

    sandbox
        .refuses("run qkv.safetensors --gradients bias --ignore d_lse", &["--gradients", "d_out"]);
    sandbox.refuses("run qkv.safetensors --gradients bias --ignore bias", &["`bias`"]);
    sandbox.refuses("run qkv.safetensors --gradients q", &["bias", "alibi"]);
}

#[test]
fn top_keys_show_in_a_row_and_in_a_table() {
    let printed = Sandbox::new().on_gpu("softmax --values 0,1.0986123,-inf --top 3");
    assert_eq!(printed.row("top_keys"), ["1,", "0,", "none"]);
    assert_eq!(printed.row("top_weights"), ["0.7500,", "0.2500,", "0.0000"]);

    let printed =
        Sandbox::with_qkv(&[]).on_gpu("run qkv.safetensors --causal --stats none --top 2");
    assert_mentions(
        &printed.stdout,
        &["commonest top key", "0 (100%)", "weight on top keys", "0.8889"],
    );
}
