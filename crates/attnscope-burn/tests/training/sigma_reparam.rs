//! The sigma-reparam layer, against nalgebra's SVD.

use crate::common::*;
use attnscope_burn::{SigmaReparamLinear, SigmaReparamLinearConfig};
use burn::module::{Initializer, Module};
use burn::nn::LinearConfig;
use burn::optim::{GradientsParams, SgdConfig};
use burn::tensor::{Device, Tensor, TensorData};
use nalgebra::DMatrix;

const X: [usize; 2] = [5, 16];

fn config() -> SigmaReparamLinearConfig {
    SigmaReparamLinearConfig::new(16, 8).with_gamma(1.5)
}

fn matrix(tensor: &Tensor<2>) -> DMatrix<f64> {
    let [rows, columns] = tensor.dims();
    DMatrix::from_row_slice(rows, columns, &values(tensor).values).cast()
}

fn spectral_norm(tensor: &Tensor<2>) -> f64 {
    matrix(tensor).singular_values().max()
}

fn sigma(layer: &SigmaReparamLinear) -> f64 {
    layer.sigma().into_scalar()
}

#[track_caller]
fn assert_sigma(layer: &SigmaReparamLinear, expected: f64) {
    let found = sigma(layer);
    assert!((found - expected).abs() < 1e-5, "sigma is {found}, not {expected}");
}

fn settled(device: &Device) -> SigmaReparamLinear {
    let mut layer = with_seeded_vectors(config().init(device).unwrap());
    layer.linear = seeded(layer.linear, 0);
    (0..300).for_each(|_| drop(layer.forward(random(X, 0, device))));
    layer
}

/// A layer with singular values 2 and 1, whose u and v are still along (1, 1), and its sigma now
/// and after one iteration. That turns u to (2, 1) and v to (4, 1).
fn stale() -> (SigmaReparamLinear, [f64; 2]) {
    let mut layer = with_seeded_vectors(config().init(&cpu()).unwrap());
    let set = |layer: &mut SigmaReparamLinear, corner: [f32; 4]| {
        let mut weights = vec![0.0; 16 * 8];
        [weights[0], weights[1], weights[8], weights[9]] = corner;
        let weights = Tensor::from_data(TensorData::new(weights, [16, 8]), &cpu());
        layer.linear.weight = layer.linear.weight.clone().map(|_| weights.require_grad());
    };
    set(&mut layer, [1.0; 4]);
    layer.forward(random(X, 0, &cpu()));
    set(&mut layer, [2.0, 0.0, 0.0, 1.0]);
    (layer, [5.0 / 2.0, 17.0 / 5.0].map(f64::sqrt))
}

#[test]
fn sigma_is_the_largest_singular_value() {
    for device in [cpu(), gpu()] {
        let layer = settled(&device);
        assert!((sigma(&layer) / spectral_norm(&layer.linear.weight.val()) - 1.0).abs() < 1e-5);
        assert!((spectral_norm(&layer.weight()) - 1.5).abs() < 1e-4);
    }
}

#[test]
fn a_new_layer_starts_near_gamma() {
    let layer = SigmaReparamLinearConfig::new(64, 64).init(&Device::flex()).unwrap();
    let norm = spectral_norm(&layer.weight());
    // The start is random, and at worst leaves the iteration at one of the next singular values.
    assert!((0.9999..1.2).contains(&norm), "{norm}");
}

#[test]
fn replaced_weights_keep_a_sound_sigma() {
    let mut layer = settled(&cpu());
    // With the stored u and v, this would make sigma negative.
    layer.linear.weight = layer.linear.weight.clone().map(|w| w.neg().detach().require_grad());
    assert!((spectral_norm(&layer.weight()) - 1.5).abs() < 1e-4);

    let other = LinearConfig::new(4, 9).with_initializer(Initializer::Ones).init(&cpu());
    assert!((sigma(&layer.with_linear(other)) - 6.0).abs() < 1e-4);
}

#[test]
fn gradients_flow_through_sigma() {
    let layer = settled(&cpu());
    let x = random(X, 0, &cpu());
    let grads = weighted_sum(layer.forward(x.clone()), 1).backward();

    // Central differences of the same loss, with sigma from the SVD.
    let (x, slopes) = (matrix(&x), matrix(&random([5, 8], 1, &cpu())));
    let loss =
        |w: &DMatrix<f64>, gamma: f64| (&x * w).dot(&slopes) * gamma / w.singular_values().max();
    let w = matrix(&layer.linear.weight.val());
    let found = matrix(&layer.linear.weight.grad(&grads).unwrap());
    for index in 0..w.len() {
        let mut step = DMatrix::zeros(16, 8);
        step[index] = 1e-6;
        let expected = (loss(&(&w + &step), 1.5) - loss(&(&w - &step), 1.5)) / 2e-6;
        assert!((found[index] - expected).abs() < 1e-4, "{}, not {expected}", found[index]);
    }
    let found: f64 = layer.gamma.grad(&grads).unwrap().into_scalar();
    assert!((found - loss(&w, 1.0)).abs() < 1e-4);
}

