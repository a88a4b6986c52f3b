//! The backward pass, in one call on the host and as a plan of its own on a device.

use crate::{LN_3, assert_near};
use attnscope::ndarray::array;
use attnscope::{Attention, Cpu, Gpu, Inputs, Output, Result, Tensor};

/// The keys weigh 1/8 and 3/8, and the sink 1/2, so `out` is 3.5.
fn inputs() -> Inputs<Tensor<'static>> {
    Inputs::new(array![[1.0f32]], array![[0.0], [LN_3]], array![[4.0f32], [8.0]])
        .sink(vec![4f32.ln()])
        .temperature(vec![1.0f32])
}

/// With a `d_out` of 1, each logit's gradient is its weight times `v - out`.
fn check(result: &Output) -> Result<()> {
    assert_near(result.d_q::<f32>()?, &[27.0 / 16.0 * LN_3]);
    assert_near(result.d_k::<f32>()?, &[1.0 / 16.0, 27.0 / 16.0]);
    assert_near(result.d_v::<f32>()?, &[0.125, 0.375]);
    assert_near(result.d_sink()?, &[-1.75]);
    assert_near(result.d_temperature()?, &[-27.0 / 16.0 * LN_3]);
    Ok(())
}

#[test]
fn on_the_host() -> Result<()> {
    let result = Attention::new().run(&Cpu, &inputs().d_out(array![[1.0f32]]))?;
    assert_near(result.out::<f32>()?, &[3.5]);
    check(&result)
}

#[test]
fn of_a_softmax() -> Result<()> {
    let scores = || Inputs::<Tensor>::from_scores(vec![0.0, LN_3]);
    for (inputs, d_scores) in [
        (scores().d_weights(vec![0.0f32, 16.0]), [-3.0, 3.0]),
        (scores().d_entropy(vec![16.0f32]), [3.0 * LN_3, -3.0 * LN_3]),
        (scores().d_lse(vec![1.0f32]), [0.25, 0.75]),
    ] {
        assert_near(Attention::new().run(&Cpu, &inputs)?.d_scores()?, &d_scores);
    }
    Ok(())
}

#[test]
fn on_a_device() -> Result<()> {
    let gpu = Gpu::new()?;
    let inputs = inputs().try_map(|_, tensor| gpu.upload(tensor))?;
    let forward = gpu.plan(&Attention::new().save_for_backward(), &inputs)?;
    let outputs = forward.allocate_outputs()?;
    gpu.submit(&forward.bind(&inputs, &outputs)?)?;

    let inputs = inputs.saved(outputs.saved.unwrap()).d_out(gpu.upload(array![[1.0f32]])?);
    let backward = gpu.plan(&Attention::new(), &inputs)?;
    let gradients = backward.allocate_outputs()?;
    gpu.submit(&backward.bind(&inputs, &gradients)?)?;
    check(&backward.read(&gradients)?)?;

    let written =
        [gradients.d_q, gradients.d_k, gradients.d_v, gradients.d_sink, gradients.d_temperature];
    assert!(written.iter().all(Option::is_some));
    assert!(gradients.out.is_none() && gradients.d_scores.is_none());
    Ok(())
}
