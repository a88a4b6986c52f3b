//! Sinks, the collapse monitor and temperature rules.

use crate::{ENTROPY, LN_3, assert_near};
use attnscope::analysis::{
    Alert, AlertKind, CollapseMonitor, CollapseRule, Sink, SinkRule, Span, TemperatureRule,
    entropy_floor, find_sinks, sink_heads,
};
use attnscope::ndarray::array;
use attnscope::{Attention, Cpu, HeadSummary, Result, Stats};

#[test]
fn sinks() -> Result<()> {
    let attention = Attention::new().stats(Stats::KEY_MASS | Stats::VISIBLE_QUERIES);
    let output = attention.softmax(&Cpu, array![[0.0, LN_3], [0.0, LN_3]])?;
    let sinks: Vec<Sink> = find_sinks(&output, &SinkRule::new().threshold(0.5).fewest_queries(2))?;
    assert_eq!((sinks.len(), sinks[0].head, sinks[0].key, sinks[0].queries), (1, 0, 1, 2));
    assert_near(&[sinks[0].mean_weight], &[0.75]);
    assert!(sink_heads(&output, SinkRule::DEFAULT_THRESHOLD)?.is_empty());
    assert_eq!(sink_heads(&output, 0.2)?[0].key, 0);
    Ok(())
}

fn head(share: f32, max_logit: f32) -> HeadSummary {
    let mut head = HeadSummary::default();
    (head.queries, head.entropy_share, head.max_logit) = (1, share, max_logit);
    head.mean_entropy = 2.0 * share;
    head
}

#[test]
fn collapse() -> Result<()> {
    let rule = CollapseRule::new().fall(0.5).least_fall(0.25).level_steps(3).quiet_steps(20);
    let rule = rule.saturated_share(0.05).saturated_logit(100.0).spans(16);
    let mut monitor = CollapseMonitor::new(rule.uniform_share(0.9).uniform_steps(5))?;
    let mut alerts: Vec<Alert> = Vec::new();
    for (step, share) in [(0, 0.75), (10, 0.125)] {
        let heads = [head(share, 1.0), head(0.0, 500.0), head(1.0, 1.0), head(f32::NAN, 1.0)];
        alerts.extend(monitor.observe(step, 7, &heads)?);
    }
    alerts.sort_by_key(|alert| alert.head);
    assert_eq!((alerts.len(), alerts[0].step, alerts[0].layer), (4, 10, 7));
    assert!(matches!(alerts[0].kind, AlertKind::Fall { from: 0.75, to: 0.125, .. }));
    assert!(matches!(alerts[1].kind, AlertKind::Saturated { share: 0.0, max_logit: 500.0, .. }));
    assert!(matches!(alerts[2].kind, AlertKind::Uniform { since: 0, .. }));
    assert_eq!(alerts[3].kind, AlertKind::NonFinite);
    assert_ne!(alerts[0].to_string(), alerts[1].to_string());

    let span: Span = monitor.history(7, 0)[1];
    let counts = [span.first_step, span.last_step, span.observations, span.non_finite, span.alerts];
    assert_eq!(counts, [10u64, 10, 1, 0, 1]);
    assert_near(&[span.lowest_share, span.highest_share, span.max_logit], &[0.125, 0.125, 1.0]);
    assert_near(&[span.lowest_entropy, span.highest_entropy], &[0.25, 0.25]);

    let csv = monitor.to_csv();
    let lines: Vec<_> = csv.lines().collect();
    assert!(lines[0].starts_with(
        "layer,head,first_step,last_step,observations,non_finite,alerts,\
         lowest_share,highest_share,lowest_entropy,highest_entropy,max_logit"
    ));
    assert!(lines[2].starts_with("7,0,10,10,1,0,1,0.125,0.125,0.25,0.25,1"), "{csv}");
    assert!(monitor.to_svg().contains("<svg"));
    Ok(())
}

#[test]
fn formulas() -> Result<()> {
    // Two logits of this norm are at most ln 3 apart.
    assert_near(&[entropy_floor(2, LN_3 / 2f32.sqrt())?], &[ENTROPY]);
    // 1 / (0.1 ln 32 + 1)^2.
    assert_near(&[TemperatureRule::yarn(4)?.temperature(128)], &[0.551_493]);
    let counts = Attention::new().stats(Stats::VISIBLE_KEYS).softmax(&Cpu, vec![0.0f32; 16])?;
    assert_near(&TemperatureRule::log_length(4)?.per_row(&counts)?, &[0.5]);
    Ok(())
}
