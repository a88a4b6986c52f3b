//! What the collapse monitor remembers, and its CSV and SVG.

use super::summary;
use attnscope::analysis::{CollapseMonitor, CollapseRule};

/// Layer 2, whose head 1 collapses at step 20 and is NaN at step 30.
fn short_run() -> CollapseMonitor {
    let mut monitor = CollapseMonitor::new(CollapseRule::new().fall(0.5)).unwrap();
    for (step, share) in [(10, 0.75), (20, 0.25), (30, f32::NAN)] {
        monitor.observe(step, 2, &[summary(0.5), summary(share)]).unwrap();
    }
    monitor
}

#[test]
fn a_million_steps_fit_in_bounded_memory_and_keep_their_extremes() {
    let mut monitor = CollapseMonitor::default();
    for step in 0..1_000_000 {
        let share = match step {
            123_457 => 0.0625,
            654_321 => 0.875,
            _ if step % 100 == 99 => f32::NAN,
            _ => 0.5,
        };
        monitor.observe(step, 0, &[summary(share)]).unwrap();
    }
    // This prints all of its state, so a list of the 10,000 alerts would show too.
    assert!(format!("{monitor:?}").len() < 256 * 250);

    let spans = monitor.history(0, 0);
    assert!((128..=256).contains(&spans.len()));
    assert_eq!(spans.iter().map(|span| span.observations).sum::<u64>(), 1_000_000);
    assert_eq!(spans.iter().map(|span| span.non_finite).sum::<u64>(), 10_000);
    assert_eq!(spans.iter().map(|span| span.alerts).sum::<u64>(), 10_001);
    for span in spans {
        let holds = |step| (span.first_step..=span.last_step).contains(&step);
        let lowest = if holds(123_457) { 0.0625 } else { 0.5 };
        let highest = if holds(654_321) { 0.875 } else { 0.5 };
        assert_eq!((span.lowest_share, span.highest_share), (lowest, highest));
        assert_eq!((span.lowest_entropy, span.highest_entropy), (4.0 * lowest, 4.0 * highest));
        assert_eq!(span.max_logit, 8.0 * (1.0 - lowest));
    }
}

#[test]
fn spans_cover_every_step_within_any_limit() {
    for most in [2, 3, 7, 8] {
        let mut monitor = CollapseMonitor::new(CollapseRule::new().spans(most)).unwrap();
        for step in 0..200 {
            monitor.observe(step, 0, &[summary(0.5)]).unwrap();
            let spans = monitor.history(0, 0);
            assert!(spans.len() <= most);
            assert!(spans.iter().flat_map(|span| span.first_step..=span.last_step).eq(0..=step));
        }
        assert_eq!((monitor.history(0, 1), monitor.history(1, 0)), (&[][..], &[][..]));
    }
}

#[test]
fn the_csv_has_a_line_for_each_span() {
    let expected = "\
layer,head,first_step,last_step,observations,non_finite,alerts,lowest_share,highest_share,lowest_entropy,highest_entropy,max_logit
2,0,10,10,1,0,0,0.5,0.5,2,2,4
2,0,20,20,1,0,0,0.5,0.5,2,2,4
2,0,30,30,1,0,0,0.5,0.5,2,2,4
2,1,10,10,1,0,0,0.75,0.75,3,3,2
2,1,20,20,1,0,1,0.25,0.25,1,1,6
2,1,30,30,1,1,1,NaN,NaN,NaN,NaN,NaN
";
    assert_eq!(short_run().to_csv(), expected);
}

/// Parses the plot, and gives the words that it shows.
fn labels(svg: &str) -> Vec<String> {
    assert!(!svg.contains("NaN") && !svg.contains("inf"), "{svg}");
    let document = roxmltree::Document::parse(svg).unwrap();
    let texts = document.descendants().filter(|node| node.has_tag_name("text"));
    texts.map(|node| node.text().unwrap().to_owned()).collect()
}

#[test]
fn the_plot_labels_its_axes_and_the_heads_with_alerts() {
    let svg = short_run().to_svg();
    let labels = labels(&svg);
    for label in ["layer 2", "step", "10", "30", "entropy / ln(visible keys)", "0.5", "head 1"] {
        assert!(labels.contains(&label.into()), "no {label:?} among {labels:?}");
    }
    assert!(!labels.contains(&"head 0".into()));
    // In a box of 370 by 160, head 0 runs across the middle, and head 1 falls and breaks off.
    assert!(svg.contains(r##"stroke="#0072B2" d="M0.0,80.0 185.0,80.0 370.0,80.0 "##));
    assert!(svg.contains(r##"stroke="#D55E00" d="M0.0,40.0 185.0,120.0 185.0,120.0 0.0,40.0 Z""##));
}

#[test]
fn any_history_can_be_plotted() {
    let runs: [&[u64]; 4] = [&[], &[7], &[0, u64::MAX], &[u64::MAX - 1, u64::MAX]];
    for steps in runs {
        let mut monitor = CollapseMonitor::default();
        for (&step, layer) in steps.iter().flat_map(|step| (0..5).map(move |layer| (step, layer))) {
            monitor.observe(step, layer, &[summary(0.5), summary(f32::INFINITY)]).unwrap();
        }
        let panels = labels(&monitor.to_svg()).iter().filter(|label| *label == "step").count();
        assert_eq!(panels, if steps.is_empty() { 0 } else { 5 });
    }
}
