//! Programs against the released API, and the files that the release stored in `released/`.
//! Later changes must keep them compiling and passing untouched, so they use nothing of `common`.

use attnscope_burn::attnscope::{Attention, Mask};
use attnscope_burn::{
    AttentionInput, AttentionOutput, Error, LearnedTokens, LearnedTokensConfig, MhaInput,
    MhaOutput, MultiHeadAttention, MultiHeadAttentionConfig, Projection, SigmaReparamLinear,
    SigmaReparamLinearConfig, Summaries, attention,
};
use burn::config::Config;
use burn::module::{Initializer, Module};
use burn::tensor::wgpu::{WgpuOptions, WgpuSetup};
use burn::tensor::{Bool, Device, Int, Tensor, TensorData};
use std::path::{Path, PathBuf};

type Outcome = Result<(), Box<dyn std::error::Error>>;

fn floats<const D: usize>(values: &[f32], shape: [usize; D], device: &Device) -> Tensor<D> {
    Tensor::from_data(TensorData::new(values.to_vec(), shape), device)
}

#[track_caller]
fn assert_near<const D: usize>(found: &Tensor<D>, expected: &[f32]) {
    let found = found.try_to_vec_as::<f32>().unwrap();
    let all_near = found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4);
    assert!(found.len() == expected.len() && all_near, "{found:?}, not {expected:?}");
}

#[test]
fn the_function() -> Outcome {
    let device = attnscope_burn::device()?.autodiff();
    assert!(!attnscope_burn::gpu(&device)?.info().name.is_empty());
    let q = floats(&[1.0], [1, 1, 1, 1], &device);
    let k = floats(&[0.0, 3f32.ln(), 9.0], [1, 1, 3, 1], &device);
    let v = floats(&[4.0, 8.0, 9.0], [1, 1, 3, 1], &device).require_grad();
    let sink = floats(&[4f32.ln()], [1], &device).require_grad();
    let hidden = TensorData::new(vec![false, false, true], [1, 1, 1, 3]);
    let length =
        |tokens: i32| Tensor::<1, Int>::from_data(TensorData::new(vec![tokens], [1]), &device);

    let input = AttentionInput::new(q, k, v.clone())
        .mask(Tensor::<4, Bool>::from_data(hidden, &device))
        .sink(sink.clone())
        .bias(floats(&[0.0], [1, 1, 1, 1], &device))
        .alibi(floats(&[0.0], [1], &device))
        .temperature(floats(&[1.0], [1, 1, 1], &device))
        .key_lengths(length(3))
        .query_lengths(length(1))
        .summarize(true);
    let AttentionOutput { out, entropy, lse, summaries, .. } =
        attention(&Attention::new().mask(Mask::causal()), input)?;

    // The visible keys weigh 1/8 and 3/8, and the sink 1/2.
    assert_near(&out, &[3.5]);
    assert_near(&entropy, &[2.0 * 2f32.ln() - 0.375 * 3f32.ln()]);
    assert_near(&lse, &[8f32.ln()]);
    assert!((summaries.read()?[0].sink_mass - 0.5).abs() < 1e-4);
    let gradients = out.sum().backward();
    assert_near(&v.grad(&gradients).unwrap(), &[0.125, 0.375, 0.0]);
    assert_near(&sink.grad(&gradients).unwrap(), &[-1.75]);
    Ok(())
}

#[test]
fn the_layers() -> Outcome {
    let device = attnscope_burn::device()?;
    let registers = LearnedTokensConfig::new(1, 16).init(&device)?;
    // With weights of 0, each query spreads evenly over the keys that it sees and the sink.
    let config = MultiHeadAttentionConfig::new(16, 2).with_initializer(Initializer::Zeros);
    let layer = config.with_causal(true).with_softmax_1(true).init(&device)?.fold();
    assert!(matches!(layer.query, Projection::Plain(_)) && layer.sink_tokens.is_none());

    let x = registers.prepend(Tensor::zeros([1, 2, 16], &device))?;
    let input = MhaInput::new(x.clone(), x.clone(), x)
        .mask_pad(Tensor::from_data(TensorData::new(vec![false, true], [1, 2]), &device))
        .mask_attn(Tensor::from_data(TensorData::new(vec![false; 4], [1, 2, 2]), &device))
        .registers(registers.count());
    let MhaOutput { context, entropy, lse, summaries, .. } =
        layer.forward(input.summarize(false))?;
    for statistic in [entropy, lse] {
        assert_near(&statistic, &[2.0, 3.0, 3.0, 2.0, 3.0, 3.0].map(f32::ln));
    }
    assert_near(&registers.strip(context)?, &[0.0; 32]);
    assert!(matches!(summaries.read(), Err(Error::Argument { name: "summaries", .. })));
    Ok(())
}

