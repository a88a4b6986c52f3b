//! A GPT with learned positions or a learned relative bias, and a norm before each sublayer.

use crate::flags::Flags;
use crate::task::{LENGTH, VOCABULARY};
use attnscope_burn::{
    LearnedTokens, LearnedTokensConfig, MhaInput, MultiHeadAttention, MultiHeadAttentionConfig,
    Projection, Result, SigmaReparamLinearConfig, Summaries,
};
use burn::module::{Initializer, Param};
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig, RmsNorm, RmsNormConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;

pub const LAYERS: usize = 2;
pub const HEADS: usize = 2;
/// Of the MLP too. Burn tunes each shape of matrix product apart, so every weight has one shape.
const WIDTH: usize = 32;
const DOCUMENTS_IN_A_ROW: usize = 4;
/// Half of them are for the exact distances.
const BUCKETS: usize = 16;

#[derive(Module, Debug)]
pub struct Gpt {
    tokens: Embedding,
    positions: Option<Param<Tensor<3>>>,
    packs_documents: bool,
    sink_token: Option<LearnedTokens>,
    blocks: Vec<Block>,
    norm: RmsNorm,
    output: Linear,
}

impl Gpt {
    pub fn new(flags: &Flags, device: &Device) -> Result<Self> {
        let normal = Initializer::Normal { mean: 0.0, std: 1.0 };
        let sink_token = LearnedTokensConfig::new(1, WIDTH).with_initializer(normal.clone());
        Ok(Self {
            tokens: EmbeddingConfig::new(VOCABULARY, WIDTH).init(device),
            positions: (!flags.relative_bias).then(|| normal.init([1, LENGTH, WIDTH], device)),
            packs_documents: flags.documents,
            sink_token: flags.sink_token.then(|| sink_token.init(device)).transpose()?,
            blocks: (0..LAYERS).map(|_| Block::new(flags, device)).collect::<Result<_>>()?,
            norm: RmsNormConfig::new(WIDTH).init(device),
            output: LinearConfig::new(WIDTH, VOCABULARY).with_bias(false).init(device),
        })
    }

    /// The logits, `[sequences, LENGTH, VOCABULARY]`, and the summaries of each layer's heads.
    pub fn forward(&self, tokens: Tensor<2, Int>) -> Result<(Tensor<3>, Vec<Summaries>)> {
        let (sequences, device) = (tokens.dims()[0], tokens.device());
        let mut x = self.tokens.forward(tokens);
        if let Some(positions) = &self.positions {
            x = x + positions.val();
        }
        let mut documents = None;
        if self.packs_documents {
            let row = DOCUMENTS_IN_A_ROW * LENGTH;
            x = x.reshape([sequences / DOCUMENTS_IN_A_ROW, row, WIDTH]);
            documents = Some((Tensor::arange(0..row as i64, &device) / LENGTH as i32).unsqueeze());
        }
        if let Some(sink_token) = &self.sink_token {
            x = sink_token.prepend(x)?;
        }
        let registers = self.sink_token.as_ref().map_or(0, LearnedTokens::count);
        let mut summaries = Vec::new();
        for block in &self.blocks {
            let (output, heads) = block.forward(x, registers, documents.clone())?;
            x = output;
            summaries.push(heads);
        }
        if let Some(sink_token) = &self.sink_token {
            x = sink_token.strip(x)?;
        }
        let x = x.reshape([sequences, LENGTH, WIDTH]);
        Ok((self.output.forward(self.norm.forward(x)), summaries))
    }
}

#[derive(Module, Debug)]
struct Block {
    attention_norm: RmsNorm,
    attention: MultiHeadAttention,
    mlp_norm: RmsNorm,
    mlp_in: Projection,
    mlp_out: Projection,
}

impl Block {
    fn new(flags: &Flags, device: &Device) -> Result<Self> {
        let attention = MultiHeadAttentionConfig::new(WIDTH, HEADS)
            .with_causal(true)
            .with_softmax_1(flags.softmax1)
            .with_sigma_reparam(flags.sigma_reparam)
            .with_dropout(flags.dropout)
            .with_relative_buckets(flags.relative_bias.then_some(BUCKETS))
            .with_bias(false);
        Ok(Self {
            attention_norm: RmsNormConfig::new(WIDTH).init(device),
            attention: attention.init(device)?,
            mlp_norm: RmsNormConfig::new(WIDTH).init(device),
            mlp_in: projection(flags, device)?,
            mlp_out: projection(flags, device)?,
        })
    }

    fn forward(
        &self,
        x: Tensor<3>,
        registers: usize,
        documents: Option<Tensor<2, Int>>,
    ) -> Result<(Tensor<3>, Summaries)> {
        let input = MhaInput::self_attn(self.attention_norm.forward(x.clone()));
        let input = documents.into_iter().fold(input, MhaInput::documents);
        let attended = self.attention.forward(input.registers(registers).summarize(true))?;
        let x = x + attended.context;
        let hidden = relu(self.mlp_in.forward(self.mlp_norm.forward(x.clone())));
        Ok((x + self.mlp_out.forward(hidden), attended.summaries))
    }
}

fn projection(flags: &Flags, device: &Device) -> Result<Projection> {
    Ok(if flags.sigma_reparam {
        SigmaReparamLinearConfig::new(WIDTH, WIDTH).with_bias(false).init(device)?.into()
    } else {
        LinearConfig::new(WIDTH, WIDTH).with_bias(false).init(device).into()
    })
}
