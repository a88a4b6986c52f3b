//! What the collapse monitor reports, on synthetic runs.

use super::{assert_refused, summary};
use attnscope::HeadSummary;
use attnscope::analysis::{CollapseMonitor, CollapseRule};
use fastrand::Rng;

const NONE: [&str; 0] = [];

/// The alerts of one head, each as "step: what".
fn alerts_of(
    rule: CollapseRule,
    steps: impl IntoIterator<Item = u64>,
    mut head: impl FnMut(u64) -> HeadSummary,
) -> Vec<String> {
    let mut monitor = CollapseMonitor::new(rule).unwrap();
    let observe = |step| monitor.observe(step, 0, &[head(step)]).unwrap();
    let lines = steps.into_iter().flat_map(observe).map(|alert| alert.to_string());
    lines.map(|line| line.replace("step ", "").replace(", layer 0, head 0", "")).collect()
}

fn alerts_with(
    rule: CollapseRule,
    steps: impl IntoIterator<Item = u64>,
    mut share: impl FnMut(u64) -> f32,
) -> Vec<String> {
    alerts_of(rule, steps, |step| summary(share(step)))
}

fn with_logit(share: f32, max_logit: f32) -> HeadSummary {
    let mut summary = summary(share);
    summary.max_logit = max_logit;
    summary
}

fn alerts(steps: impl IntoIterator<Item = u64>, share: impl FnMut(u64) -> f32) -> Vec<String> {
    alerts_with(CollapseRule::new(), steps, share)
}

/// From 0.95 to 0.05 in a straight line, starting at step 100.
fn ramp(steps: f32) -> impl Fn(u64) -> f32 {
    move |step| 0.95 - 0.9 * ((step as f32 - 100.0) / steps).clamp(0.0, 1.0)
}

/// Rising steps, up to 40 apart.
fn irregular(end: u64) -> impl Iterator<Item = u64> {
    let mut rng = Rng::with_seed(1);
    (0..end).filter(move |step| step % 40 == 0 || rng.f32() < 0.05)
}

#[test]
fn a_collapse_is_reported_once_and_at_once() {
    assert_eq!(alerts(0..2000, ramp(1.0)), ["101: entropy share fell from 0.95 to 0.05"]);
    assert_eq!(alerts(0..2000, ramp(2.0)).len(), 1);
}

#[test]
fn each_episode_is_reported_but_not_each_flicker() {
    let share = |step| match step {
        100..140 if step % 2 == 0 => 0.0,
        300.. => 0.1,
        _ => 0.8,
    };
    assert_eq!(
        alerts(0..1000, share),
        ["100: entropy share fell from 0.80 to 0.00", "300: entropy share fell from 0.80 to 0.10"]
    );
}

#[test]
fn sharpening_over_several_steps_or_more_is_healthy() {
    for steps in [12.0, 20.0, 30.0, 100.0, 500.0, 10_000.0] {
        assert_eq!(alerts(0..12_000, ramp(steps)), NONE, "a line over {steps} steps");
    }
    for steps in [30.0, 100.0, 500.0] {
        let curve = |step| 0.05 + 0.9 / (1.0 + (8.0 * (step as f32 - 1000.0) / steps).exp());
        assert_eq!(alerts(0..2000, curve), NONE, "an S over {steps} steps");
    }
}

/// From 0.95 to `end` by a constant factor a step, starting at step 100.
fn decay(end: f32, steps: f32) -> impl Fn(u64) -> f32 {
    move |step| 0.95 * (end / 0.95).powf(((step as f32 - 100.0) / steps).clamp(0.0, 1.0))
}

#[test]
fn a_head_saturates_if_it_sharpens_fast_or_without_end() {
    for (end, steps, count) in
        [(0.003, 40.0, 1), (0.003, 200.0, 1), (0.003, 5000.0, 0), (1e-4, 5000.0, 1)]
    {
        let found = alerts(0..6000, decay(end, steps));
        assert_eq!(found.len(), count, "to {end} over {steps} steps: {found:?}");
        assert!(found.iter().all(|alert| alert.contains("saturated")), "{found:?}");
    }
    let patient = CollapseRule::new().growth_steps(5000);
    assert_eq!(alerts_with(patient, 0..6000, decay(0.003, 5000.0)).len(), 1);
}