#[test]
fn sigma_reparam() -> Outcome {
    let config = SigmaReparamLinearConfig::new(2, 2).with_bias(false).with_gamma(3.0);
    let layer = config.with_initializer(Initializer::Ones).init(&Device::flex())?;
    let layer = layer.clone().with_linear(layer.linear);
    assert_near(&layer.sigma(), &[2.0]);
    assert_near(&layer.gamma.val(), &[3.0]);
    assert_near(&layer.weight(), &[1.5; 4]);
    let x = floats(&[1.0, 3.0], [1, 2], &Device::flex());
    assert_near(&layer.forward(x.clone()), &[6.0, 6.0]);
    assert_near(&layer.fold().forward(x), &[6.0, 6.0]);
    Ok(())
}

#[test]
fn projections() -> attnscope_burn::Result<()> {
    let config = SigmaReparamLinearConfig::new(2, 1).with_initializer(Initializer::Ones);
    let learned = Projection::from(config.with_bias(false).init(&Device::flex())?);
    assert!(matches!(learned, Projection::SigmaReparam(_)));
    for layer in [learned.clone(), Projection::from(learned.fold())] {
        assert_near(&layer.forward(floats(&[1.0, 1.0], [1, 2], &Device::flex())), &[2f32.sqrt()]);
    }
    Ok(())
}

#[test]
fn devices_and_errors() {
    let _: fn(WgpuOptions) -> Result<Device, Error> = attnscope_burn::device_with;
    let _: fn(WgpuSetup) -> Result<Device, Error> = attnscope_burn::device_from_setup;
    let names_a_device = match attnscope_burn::gpu(&Device::flex()).unwrap_err() {
        Error::ForeignDevice { device, .. } => !device.is_empty(),
        Error::Open { reason, .. } | Error::Read { reason, .. } => panic!("{reason}"),
        Error::Core(error) => panic!("{error}"),
        _ => false,
    };
    assert!(names_a_device);
}

const _: () = {
    const fn is_shared<T: Clone + std::fmt::Debug + Send + Sync>() {}
    is_shared::<(AttentionInput, AttentionOutput, MhaInput, MhaOutput, Summaries, Error)>();
    is_shared::<(MultiHeadAttention, LearnedTokens, SigmaReparamLinear, Projection)>();
};

/// Every kind of module, with every kind of parameter.
#[derive(Module, Debug)]
struct Model {
    registers: LearnedTokens,
    attention: MultiHeadAttention,
    head: SigmaReparamLinear,
}

impl Model {
    /// With new random weights.
    fn from_stored_configs(device: &Device) -> Result<Self, Box<dyn std::error::Error>> {
        Ok(Self {
            registers: LearnedTokensConfig::load(stored("registers.json"))?.init(device)?,
            attention: MultiHeadAttentionConfig::load(stored("attention.json"))?.init(device)?,
            head: SigmaReparamLinearConfig::load(stored("head.json"))?.init(device)?,
        })
    }

    fn run(&self, device: &Device) -> Result<Tensor<3>, Error> {
        let values: Vec<_> = (0..64u8).map(|index| 4.0 * f32::from(index).sin()).collect();
        let x = self.registers.prepend(floats(&values, [1, 4, 16], device))?;
        let context = self.attention.forward(MhaInput::self_attn(x).registers(1))?.context;
        Ok(self.head.forward(self.registers.strip(context)?))
    }
}

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/training/released").join(name)
}

/// The stored sinks and temperatures are random, since a record that lost zeros would do as well.
#[test]
fn a_stored_model_gives_what_it_gave_then() -> Outcome {
    let device = attnscope_burn::device()?;
    let model = Model::from_stored_configs(&device)?.try_load_file(stored("model.bpk"))?;
    let then: Vec<f32> = serde_json::from_slice(&std::fs::read(stored("output.json"))?)?;
    assert_near(&model.run(&device)?, &then);
    Ok(())
}
