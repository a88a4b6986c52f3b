//! Chosen and pooled weights, total variation, and the search for temperatures.

use crate::errors::assert_names;
use crate::support::Owned;
use crate::support::backends::{borrowed_gpu, default_backends};
use crate::support::inputs::{FEATURES, Shape, every_option};
use crate::support::runs::assert_close;
use attnscope::ndarray::{Array2, Array4, ArrayD, Axis, Ix4, array, s};
use attnscope::{Attention, Backend, Inputs, Mask, Measure, Reference, Stats, wgpu};

/// With a device so small that every call here takes several strips.
fn backends() -> Vec<(String, Box<dyn Backend>)> {
    let small = borrowed_gpu(wgpu::Limits {
        max_storage_buffer_binding_size: 64 << 10,
        ..Default::default()
    });
    default_backends().into_iter().chain([("small".into(), Box::new(small) as _)]).collect()
}

fn both_operations() -> [Owned; 2] {
    let shape = Shape::new(131, 203).batch(2).heads(4, 2);
    [shape.every_tensor(), shape.with_every_tensor(shape.scores())]
}

fn weights(attn: &Attention, inputs: &Owned) -> Array4<f64> {
    let output = attn.run(&Reference, inputs).unwrap();
    output.weights().unwrap().mapv(f64::from).into_dimensionality::<Ix4>().unwrap()
}

#[track_caller]
fn assert_measures(
    backends: &[(String, Box<dyn Backend>)],
    inputs: &Owned,
    measure: Measure,
    expected: ArrayD<f64>,
) {
    for (name, backend) in backends {
        let found = every_option().measure(&**backend, inputs, &measure).unwrap();
        assert_close(&format!("{measure:?} on {name}"), &found.into(), &expected, 1e-5);
    }
}

#[test]
fn each_measure_equals_the_same_taken_from_all_the_weights() {
    let backends = backends();
    for inputs in both_operations() {
        let all = weights(&every_option(), &inputs);
        let chosen = all.slice(s![.., 1..4, 17..120, ..]).to_owned().into_dyn();
        assert_measures(
            &backends,
            &inputs,
            Measure::Weights { heads: 1..4, queries: 17..120 },
            chosen,
        );

        for (rows, columns) in [(1, 1), (7, 50), (500, 500)] {
            let (down, across) = (rows.min(131), columns.min(203));
            let picture = Array4::from_shape_fn((2, 4, down, across), |(b, h, r, c)| {
                let cell = all.slice(s![
                    b,
                    h,
                    r * 131 / down..(r + 1) * 131 / down,
                    c * 203 / across..(c + 1) * 203 / across
                ]);
                cell.sum() / cell.nrows() as f64
            });
            assert_measures(
                &backends,
                &inputs,
                Measure::PooledWeights { rows, columns },
                picture.into_dyn(),
            );
        }

        let other = every_option().mask(Mask::causal().window(9)).scale(0.1);
        let difference = &all - &weights(&other, &inputs);
        let variation =
            (difference.abs().sum_axis(Axis(3)) + difference.sum_axis(Axis(3)).abs()) / 2.0;
        assert_measures(&backends, &inputs, Measure::TotalVariation(other), variation.into_dyn());
    }
}