#[test]
fn a_head_that_starts_sharp_is_not_saturated_whatever_its_logits() {
    let mut rng = Rng::with_seed(3);
    let head = |_| with_logit(0.014 * rng.f32().powi(4), 180_000.0);
    assert_eq!(alerts_of(CollapseRule::new(), 0..5000, head), NONE);
}

#[test]
fn a_rule_with_a_logit_takes_both_low_entropy_and_large_logits() {
    let rule = || CollapseRule::new().saturated_logit(1000.0);
    let count = |rule, share, logit| alerts_of(rule, 0..100, |_| with_logit(share, logit)).len();
    assert_eq!(count(rule(), 0.0, 500.0), 0);
    assert_eq!(count(rule(), 0.2, 180_000.0), 0);
    assert_eq!(count(rule(), 0.0, 180_000.0), 1);
    assert_eq!(count(rule().saturated_share(0.3), 0.2, 180_000.0), 1);
    let off = rule().saturated_logit(f32::INFINITY);
    assert_eq!(alerts_with(off, 0..400, decay(1e-4, 100.0)), NONE);
}

#[test]
fn noise_neither_raises_an_alert_nor_hides_a_collapse() {
    let mut rng = Rng::with_seed(2);
    let mut noisy = |level: f32| (level + 0.24 * (rng.f32() - 0.5)).clamp(0.1 * level, 1.0);
    for level in [0.05, 0.3, 0.6, 0.9] {
        assert_eq!(alerts(0..20_000, |_| noisy(level)), NONE, "around {level}");
    }
    let rule = CollapseRule::new().fall(0.5);
    let found = alerts_with(rule, 0..2000, |step| noisy(if step < 700 { 0.7 } else { 0.1 }));
    assert!(found.len() == 1 && found[0].starts_with("700: entropy share fell"), "{found:?}");
}

#[test]
fn steps_may_be_irregular() {
    assert_eq!(alerts(irregular(5000), ramp(300.0)), NONE);
    let collapse = |step| if step < 2000 { 0.7 } else { 0.1 };
    let at_any_distance = alerts_with(CollapseRule::new().fall(0.5), irregular(5000), collapse);
    assert_eq!(at_any_distance, ["2000: entropy share fell from 0.70 to 0.10"]);
    assert_eq!(alerts(irregular(5000), decay(0.001, 100.0)).len(), 1);
    assert_eq!(alerts([7, 506, 507, u64::MAX], |_| 1.0), ["507: near uniform since 7"]);
    assert_eq!(alerts([0, 1000, 2000], |_| f32::NAN), ["0: non-finite values"]);
}

#[test]
fn only_attention_that_stays_uniform_is_reported() {
    assert_eq!(alerts(0..5000, |step| if step < 400 { 1.0 } else { 0.8 }), NONE);
    assert_eq!(alerts(0..5000, |step| if step % 100 < 80 { 1.0 } else { 0.8 }), NONE);
    let with_dips = |step| if step % 700 == 699 { 0.8 } else { 0.995 };
    assert_eq!(alerts(0..5000, with_dips), ["500: near uniform since 0"]);
    let twice = |step| if (1000..2000).contains(&step) { 0.8 } else { 1.0 };
    assert_eq!(
        alerts((0..5000).step_by(100), twice),
        ["500: near uniform since 0", "2500: near uniform since 2000"]
    );
}

#[test]
fn nan_is_reported_once_an_episode_and_blinds_nothing() {
    let share = |step| match step {
        10..50 | 52 | 200 => f32::NAN,
        201.. => 0.01,

        _ => 0.8,
    };
    let fall = "201: entropy share fell from 0.80 to 0.01";
    assert_eq!(alerts(0..205, share), ["10: non-finite values", "200: non-finite values", fall]);
}

