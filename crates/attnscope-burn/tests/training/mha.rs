//! The multi-head attention layer, against Burn's own and against plain operations.

use crate::common::*;
use crate::plain::Plain;
use attnscope_burn::{MhaInput, MultiHeadAttention, MultiHeadAttentionConfig};
use burn::module::Module;
use burn::nn::attention as burns;
use burn::tensor::{Bool, Device, Tensor};

/// Every layer gets inputs near this shape, since Burn tunes its products for each new size.
pub const X: [usize; 3] = [2, 20, 16];
const N: usize = X[1];

pub fn config() -> MultiHeadAttentionConfig {
    MultiHeadAttentionConfig::new(16, 2)
}

/// The second sequence ends in 4 tokens of padding.
pub fn padding(tokens: usize, device: &Device) -> Tensor<2, Bool> {
    mask([2, tokens], device, |[batch, key]| batch == 1 && key + 4 >= tokens)
}

/// What `layer` computes, from plain operations. Its sink tokens count among the keys of `hidden`.
pub fn plain_layer(
    layer: &MultiHeadAttention,
    x: Tensor<3>,
    hidden: Tensor<4, Bool>,
    softcap: Option<f32>,
) -> (Tensor<3>, Tensor<3>) {
    let shape = x.dims();
    let mut memory = x.clone();
    if let Some(sink) = &layer.sink_tokens {
        memory = Tensor::cat(vec![sink.tokens.val().unsqueeze::<3>().repeat_dim(0, 2), memory], 1);
    }
    let heads = |x: Tensor<3>| {
        let [batch, tokens, features] = x.dims();
        x.reshape([batch, tokens, features / 8, 8]).swap_dims(1, 2)
    };
    let plain = Plain {
        hidden: Some(hidden),
        softcap,
        sink: layer.sink.as_ref().map(|sink| sink.val()),
        temperature: layer.log_temperature.as_ref().map(|log| log.val().exp().reshape([1, 2, 1])),
        ..Plain::default()
    };
    let (out, entropy, _) = plain.attend(
        heads(layer.query.forward(x)),
        heads(layer.key.forward(memory.clone())),
        heads(layer.value.forward(memory)),
    );
    (layer.output.forward(out.swap_dims(1, 2).reshape(shape)), entropy)
}

/// The outputs of `forward`, and the gradients of its input and of every parameter.
pub fn train<M: Module>(
    module: M,
    shape: [usize; 3],
    forward: impl Fn(&M, Tensor<3>) -> Vec<Tensor<3>>,
) -> Vec<(String, Values)> {
    let module = seeded(module, 100);
    let x = random(shape, 0, &module.devices()[0]).autodiff().require_grad();
    let outputs = forward(&module, x.clone());
    let mut found: Vec<_> = outputs.iter().map(|y| ("an output".to_string(), values(y))).collect();
    let grads =
        outputs.into_iter().map(|y| weighted_sum(y, 1)).reduce(|a, b| a + b).unwrap().backward();
    found.push(("the input's gradient".to_string(), values(&x.grad(&grads).unwrap())));
    found.extend(parameter_gradients(&module, &grads));
    found
}

#[test]
fn it_matches_burns_layer_with_the_same_weights() {
    for softmax_1 in [false, true] {
        let layer = config().with_softmax_1(softmax_1).init(&gpu()).unwrap();
        let found = train(layer, X, |layer, x| {
            let device = x.device();
            let input = MhaInput::new(x.clone(), x.clone() * 2.0, -x)
                .mask_pad(padding(N, &device))
                .mask_attn(burns::generate_autoregressive_mask(2, N, &device));
            vec![layer.forward(input).unwrap().context]
        });
        let theirs = burns::MultiHeadAttentionConfig::new(16, 2).with_dropout(0.0);
        let expected = train(theirs.with_quiet_softmax(softmax_1).init(&cpu()), X, |layer, x| {
            let input = burns::MhaInput::new(x.clone(), x.clone() * 2.0, -x)
                .mask_pad(padding(N, &cpu()))
                .mask_attn(burns::generate_autoregressive_mask(2, N, &cpu()));
            vec![layer.forward(input).context]
        });
        assert_all_close(&found, &expected, TOLERANCE);
    }
}

