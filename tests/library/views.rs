//! A view gives the results of a packed copy of its elements.

use crate::support::inputs::{FEATURES, Shape, WITH_WEIGHTS, every_option, normal, weights};
use crate::support::runs::run_everywhere;
use attnscope::ndarray::{ArrayD, arr0, s};
use attnscope::{Attention, Expected, Inputs, Tensor};

#[track_caller]
fn assert_as_if_packed(attn: &Attention, views: &Inputs<Tensor<'_>>) {
    let packed = views.map(|view| {
        Tensor::from(view.to_f32().as_standard_layout().into_owned()).cast(view.dtype())
    });
    run_everywhere(attn, views).pass(&Expected::strict(attn, &packed).unwrap());
}

fn all_results() -> Attention {
    Attention::new().stats(WITH_WEIGHTS)
}

#[test]
fn tokens_before_heads() {
    let stored = |seed, tokens, heads| {
        Tensor::from(normal(seed, &[2, tokens, heads, FEATURES])).permute(&[0, 2, 1, 3]).unwrap()
    };
    assert_as_if_packed(
        &all_results(),
        &Inputs::new(stored(1, 37, 4), stored(2, 70, 2), stored(3, 70, 2)),
    );
}

#[test]
fn slices_of_one_fused_projection() {
    let fused = normal(1, &[2, 3, 45, 3 * FEATURES + 1]);
    let [q, k, v] =
        [0, 1, 2].map(|n| fused.slice(s![.., .., .., 1 + n * FEATURES..1 + (n + 1) * FEATURES]));
    assert_as_if_packed(&all_results(), &Inputs::new(q, k, v));
}

#[test]
fn stepped_and_transposed_features() {
    let (wide, turned) = (normal(1, &[2, 90, 2 * FEATURES]), normal(2, &[2, FEATURES, 45]));
    let k = turned.view().permuted_axes(&[0, 2, 1][..]);
    let inputs = Inputs::new(wide.slice(s![.., ..;3, ..;2]), k, wide.slice(s![.., 1..;2, 1..;2]));
    assert_as_if_packed(&all_results(), &inputs);
}

#[test]
fn reversed_axes() {
    let x = normal(1, &[2, 3, 45, FEATURES]);
    let (q, k) = (x.slice(s![..;-1, .., ..;-2, ..]), x.slice(s![.., ..;-1, .., ..;-1]));
    assert_as_if_packed(&all_results(), &Inputs::new(q, k, x.slice(s![.., .., ..;-1, ..])));
}

#[test]
fn keys_and_values_repeated_by_broadcasting() {
    let (q, k, v) =
        (normal(1, &[3, 2, 9, FEATURES]), normal(2, &[45, FEATURES]), normal(3, &[2, 45, 1]));
    let full = (3, 2, 45, FEATURES);
    assert_as_if_packed(
        &all_results(),
        &Inputs::new(&q, k.broadcast(full).unwrap(), v.broadcast(full).unwrap()),
    );
}

#[test]
fn views_of_scores_and_weights() {
    let scores = normal(1, &[3, 45, 70]);
    for view in [scores.t(), scores.slice(s![..;-1, 1..;2, ..;-3]).into_dyn()] {
        assert_as_if_packed(&all_results(), &Inputs::from_scores(view));
    }
    let given = weights(2, &[3, 45, 70], 1.0);
    assert_as_if_packed(
        &Attention::new(),
        &Inputs::from_weights(given.slice(s![..;-1, 1..;2, ..;-3])),
    );
}

#[test]
fn masks_biases_and_temperatures_broadcast_as_in_numpy() {
    let (attn, base) = (every_option(), Shape::new(5, 37).batch(2).heads(3, 1).every_tensor());
    let expand =
        |x: &ArrayD<f32>, to: &[usize]| x.broadcast(to).unwrap().as_standard_layout().into_owned();
    let with = |pairs: ArrayD<f32>, rows: ArrayD<f32>| {
        let mask = pairs.mapv(|x| x > -1.0);
        base.clone().mask(mask).bias(pairs).temperature(rows.mapv(|x| 1.0 + x.abs()))
    };
    for (pairs, rows) in [
        (arr0(0.5).into_dyn(), arr0(0.5).into_dyn()),
        (normal(1, &[37]), normal(1, &[5])),
        (normal(2, &[5, 1]), normal(2, &[3, 1])),
        (normal(3, &[3, 1, 37]), normal(3, &[2, 1, 1])),
        (normal(4, &[2, 1, 1, 37]), normal(4, &[2, 1, 5])),
        (normal(5, &[37, 5]).reversed_axes(), normal(5, &[5, 3]).reversed_axes()),
    ] {
        let expanded = with(expand(&pairs, &[2, 3, 5, 37]), expand(&rows, &[2, 3, 5]));
        run_everywhere(&attn, &with(pairs, rows))
            .pass(&Expected::strict(&attn, &expanded).unwrap());
    }
}
