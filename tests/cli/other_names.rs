//! Inputs under other libraries' names. Scores are 0, so `out` is a mean of the visible values.

use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::Tensor;
use safetensors::Dtype;

const RUN: &str = "run qkv.safetensors --out out.npz";
const COMMANDS: [&str; 4] = ["run", "stream", "report", "validate"];

fn flags(shape: &[usize], values: &[f64]) -> Tensor {
    Tensor::new(Dtype::BOOL, shape, values)
}

/// Two sequences of one head, with these many queries, and values 1, 2 and 3.
fn batch(queries: usize, extra: (&str, Tensor)) -> Sandbox {
    let zeros = |tokens| Tensor::f32(&[2, 1, tokens, 1], vec![0.0; 2 * tokens]);
    let v = Tensor::f32(&[2, 1, 3, 1], [1.0, 2.0, 3.0].repeat(2));
    let sandbox = Sandbox::new();
    sandbox.save("qkv.safetensors", &[("q", zeros(queries)), ("k", zeros(3)), ("v", v), extra]);
    sandbox
}

#[test]
fn a_plain_mask_is_used_and_named() {
    for (name, tensor, read_as) in [
        ("attn_mask", flags(&[3], &[1.0, 1.0, 0.0]), "`mask`"),
        ("Attention_Mask", Tensor::new(Dtype::I64, &[1, 3], [1.0, 1.0, 0.0]), "`mask`"),
        ("attn_mask", Tensor::f32(&[3], [0.0, 0.0, f64::NEG_INFINITY]), "`bias`"),
        ("causal_mask", Tensor::f32(&[1, 1, 1, 3], [0.0, 0.0, -1e4]), "`bias`"),
    ] {
        let sandbox = Sandbox::with_qkv(&[(name, tensor)]);
        let printed = sandbox.on_cpu(1, RUN);
        sandbox.load("out.npz")["out"].assert_is(&[3, 1], &[1.5; 3], 1e-6);
        assert_mentions(&printed.stderr, &[&format!("`{name}` is read as {read_as}")]);
        assert_mentions(&printed.stdout, &[&format!("mask: not causal, with {read_as}\n")]);
        sandbox.on_cpu(1, "stream qkv.safetensors --out out.npz");
        sandbox.load("out.npz")["out"].assert_is(&[3, 1], &[1.0, 1.5, 1.5], 1e-6);

        let printed = sandbox.on_cpu(1, "softmax --values 0,0,0 qkv.safetensors");
        assert_eq!(printed.row("2")[1], "0.0000");
    }
}

#[test]
fn a_mask_with_a_row_for_each_sequence_is_not_read_as_one_for_each_query() {
    let rows = [0.0, 1.0, 1.0, 1.0, 1.0, 0.0];
    for shape in [&[2, 3][..], &[2, 1, 3]] {
        let sandbox = batch(1, ("attention_mask", flags(shape, &rows)));
        sandbox.on_cpu(1, RUN);
        sandbox.load("out.npz")["out"].assert_is(&[2, 1, 1, 1], &[2.5, 1.5], 1e-6);
    }
    batch(2, ("attention_mask", flags(&[2, 3], &rows)))
        .refuses(RUN, &["`attention_mask`", "the sequences or the queries"]);
    let sandbox = batch(2, ("attn_mask", flags(&[2, 3], &rows)));
    sandbox.on_cpu(1, RUN);
    sandbox.load("out.npz")["out"].assert_is(&[2, 1, 2, 1], &[2.5, 1.5, 2.5, 1.5], 1e-6);
}

#[test]
fn an_unclear_input_is_refused_until_it_is_left_out() {
    let future = [0.0, 1.0, 1.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0];
    for (name, tensor, cause) in [
        ("key_padding_mask", flags(&[1, 3], &[0.0, 0.0, 1.0]), "visible in some libraries"),
        ("attn_mask", flags(&[3, 3], &future), "true may mean hidden"),
        ("attention_mask", Tensor::f32(&[3], [1.0, 1.0, 0.0]), "never negative"),
        ("is_causal", flags(&[], &[1.0]), "--causal"),
        ("softmax_scale", Tensor::f32(&[], [1.0]), "--scale"),
        ("cu_seqlens_q", Tensor::new(Dtype::I64, &[2], [0.0, 3.0]), "packed sequences"),
        ("block_table", Tensor::new(Dtype::I64, &[1, 1], [0.0]), "`page_table`"),
        ("mask_pad", flags(&[1, 3], &[0.0, 0.0, 1.0]), "true means visible"),
        ("kv_len", Tensor::new(Dtype::I64, &[1], [2.0]), "`key_lengths`"),
        ("seq_lens", Tensor::new(Dtype::I64, &[1], [2.0]), "`key_lengths`"),
    ] {
        let sandbox = Sandbox::with_qkv(&[(name, tensor)]);
        for command in ["run", "report", "validate"] {
            sandbox.refuses(&format!("{command} qkv.safetensors"), &[name, cause]);
        }
        sandbox.on_cpu(1, &format!("{RUN} --ignore {name}"));
        sandbox.load("out.npz")["out"].assert_is(&[3, 1], &[2.0; 3], 1e-6);
    }
}

#[test]
fn a_flag_answers_a_saved_option() {
    let sandbox = Sandbox::with_qkv(&[("scale", Tensor::f32(&[], [1.0]))]);
    for command in COMMANDS {
        sandbox.refuses(&format!("{command} qkv.safetensors"), &["`scale`", "--scale"]);
        sandbox.on_cpu(1, &format!("{command} qkv.safetensors --scale 1"));
    }
}

#[test]
fn a_mask_and_an_additive_one_combine_but_two_of_a_kind_do_not() {
    let (mask, bias) = (flags(&[3], &[0.0, 1.0, 1.0]), Tensor::f32(&[3], [0.0, 0.0, -1e9]));
    let sandbox = Sandbox::with_qkv(&[("mask", mask.clone()), ("attn_mask", bias.clone())]);
    sandbox.on_cpu(1, RUN);
    sandbox.load("out.npz")["out"].assert_is(&[3, 1], &[2.0; 3], 1e-6);
    for pair in [
        [("mask", mask.clone()), ("attn_mask", mask)],
        [("attn_bias", bias.clone()), ("attn_mask", bias)],
    ] {
        Sandbox::with_qkv(&pair).refuses(RUN, &["`attn_mask`", "keep one"]);
    }
}

#[test]
fn other_libraries_sinks_and_slopes_are_used() {
    let one = |value| Tensor::f32(&[1], [value]);
    let sandbox = Sandbox::with_qkv(&[("s_aux", one(0.0)), ("alibi_slopes", one(100.0))]);
    sandbox.on_cpu(1, RUN);
    // Each query shares its weight between its own key and the sink.
    sandbox.load("out.npz")["out"].assert_is(&[3, 1], &[0.5, 1.0, 1.5], 1e-6);
}

#[test]
fn more_heads_than_tokens_get_a_note_on_the_layout() {
    let (sandbox, x) = (Sandbox::new(), Tensor::f32(&[1, 20, 2, 1], [0.0; 40]));
    sandbox.save("in.npz", &["q", "k", "v"].map(|name| (name, x.clone())));
    for command in COMMANDS {
        let printed = sandbox.on_cpu(1, &format!("{command} in.npz"));
        assert_mentions(&printed.stderr, &["20 heads of 2 tokens", "--layout bnhd"]);
    }
    assert_eq!(sandbox.on_cpu(1, "run in.npz --layout bnhd").stderr, "");
}