#[test]
fn any_field_can_be_the_one_that_is_not_finite() {
    let mut heads = [summary(0.5); 8];
    heads[0].mean_entropy = f32::NAN;
    heads[1].least_entropy = f32::NEG_INFINITY;
    heads[2].mean_width = f32::INFINITY;
    heads[3].sink_mass = f32::NAN;
    heads[4].prefix_mass = f32::NAN;
    heads[5].max_logit = f32::NAN;
    heads[6].max_logit = f32::INFINITY;
    // No visible key.
    heads[7].max_logit = f32::NEG_INFINITY;
    let alerts = CollapseMonitor::default().observe(0, 0, &heads).unwrap();
    assert_eq!(Vec::from_iter(alerts.iter().map(|alert| alert.head)), Vec::from_iter(0..7));
}

#[test]
fn heads_and_layers_are_watched_apart_and_empty_batches_passed_over() {
    let (wide, sharp, empty) = (summary(0.9), summary(0.01), HeadSummary::default());
    let mut monitor = CollapseMonitor::default();
    for (step, layer, heads) in [(0, 3, [sharp, wide]), (0, 1, [wide, sharp]), (1, 3, [empty; 2])] {
        assert_eq!(monitor.observe(step, layer, &heads).unwrap(), []);
    }
    let alerts = monitor.observe(2, 3, &[sharp; 2]).unwrap();
    assert_eq!(
        Vec::from_iter(alerts.iter().map(ToString::to_string)),
        ["step 2, layer 3, head 1: entropy share fell from 0.90 to 0.01"]
    );
}

#[test]
fn every_threshold_can_be_set() {
    let rule = CollapseRule::new;
    let count = |rule, share: &dyn Fn(u64) -> f32| alerts_with(rule, 0..400, share).len();
    let drop = |from, to| move |step| if step < 100 { from } else { to };
    let flicker = |step| if step % 10 == 0 { f32::NAN } else { 0.5 };
    let cases: [(_, &dyn Fn(u64) -> f32, _); 6] = [
        (rule().fall(0.3), &drop(0.9, 0.6), (0, 1)),
        (rule().least_fall(0.1), &drop(0.2, 0.02), (0, 1)),
        (rule().level_steps(100), &ramp(20.0), (0, 1)),
        (rule().uniform_steps(100), &|_| 1.0, (0, 1)),
        (rule().uniform_steps(100).uniform_share(0.9), &|_| 0.95, (0, 1)),
        (rule().quiet_steps(5), &flicker, (1, 40)),
    ];
    for (changed, share, expected) in cases {
        assert_eq!((count(rule(), share), count(changed.clone(), share)), expected, "{changed:?}");
    }
}

#[test]
fn bad_arguments_are_named_and_change_nothing() {
    let rule = CollapseRule::new;
    for bad in [-0.1, 1.5, f32::NAN] {
        assert_refused(CollapseMonitor::new(rule().fall(bad)), "fall");
        assert_refused(CollapseMonitor::new(rule().least_fall(bad)), "least_fall");
        assert_refused(CollapseMonitor::new(rule().saturated_share(bad)), "saturated_share");
        assert_refused(CollapseMonitor::new(rule().uniform_share(bad)), "uniform_share");
    }
    assert_refused(CollapseMonitor::new(rule().saturated_logit(f32::NAN)), "saturated_logit");
    assert_refused(CollapseMonitor::new(rule().level_steps(0)), "level_steps");
    assert_refused(CollapseMonitor::new(rule().growth_steps(0)), "growth_steps");
    assert_refused(CollapseMonitor::new(rule().spans(1)), "spans");

    let mut monitor = CollapseMonitor::default();
    monitor.observe(5, 0, &[summary(0.9)]).unwrap();
    assert_refused(monitor.observe(5, 0, &[summary(0.0)]), "step");
    assert_refused(monitor.observe(4, 0, &[summary(0.0)]), "step");
    assert_refused(monitor.observe(9, 0, &[summary(0.0); 2]), "summaries");
    assert_eq!(monitor.observe(6, 0, &[summary(0.9)]).unwrap(), []);
    assert_eq!(monitor.history(0, 0).len(), 2);
}
