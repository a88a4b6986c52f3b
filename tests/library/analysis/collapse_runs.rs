//! What the default collapse monitor reports on computed summaries and on recorded training runs.

use crate::support::files::read_f32;
use attnscope::analysis::{Alert, AlertKind, CollapseMonitor};
use attnscope::ndarray::{Array2, Array4, s};
use attnscope::{Attention, Backend, Cpu, HeadSummary, Inputs, Mask, Reference, Stats};
use fastrand::Rng;

fn causal() -> Attention {
    Attention::new().mask(Mask::causal()).stats(Stats::HEAD_SUMMARY)
}

fn alerts(
    steps: impl IntoIterator<Item = u64>,
    mut heads: impl FnMut(u64) -> Vec<HeadSummary>,
) -> Vec<Alert> {
    let mut monitor = CollapseMonitor::default();
    steps.into_iter().flat_map(|step| monitor.observe(step, 0, &heads(step)).unwrap()).collect()
}

/// One head over four random sequences, with every logit moved by `shift`.
fn random_head(tokens: usize, scale: f32, shift: f32) -> Vec<HeadSummary> {
    let mut rng = Rng::with_seed(1);
    let mut random = || Array4::from_shape_simple_fn((4, 1, tokens, 16), || 4.0 * rng.f32() - 2.0);
    let (q, k, bias) = (random(), random(), Array2::from_elem((1, 1), shift));
    let output = causal().scale(scale).run(&Cpu, &Inputs::from_qk(&q, &k).bias(&bias));
    output.unwrap().head_summaries().unwrap()
}

/// One head whose first key leads all others by `lead`.
fn sink_head(backend: &dyn Backend, tokens: usize, lead: f32) -> Vec<HeadSummary> {
    let mut scores = Array2::zeros((tokens, tokens));
    scores.column_mut(0).fill(lead);
    causal().run(backend, &Inputs::from_scores(&scores)).unwrap().head_summaries().unwrap()
}

#[test]
fn batches_of_single_tokens_are_passed_over() {
    let tokens = |step| if step == 5 || step > 10 { 1 } else { 64 };
    assert_eq!(alerts(0..60, |step| random_head(tokens(step), 0.1, 0.0)), []);
}

#[test]
fn rows_that_are_exactly_one_hot_are_not_taken_for_single_tokens() {
    for backend in [&Cpu as &dyn Backend, &Reference] {
        let found = alerts(0..4, |step| sink_head(backend, 8, if step < 3 { 0.0 } else { 5000.0 }));
        assert!(matches!(found[..], [Alert { step: 3, kind: AlertKind::Fall { .. }, .. }]));
    }
}

#[test]
fn shorter_sequences_raise_nothing() {
    for lead in [4.0, 6.0, 8.0, 10.0] {
        let long = sink_head(&Cpu, 1024, lead);
        for tokens in [2, 4, 16, 128] {
            let short = sink_head(&Cpu, tokens, lead);
            for period in [1, 50] {
                let heads =
                    |step| if step / period % 2 == 0 { long.clone() } else { short.clone() };
                assert_eq!(alerts(0..200, heads), [], "a lead of {lead}, {tokens} tokens");
            }
        }
    }
}

#[test]
fn a_healthy_run_raises_nothing_however_seldom_it_is_observed() {
    for every in [10, 100, 250, 500, 1000, 3000] {
        let head = |step| {
            let time = step as f32 / 3000.0;
            random_head(64, 0.05 + 1.5 * time * time * (3.0 - 2.0 * time), 0.0)
        };
        assert_eq!(alerts((0..=3000).step_by(every), head), [], "every {every} steps");
    }
}

#[test]
fn a_collapse_over_forty_steps_is_caught_on_the_way_whatever_the_shift() {
    let scale = |step| 0.05 * 600f32.powf(((step as f32 - 20.0) / 40.0).clamp(0.0, 1.0));
    let steps = [0.0, 5000.0, -5000.0].map(|shift| {
        match alerts(0..100, |step| random_head(64, scale(step), shift))[..] {
            [Alert { step, kind: AlertKind::Saturated { .. }, .. }] => step,
            ref found => panic!("{found:?} with a shift of {shift}"),
        }
    });
    assert!((40..=62).contains(&steps[0]) && steps == [steps[0]; 3], "{steps:?}");
}

#[test]
fn trained_layers_raise_nothing_at_any_length_or_shift() {
    for file in ["assets/gpt2_layer5.safetensors", "assets/smollm2-135m_layer20.safetensors"] {
        let [q, k] = ["q", "k"].map(|name| read_f32(file, name));
        let batches =
            [(128, 0.0), (2, 0.0), (32, 5000.0), (1, 0.0), (4, 5000.0)].map(|(tokens, shift)| {
                let [q, k] = [&q, &k].map(|x| x.slice(s![.., .., ..tokens, ..]));
                let bias = Array2::<f32>::from_elem((1, 1), shift);
                let output = causal().run(&Cpu, &Inputs::from_qk(q, k).bias(&bias));
                output.unwrap().head_summaries().unwrap()
            });
        for period in [1, 40] {
            let heads = |step| batches[(step / period % 5) as usize].clone();
            assert_eq!(alerts(0..400, heads), [], "{file}");
        }
    }
}

/// The losses and alerts of a run in `tests/data/copy_task`.
fn replay(name: &str) -> (Vec<f32>, Vec<Alert>) {
    let path = format!("{}/tests/data/copy_task/{name}.csv", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(path).unwrap();
    let numbers = |line: &str| line.split(',').map(|field| field.parse().unwrap()).collect();
    let rows: Vec<Vec<f32>> = text.lines().map(numbers).collect();
    let head = |fields: &[f32]| {
        let mut head = HeadSummary::default();
        (head.queries, head.mean_entropy) = (256, fields[0]);
        (head.entropy_share, head.mean_width) = (fields[1], fields[2]);
        head
    };
    let heads = |step| rows[step as usize - 1][1..].chunks(3).map(head).collect();
    (rows.iter().map(|row| row[0]).collect(), alerts(1..=rows.len() as u64, heads))
}

#[test]
fn fast_learning_with_sigma_reparam_is_told_from_a_fast_collapse() {
    let (losses, alerts) = replay("sigma_reparam");
    assert!(losses[losses.len() - 1] < 0.2 && alerts.is_empty(), "{alerts:?}");
    let (losses, alerts) = replay("fast_collapse");
    assert!(losses[losses.len() - 1] > 2.0 && !alerts.is_empty());
}

#[test]
fn a_slow_collapse_is_reported_before_its_loss_climbs() {
    let (losses, alerts) = replay("slow_collapse");
    let means: Vec<_> = losses.windows(10).map(|ten| ten.iter().sum::<f32>() / 10.0).collect();
    let learned = means.iter().position(|&loss| loss < 0.2).unwrap();
    let climbs = learned + means[learned..].iter().position(|&loss| loss > 0.5).unwrap();
    assert!((learned..climbs).contains(&(alerts[0].step as usize)), "{climbs}: {alerts:?}");
}