#[test]
fn sinks_and_temperatures_learn_and_no_mask_hides_a_sink_token() {
    let config = config()
        .with_n_kv_heads(Some(1))
        .with_causal(true)
        .with_window(Some(3))
        .with_softcap(Some(2.0))
        .with_learned_sink(true)
        .with_learned_temperature(true)
        .with_sink_tokens(2);
    let found = train(config.init(&gpu()).unwrap(), X, |layer, x| {
        let output = layer.forward(MhaInput::self_attn(x).mask_pad(padding(N, &gpu()))).unwrap();
        vec![output.context, output.entropy]
    });
    let expected = train(config.init(&cpu()).unwrap(), X, |layer, x| {
        let hidden = mask([2, 1, N, 2 + N], &cpu(), |[batch, _, i, key]| {
            key.checked_sub(2).is_some_and(|j| j > i || j + 3 <= i || (batch == 1 && j + 4 >= N))
        });
        let (context, entropy) = plain_layer(layer, x, hidden, Some(2.0));
        vec![context, entropy]
    });
    // Two outputs, the input, four weights and biases, the sinks, temperatures and tokens.
    assert_eq!(found.len(), 14);
    assert_all_close(&found, &expected, TOLERANCE);
}

#[test]
fn summaries_leave_out_padded_queries_on_either_side() {
    let layer = seeded(config().with_causal(true).init(&gpu()).unwrap(), 0);
    let x = random(X, 0, &gpu());
    let on_the_right =
        MhaInput::self_attn(x.clone()).mask_pad(mask([2, N], &gpu(), |[_, key]| key + 4 >= N));
    let moved = Tensor::cat(vec![x.clone().narrow(1, N - 4, 4), x.narrow(1, 0, N - 4)], 1);
    let on_the_left = MhaInput::self_attn(moved).mask_pad(mask([2, N], &gpu(), |[_, key]| key < 4));
    let [right, left] =
        [on_the_right, on_the_left].map(|input| layer.forward(input.summarize(true)).unwrap());
    let entropy = values(&right.entropy).values;
    // Padded queries still attend.
    assert!(entropy[N - 1] > 0.0);

    let [right, left] = [right, left].map(|output| output.summaries.read().unwrap());
    for (head, (right, left)) in right.iter().zip(&left).enumerate() {
        let real = entropy.chunks(N).skip(head).step_by(2).flat_map(|rows| &rows[..N - 4]);
        let mean = real.sum::<f32>() / 32.0;
        assert_eq!((right.queries, left.queries), (32, 32));
        for error in [
            right.mean_entropy - mean,
            left.mean_entropy - mean,
            left.prefix_mass - right.prefix_mass,
        ] {
            assert!(error.abs() <= TOLERANCE, "{right:?} and {left:?}, for a mean of {mean}");
        }
    }
}

#[test]
fn a_new_learned_sink_and_temperature_are_softmax_1() {
    let learned = config().with_learned_sink(true).with_learned_temperature(true);
    let mut layer = learned.init(&gpu()).unwrap();
    let fixed = seeded(config().with_softmax_1(true).init(&gpu()).unwrap(), 0);
    (layer.query, layer.key) = (fixed.query.clone(), fixed.key.clone());
    let [found, expected] = [layer, fixed].map(|layer| {
        let input = MhaInput::self_attn(random(X, 0, &gpu())).mask_pad(padding(N, &gpu()));
        values(&layer.forward(input).unwrap().lse)
    });
    assert_close("lse", &found, &expected, TOLERANCE);
}

#[test]
fn sigma_reparam_projections_train_and_fold() {
    let config = config().with_causal(true).with_sigma_reparam(true);
    let on_cpu = config.init(&cpu()).unwrap();
    let on_gpu = seeded(config.init(&gpu()).unwrap(), 0);
    let found = train(on_gpu.clone(), X, |layer, x| {
        vec![layer.forward(MhaInput::self_attn(x)).unwrap().context]
    });
    let expected = train(on_cpu, X, |layer, x| {
        vec![plain_layer(layer, x, mask([1, 1, N, N], &cpu(), |[_, _, i, j]| j > i), None).0]
    });
    assert_all_close(&found, &expected, TOLERANCE);

    let layer = on_gpu.valid();
    let plain = config.with_sigma_reparam(false).init(&gpu().without_autodiff()).unwrap();
    let folded = plain.load_record(layer.clone().fold().into_record());
    let [found, expected] = [folded, layer].map(|layer| {
        let x = random(X, 0, &gpu().without_autodiff());
        values(&layer.forward(MhaInput::self_attn(x)).unwrap().context)
    });
    assert_close("context", &found, &expected, TOLERANCE);
}