/// Strips then hold the kept keys and a band, and must still give NaN at the keys that they lack.
#[test]
fn narrow_windows_give_the_references_measures_with_nan_rows_and_padding() {
    let (backends, shape) = (backends(), Shape::new(300, 421).batch(2).heads(2, 1));
    let streaming = Mask::causal().window(20).keep_first(3);
    let mut scores = shape.scores().scores.unwrap().into_array::<f32>().unwrap();
    // In a kept key, in the window, and in a hidden key.
    (scores[[0, 0, 250, 1]], scores[[1, 1, 99, 219]], scores[[0, 1, 200, 50]]) =
        (f32::NAN, f32::NAN, f32::NAN);
    let padded = shape.qkv().query_lengths(vec![300, 130]).key_lengths(vec![333, 421]);
    for inputs in [Inputs::from_scores(scores), padded, shape.every_tensor()] {
        for mask in
            [streaming, streaming.query_offset(-150), Mask::none().window(40).query_offset(200)]
        {
            let attn = Attention::new().mask(mask);
            for measure in [
                Measure::PooledWeights { rows: 1, columns: 1 },
                Measure::PooledWeights { rows: 37, columns: 50 },
                Measure::TotalVariation(attn.clone().mask(mask.window(7).keep_first(9))),
            ] {
                let exact = attn.measure(&Reference, &inputs, &measure).unwrap().mapv(f64::from);
                for (name, backend) in &backends {
                    let found = attn.measure(&**backend, &inputs, &measure).unwrap();
                    assert_close(
                        &format!("{mask:?}, {measure:?} on {name}"),
                        &found.into(),
                        &exact,
                        1e-5,
                    );
                }
            }
        }
    }
}

#[test]
fn a_sink_is_an_outcome_and_nan_stays_visible() {
    let inputs = Inputs::from_scores(array![[0.0f32, 0.0, 0.0], [f32::NAN, 0.0, 0.0]]);
    for (name, backend) in default_backends() {
        let measure =
            |measure| Attention::new().measure(&*backend, &inputs, &measure).unwrap().into();
        let variation = measure(Measure::TotalVariation(Attention::new().softmax_1()));
        assert_close(&name, &variation, &array![0.25, f64::NAN].into_dyn(), 1e-6);
        let picture = measure(Measure::PooledWeights { rows: 2, columns: 1 });
        assert_close(&name, &picture, &array![[[[1.0], [f64::NAN]]]].into_dyn(), 1e-6);
    }
}

#[test]
fn solved_temperatures_give_the_keys_the_target_entropy() {
    let backends = backends();
    for (queries, keys) in [(37, 71), (2, 9000)] {
        let shape = Shape::new(queries, keys).batch(2).heads(2, 1);
        for inputs in [shape.qkv(), shape.scores()] {
            for (name, backend) in &backends {
                let solved = Attention::new()
                    .softmax_1()
                    .solve_temperature(&**backend, &inputs, 1.5)
                    .unwrap();
                let there = inputs.clone().temperature(solved.temperature);
                let output =
                    Attention::new().stats(Stats::ENTROPY).run(&Reference, &there).unwrap();
                let target = ArrayD::from_elem(solved.entropy.shape(), 1.5);
                assert_close(name, &output.get("entropy").unwrap(), &target, 1e-3 / 1.5);
                assert_eq!(solved.unreached, 0, "{name}");
            }
        }
    }
}

#[test]
fn rows_that_cannot_reach_the_target_get_an_end_of_the_range_and_are_counted() {
    let hidden = f32::NEG_INFINITY;
    // Too few keys, a tie that no cooling breaks, a reachable row, and padding.
    let scores: Array2<f32> =
        array![[0.0, hidden, hidden], [1.0, 1.0, 0.0], [2.0, 1.0, 0.0], [0.0; 3]];
    let inputs = Inputs::from_scores(scores).query_lengths(vec![3]);
    for (name, backend) in default_backends() {
        let solved = Attention::new().solve_temperature(&*backend, &inputs, 0.5).unwrap();
        assert_eq!(solved.unreached, 2, "{name}");
        assert!(
            (solved.temperature[0] - 1e4).abs() < 1e-2
                && (solved.temperature[1] - 1e-4).abs() < 1e-10,
            "{name}: {solved:?}"
        );
    }
}

/// Rows whose entropy is a staircase in the temperature, at every scale that the range can reach.
fn hard_rows() -> Array2<f32> {
    let mut random = fastrand::Rng::with_seed(7);
    let mut scores = Array2::from_elem((600, 300), f32::NEG_INFINITY);
    for mut row in scores.rows_mut() {
        let (mut key, mut logit) = (0, 0.0);
        for _ in 0..random.usize(1..6) {
            let count = [1, 1, 2, 3, 50][random.usize(..5)];
            row.slice_mut(s![key..key + count]).fill(logit);
            (key, logit) = (key + count, logit - 10f32.powf(12.0 * random.f32() - 6.0));
        }
    }
    scores[[0, 0]] = f32::NAN;
    scores.row_mut(1).slice_mut(s![..2]).assign(&array![3e37, -3e37]);
    scores
}

