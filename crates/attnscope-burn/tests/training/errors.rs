//! Bad input gets an error that says what to do.

use crate::common::*;
use attnscope::Attention;
use attnscope_burn::{
    AttentionInput, LearnedTokensConfig, MhaInput, MultiHeadAttentionConfig, Result,
    SigmaReparamLinearConfig, attention,
};
use burn::tensor::{Device, FloatDType, Tensor};

const SHAPE: [usize; 4] = [2, 4, 19, 8];

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &[&str]) {
    let message = result.err().expect("an error").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

fn input(device: &Device) -> AttentionInput {
    let x = random(SHAPE, 0, device);
    AttentionInput::new(x.clone(), x.clone(), x)
}

#[track_caller]
fn assert_call_refused(input: AttentionInput, words: &[&str]) {
    assert_refused(attention(&Attention::new(), input), words);
    gpu().sync().unwrap();
}

#[test]
fn another_backend_is_refused() {
    let words = ["Flex", "attnscope_burn::device()"];
    assert_call_refused(input(&cpu()), &words);
    assert_refused(attnscope_burn::gpu(&cpu()), &words);
    let layer = MultiHeadAttentionConfig::new(16, 2).init(&cpu()).unwrap();
    assert_refused(layer.forward(MhaInput::self_attn(random([2, 5, 16], 0, &cpu()))), &words);
}

#[test]
fn a_wgpu_device_that_was_set_up_without_us_is_refused() {
    let device = Device::wgpu_options().setup(own_setup()).init().unwrap();
    assert_call_refused(input(&device), &["device_from_setup", "before any other use"]);
}

#[test]
fn tensors_that_burn_could_not_combine_are_refused() {
    assert_call_refused(input(&gpu()).sink(random([4], 0, &cpu())), &["`sink`", "to_device"]);
    let sink = random([4], 0, &gpu().gradient_checkpointing());
    assert_call_refused(input(&gpu()).sink(sink), &["`sink`", "checkpointing"]);
}

#[test]
fn a_table_that_does_not_exist_and_a_packed_batch_are_refused() {
    assert_call_refused(input(&gpu()).table(4, random([2], 0, &gpu())), &["table", "0 to 3"]);
    let [x, starts] = [[2, 1, 3, 4], [1, 1, 1, 2]].map(|shape| random(shape, 0, &gpu()));
    let packed =
        AttentionInput::new(x.clone(), x.clone(), x).query_starts(starts.int().reshape([2]));
    assert_call_refused(packed, &["`q`", "a batch of 1"]);
}

#[test]
fn bad_shapes_types_and_options_are_refused() {
    let device = &gpu();
    let x = random(SHAPE, 0, device);
    let with_k = |k| AttentionInput::new(x.clone(), k, x.clone());
    assert_call_refused(with_k(random([2, 4, 19, 6], 0, device)), &["`k`", "head size"]);
    assert_call_refused(with_k(random([2, 3, 19, 8], 0, device)), &["`k`", "divides"]);
    assert_call_refused(with_k(random([2, 4, 18, 8], 0, device)), &["`v`", "length of `k`"]);
    let hidden = mask([1, 1, 19, 18], device, |_| false);
    assert_call_refused(input(device).mask(hidden), &["`mask`", "[2, 4, 19, 19]"]);
    assert_call_refused(input(device).sink(random([3], 0, device)), &["`sink`", "[4]"]);
    assert_refused(attention(&Attention::new().softcap(-1.0), input(device)), &["`softcap`"]);
}

#[test]
fn summaries_must_be_asked_for() {
    let output = attention(&Attention::new(), input(&gpu())).unwrap();
    assert_refused(output.summaries.read(), &["summarize(true)"]);
}

#[test]
fn bad_settings_are_refused() {
    let (device, config) = (&cpu(), MultiHeadAttentionConfig::new);
    for (config, name) in [
        (config(0, 2), "`d_model`"),
        (config(16, 0), "`n_heads`"),
        (config(16, 3), "`n_heads`"),
        (config(1025, 1), "`n_heads`"),
        (config(16, 4).with_n_kv_heads(Some(3)), "`n_kv_heads`"),
        (config(16, 4).with_n_kv_heads(Some(0)), "`n_kv_heads`"),
        (config(16, 2).with_window(Some(0)), "`window`"),
        (config(16, 2).with_softcap(Some(f32::NAN)), "`softcap`"),
        (config(16, 2).with_softmax_1(true).with_learned_sink(true), "`learned_sink`"),
    ] {
        assert_refused(config.init(device), &[name]);
    }
    assert_refused(LearnedTokensConfig::new(0, 16).init(device), &["`count`"]);
    assert_refused(SigmaReparamLinearConfig::new(4, 0).init(device), &["`d_output`"]);
    let config = SigmaReparamLinearConfig::new(4, 4).with_gamma(f64::INFINITY);
    assert_refused(config.init(device), &["`gamma`"]);
}

#[test]
fn a_layer_refuses_bad_input() {
    let device = &gpu();
    let layer = MultiHeadAttentionConfig::new(16, 2).with_causal(true).init(device).unwrap();
    let tokens = |batch, count| random([batch, count, 16], 0, device);
    let x = || MhaInput::self_attn(tokens(2, 5));
    for (input, words) in [
        (MhaInput::self_attn(random([2, 5, 15], 0, device)), ["`query`", "16]"]),
        (MhaInput::self_attn(tokens(2, 5).cast(FloatDType::F16)), ["`query`", "f32"]),
        (MhaInput::self_attn(Tensor::empty([2, 0, 16], device)), ["`query`", "one token"]),
        (MhaInput::new(tokens(2, 5), tokens(1, 5), tokens(1, 5)), ["`key`", "[2, 5, 16]"]),
        (MhaInput::new(tokens(2, 5), tokens(2, 5), tokens(2, 4)), ["`value`", "[2, 5, 16]"]),
        (x().mask_pad(mask([2, 4], device, |_| false)), ["`mask_pad`", "[2, 5]"]),
        (x().mask_pad(mask([2, 5], &cpu(), |_| false)), ["`mask_pad`", "to_device"]),
        (
            x().registers(1).mask_attn(mask([2, 5, 5], device, |_| false)),
            ["[2, 4, 4]", "registers"],
        ),
        (x().registers(5), ["`registers`", "fewer"]),
        (
            MhaInput::new(tokens(2, 9), tokens(2, 5), tokens(2, 5)).registers(2),
            ["`query`", "causal"],
        ),
    ] {
        assert_refused(layer.forward(input), &words);
    }
}

#[test]
fn tokens_refuse_bad_input() {
    let tokens = LearnedTokensConfig::new(3, 16).init(&cpu()).unwrap();
    assert_refused(tokens.prepend(random([2, 5, 8], 0, &cpu())), &["`x`", "16]"]);
    assert_refused(tokens.strip(random([2, 3, 16], 0, &cpu())), &["3 tokens", "prepend"]);
}