#[test]
fn a_training_step_is_one_iteration_and_inference_is_none() {
    let (layer, [before, after]) = stale();
    assert_sigma(&layer, before);

    let (valid, frozen) = (layer.valid(), layer.clone().freeze());
    valid.forward(random(X, 0, &Device::flex()));
    frozen.forward(random(X, 0, &cpu()));
    assert_sigma(&valid, before);
    assert_sigma(&frozen, before);

    layer.forward(random(X, 0, &cpu()));
    assert_sigma(&layer, after);
}

#[test]
fn sigma_follows_weights_that_an_optimiser_moves() {
    for device in [cpu(), cpu().gradient_checkpointing()] {
        let mut layer = settled(&device);
        let mut optimiser = SgdConfig::new().init();
        let (x, target) = (random(X, 0, &device), random([5, 8], 1, &device) * 3.0);
        // The same iteration in nalgebra, from the SVD's first vector.
        let mut v =
            matrix(&layer.linear.weight.val()).svd(false, true).v_t.unwrap().row(0).transpose();
        for _ in 0..100 {
            let w = matrix(&layer.linear.weight.val());
            v = w.transpose() * (&w * v).normalize();
            let grads = (layer.forward(x.clone()) - target.clone()).square().mean().backward();
            assert!((sigma(&layer) - v.normalize_mut()).abs() < 1e-4);
            let grads = GradientsParams::from_grads(grads, &layer);
            layer = optimiser.step(0.02, layer, grads);
        }
        assert!(layer.gamma.val().into_scalar::<f32>() > 1.6);
    }
}

#[test]
fn a_folded_layer_gives_the_same_results_and_can_train_on() {
    let layer = settled(&cpu());
    let expected = values(&layer.valid().forward(random(X, 0, &Device::flex())));
    let folded = layer.fold();
    let found = folded.forward(random(X, 0, &cpu()));
    assert_close("output", &values(&found), &expected, 1e-6);
    assert!(folded.weight.grad(&found.sum().backward()).is_some());
}

#[test]
fn weights_of_zero_give_zero_and_recover() {
    let zeros = config().with_initializer(Initializer::Zeros);
    let mut layer = with_seeded_vectors(zeros.init(&cpu()).unwrap());
    assert!(values(&layer.forward(random(X, 0, &cpu()))).values.iter().all(|&y| y == 0.0));
    layer.linear = seeded(layer.linear, 0);
    (0..300).for_each(|_| drop(layer.forward(random(X, 0, &cpu()))));
    assert!((spectral_norm(&layer.weight()) - 1.5).abs() < 1e-4);
}

#[test]
fn a_clone_keeps_its_weights_while_the_original_trains_on() {
    let mut layer = settled(&cpu());
    let kept = layer.clone();
    let mut optimiser = SgdConfig::new().init();
    for _ in 0..20 {
        let grads = weighted_sum(layer.forward(random(X, 0, &cpu())), 1).backward();
        let grads = GradientsParams::from_grads(grads, &layer);
        layer = optimiser.step(0.1, layer, grads);
    }
    let norm = spectral_norm(&kept.weight());
    assert!((norm - 1.5).abs() < 1e-4, "{norm}");
}

#[test]
fn loading_into_a_clone_leaves_the_original_alone() {
    let layer = settled(&cpu());
    let expected = values(&layer.weight());
    let _other = layer.clone().load_record(config().init(&cpu()).unwrap().into_record());
    assert_close("weight", &values(&layer.weight()), &expected, 0.0);
}

#[test]
fn a_fork_on_another_device_iterates_for_the_original() {
    let (layer, [before, after]) = stale();
    let fork = layer.clone().fork(&gpu());
    assert_sigma(&layer, before);

    fork.forward(random(X, 0, &gpu()));
    assert_sigma(&fork, after);
    assert_sigma(&layer, after);

    // A second iteration turns u to (8, 1).
    layer.forward(random(X, 0, &cpu()));
    assert_sigma(&fork, (257f64 / 65.0).sqrt());
}