#[test]
fn hard_rows_reach_the_target_or_the_nearest_end_and_repeat_exactly() {
    let (attn, inputs) = (Attention::new().stats(Stats::ENTROPY), Inputs::from_scores(hard_rows()));
    let entropy_at = |temperature: ArrayD<f32>| {
        let output = attn.run(&Reference, &inputs.clone().temperature(temperature)).unwrap();
        output.entropy().unwrap().to_owned()
    };
    let [least, most] = [1e-4, 1e4].map(|end| entropy_at(ArrayD::from_elem(&[600][..], end)));
    for (name, backend) in default_backends() {
        for target in [0.0, 0.002, 0.4, 0.69, 0.7, 1.1, 2.5, 3.9, 4.62, 9.0] {
            let solve = || attn.solve_temperature(&*backend, &inputs, target).unwrap();
            let solved = solve();
            assert_eq!(solved.temperature, solve().temperature, "{name}");
            let (exact, mut unreached) = (entropy_at(solved.temperature.clone()), 1);
            assert!(solved.entropy[0].is_nan(), "{name}");
            for row in 1..600 {
                let (found, label) =
                    (solved.temperature[row], format!("{name}, {target}, row {row}"));
                let nearest = target.clamp(least[row].min(most[row]), most[row]);
                assert!((exact[row] - nearest).abs() <= 1e-3, "{label}: {}", exact[row]);
                assert!((exact[row] - solved.entropy[row]).abs() <= 1e-4, "{label}");
                if (nearest - target).abs() > 1e-3 {
                    let end = if nearest < target { 1e4 } else { 1e-4 };
                    assert!((found / end - 1.0).abs() < 1e-6, "{label}: {found}");
                    unreached += 1;
                }
            }
            assert_eq!(solved.unreached, unreached, "{name}, {target}");
        }
    }
}

#[test]
fn empty_inputs_give_empty_or_zero_results() {
    for (name, backend) in default_backends() {
        let (some, none) = (Array2::<f32>::ones((3, FEATURES)), Array2::<f32>::ones((0, FEATURES)));
        for (q, k) in [(&some, &none), (&none, &some)] {
            let (attn, inputs) = (Attention::new(), Inputs::from_qk(q, k));
            let measure = |measure| attn.measure(&*backend, &inputs, &measure).unwrap();
            assert!(measure(Measure::PooledWeights { rows: 2, columns: 2 }).is_empty(), "{name}");
            assert_eq!(
                measure(Measure::TotalVariation(attn.clone())),
                ArrayD::<f32>::zeros(&[q.nrows()][..]),
                "{name}"
            );
            assert_eq!(
                attn.solve_temperature(&*backend, &inputs, 1.0).unwrap().unreached,
                0,
                "{name}"
            );
        }
    }
}

#[test]
fn bad_arguments_are_named() {
    let (attn, inputs) = (Attention::new(), Shape::new(3, 5).qkv());
    let error = |measure| attn.measure(&Reference, &inputs, &measure).unwrap_err();
    assert_names(&error(Measure::Weights { heads: 0..2, queries: 0..1 }), "heads", "0..2");
    assert_names(&error(Measure::PooledWeights { rows: 0, columns: 1 }), "rows", "0");
    assert_names(
        &error(Measure::TotalVariation(Attention::new().temperature(0.0))),
        "temperature",
        "0",
    );
    assert_names(
        &attn.solve_temperature(&Reference, &inputs, -1.0).unwrap_err(),
        "target_entropy",
        "-1",
    );
    assert_names(
        &attn.temperature(2.0).solve_temperature(&Reference, &inputs, 1.0).unwrap_err(),
        "temperature",
        "",
    );
}
