//! Holds every backend to the figures of the `worked_figures` example, all computed with NumPy.

use crate::support::backends::backends;
use crate::support::worked_figures::{experiment::Experiment, topics};

#[track_caller]
fn assert_figures(experiments: Vec<Experiment>, count: usize) {
    assert_eq!(experiments.iter().flat_map(|experiment| &experiment.figures).count(), count);
    for experiment in experiments {
        for (name, backend) in backends(&experiment.attention, &experiment.inputs) {
            let label = format!("{} on {name}", experiment.title);
            let results = experiment.run(&*backend).unwrap_or_else(|e| panic!("{label}: {e}"));
            for (figure, found) in results {
                let (name, expected) = (&figure.name, figure.expected);
                let is_close = (found - expected).abs() <= figure.bound;
                assert!(is_close, "{name} of {label}: {found}, not {expected}");
            }
        }
    }
}

#[test]
fn temperature_takes_a_row_from_one_hot_to_uniform() {
    assert_figures(topics::temperature(), 16);
}

#[test]
fn entropy_of_given_weights_gives_the_effective_width() {
    assert_figures(topics::width(), 6);
}

#[test]
fn the_default_scale_keeps_entropy_steady_as_heads_grow() {
    assert_figures(topics::head_size(), 8);
}

#[test]
fn more_keys_dilute_the_largest_weight() {
    assert_figures(topics::dilution(), 2);
}

#[test]
fn softmax_1_gives_the_sink_one_share_of_weak_scores() {
    assert_figures(topics::softmax_1(), 3);
}

#[test]
fn the_first_keys_draw_half_of_the_weight() {
    assert_figures(topics::sink(), 4);
}

#[test]
fn keeping_the_first_keys_brings_a_window_closer_to_full_attention() {
    assert_figures(topics::eviction(), 2);
}

#[test]
fn yarn_cools_only_longer_contexts() {
    assert_figures(topics::yarn(), 3);
}

#[test]
fn the_sharpest_logits_of_a_given_norm_reach_the_entropy_floor() {
    assert_figures(topics::floor(), 2);
}
