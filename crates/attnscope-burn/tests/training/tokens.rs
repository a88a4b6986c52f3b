//! Register tokens through a model of two layers.

use crate::common::*;
use crate::mha::{X, config, padding, plain_layer, train};
use attnscope_burn::{
    LearnedTokens, LearnedTokensConfig, MhaInput, MultiHeadAttention, MultiHeadAttentionConfig,
};
use burn::module::Module;
use burn::nn::attention::generate_autoregressive_mask;
use burn::tensor::{Device, Tensor};

const REGISTERS: usize = 2;
const N: usize = X[1] - REGISTERS;
const SHAPE: [usize; 3] = [2, N, 16];

#[derive(Module, Debug)]
struct Model {
    registers: LearnedTokens,
    layers: Vec<MultiHeadAttention>,
}

impl Model {
    fn new(config: &MultiHeadAttentionConfig, device: &Device) -> Self {
        let registers = LearnedTokensConfig::new(REGISTERS, 16).init(device).unwrap();
        Self { registers, layers: (0..2).map(|_| config.init(device).unwrap()).collect() }
    }

    fn forward(&self, x: Tensor<3>, masks: impl Fn(MhaInput) -> MhaInput) -> Tensor<3> {
        let mut x = self.registers.prepend(x).unwrap();
        for layer in &self.layers {
            let input = MhaInput::self_attn(x).registers(self.registers.count());
            x = layer.forward(masks(input)).unwrap().context;
        }
        self.registers.strip(x).unwrap()
    }
}

/// `is_hidden` gets the sequence, query and key, with the registers counted.
fn check(
    config: MultiHeadAttentionConfig,
    masks: impl Fn(MhaInput) -> MhaInput,
    is_hidden: impl Fn(usize, usize, usize) -> bool,
) {
    let found =
        train(Model::new(&config, &gpu()), SHAPE, |model, x| vec![model.forward(x, &masks)]);
    let expected = train(Model::new(&config, &cpu()), SHAPE, |model, x| {
        let registers = model.registers.tokens.val().unsqueeze::<3>().repeat_dim(0, 2);
        let mut x = Tensor::cat(vec![registers, x], 1);
        for layer in &model.layers {
            let hidden = mask([2, 1, X[1], X[1]], &cpu(), |[b, _, i, j]| is_hidden(b, i, j));
            x = plain_layer(layer, x, hidden, None).0;
        }
        vec![x.narrow(1, REGISTERS, N)]
    });
    assert_all_close(&found, &expected, TOLERANCE);
}

#[test]
fn no_window_or_padding_hides_a_register() {
    check(
        config().with_causal(true).with_window(Some(3)),
        |input| input.mask_pad(padding(N, &gpu())),
        |b, i, j| j > i || (j >= REGISTERS && (j + 3 <= i || (b == 1 && j + 4 >= X[1]))),
    );
}

#[test]
fn without_causal_registers_see_every_real_token() {
    check(config(), |input| input.mask_pad(padding(N, &gpu())), |b, _, j| b == 1 && j + 4 >= X[1]);
}

#[test]
fn later_tokens_do_not_leak_through_registers() {
    // Of the real tokens only the first is seen by all, so the registers see only that one.
    check(
        config(),
        |input| input.mask_attn(generate_autoregressive_mask(2, N, &gpu())),
        |_, i, j| j > i.max(REGISTERS),
    );
}
