//! The monitor's history as SVG. It holds only numbers and fixed words, so nothing needs escaping.

use super::{CollapseMonitor, Layer, Span};
use std::fmt::{self, Formatter};

// From the palette of Okabe and Ito, which colour-blind readers can tell apart.
const BLUE: &str = "#0072B2";
const VERMILION: &str = "#D55E00";

const COLUMNS: usize = 3;
const LEGEND_HEIGHT: usize = 32;
/// A panel with its labels, and where its axes' box lies in it.
const PANEL: (usize, usize) = (460, 240);
const CORNER: (usize, usize) = (60, 26);
const WIDTH: f64 = 370.0;
const HEIGHT: f64 = 160.0;

const RING: &str = "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0";
const CROSS: &str = "m-3-3l6 6m0-6l-6 6";

pub(super) struct Plot<'a> {
    monitor: &'a CollapseMonitor,
    first_step: u64,
    last_step: u64,
}

impl<'a> Plot<'a> {
    pub fn new(monitor: &'a CollapseMonitor) -> Self {
        let spans = monitor.layers.values().flat_map(Layer::histories).flat_map(|(_, spans)| spans);
        let first_step = spans.clone().map(|span| span.first_step).min().unwrap_or(0);
        let last_step = spans.map(|span| span.last_step).max().unwrap_or(0);
        Self { monitor, first_step, last_step }
    }

    fn x(&self, step: u64) -> f64 {
        WIDTH * (step - self.first_step) as f64 / (self.last_step - self.first_step).max(1) as f64
    }

    fn middle(&self, span: &Span) -> f64 {
        self.x(span.first_step).midpoint(self.x(span.last_step))
    }

    /// At most six round steps.
    fn ticks(&self) -> impl Iterator<Item = u64> {
        let (first, last) = (self.first_step, self.last_step);
        let mut round = (0..19).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
        let gap = round.find(|&gap| (last - first) / gap < 6).unwrap_or(u64::MAX);
        (first.div_ceil(gap)..=last / gap).map(move |index| index * gap)
    }

    fn axes(&self, f: &mut Formatter<'_>, layer: usize) -> fmt::Result {
        for share in [0.0, 0.25, 0.5, 0.75, 1.0] {
            writeln!(f, r##"<path d="M0 {}h{WIDTH}" stroke="#ddd"/>"##, y(share))?;
            text(f, (-6.0, y(share) + 4.0), "end", share)?;
        }
        for step in self.ticks() {
            mark(f, (self.x(step), HEIGHT), "v4", "black")?;
            text(f, (self.x(step), HEIGHT + 17.0), "middle", step)?;
        }
        mark(f, (0.0, 0.0), &format!("v{HEIGHT}h{WIDTH}"), "black")?;
        text(f, (0.0, -12.0), "start", format_args!("layer {layer}"))?;
        text(f, (WIDTH / 2.0, HEIGHT + 34.0), "middle", "step")?;
        writeln!(f, r#"<g transform="rotate(-90)">"#)?;
        text(f, (-HEIGHT / 2.0, -42.0), "middle", "entropy / ln(visible keys)")?;
        writeln!(f, "</g>")
    }

    /// A band from each span's lowest share to its highest, broken where there is no finite one.
    fn head(&self, f: &mut Formatter<'_>, head: usize, spans: &[Span]) -> fmt::Result {
        let colour = if has_alert(spans) { VERMILION } else { BLUE };
        write!(f, r#"<path fill="{colour}" fill-opacity="0.3" stroke="{colour}" d=""#)?;
        for run in spans.split(|span| span.lowest_share.is_nan()).filter(|run| !run.is_empty()) {
            let upper = run.iter().map(|span| (span, span.highest_share));
            let lower = run.iter().rev().map(|span| (span, span.lowest_share));
            f.write_str("M")?;
            for (span, share) in upper.chain(lower) {
                write!(f, "{:.1},{:.1} ", self.middle(span), y(share))?;
            }
            f.write_str("Z")?;
        }
        writeln!(f, r#""><title>head {head}</title></path>"#)
    }

    fn events(&self, f: &mut Formatter<'_>, head: usize, spans: &[Span]) -> fmt::Result {
        // Heads often fail together, so their names take turns among a few lines.
        let line = 13.0 * (head % 4) as f64;
        let place = |span: &Span| (self.middle(span), y(span.lowest_share));
        for span in spans.iter().filter(|span| span.non_finite > 0) {
            mark(f, (self.middle(span), HEIGHT), CROSS, "black")?;
        }
        let alerts = spans.iter().filter(|span| span.alerts > 0).map(place);
        alerts.clone().try_for_each(|at| mark(f, at, RING, "black"))?;
        alerts.take(1).try_for_each(|(x, y)| {
            let (x, anchor) = if x < WIDTH / 2.0 { (x + 7.0, "start") } else { (x - 7.0, "end") };
            let y = if y < HEIGHT / 2.0 { y + 15.0 + line } else { y - 6.0 - line };
            text(f, (x, y), anchor, format_args!("head {head}"))
        })
    }

    fn panel(&self, f: &mut Formatter<'_>, layer: usize, state: &Layer) -> fmt::Result {
        self.axes(f, layer)?;
        // What needs a look is drawn last, on top.
        let mut heads: Vec<_> = state.histories().collect();
        heads.sort_by_key(|(_, spans)| has_alert(spans));
        heads.iter().try_for_each(|&(head, spans)| self.head(f, head, spans))?;
        heads.iter().try_for_each(|&(head, spans)| self.events(f, head, spans))
    }
}

impl fmt::Display for Plot<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let layers = &self.monitor.layers;
        let width = PANEL.0 * layers.len().clamp(1, COLUMNS);
        let height = LEGEND_HEIGHT + PANEL.1 * layers.len().div_ceil(COLUMNS);
        write!(f, r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" "#)?;
        write!(f, r#"width="{width}" height="{height}" font-family="sans-serif" font-size="12" "#)?;
        writeln!(f, r#"stroke-linecap="round" stroke-linejoin="round">"#)?;
        writeln!(f, "<title>Attention entropy of each head, by step</title>")?;
        writeln!(f, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
        legend(f)?;
        for (index, (&layer, state)) in layers.iter().enumerate() {
            let left = CORNER.0 + PANEL.0 * (index % COLUMNS);
            let top = LEGEND_HEIGHT + CORNER.1 + PANEL.1 * (index / COLUMNS);
            writeln!(f, r#"<g transform="translate({left} {top})">"#)?;
            self.panel(f, layer, state)?;
            writeln!(f, "</g>")?;
        }
        writeln!(f, "</svg>")
    }
}

fn has_alert(spans: &[Span]) -> bool {
    spans.iter().any(|span| span.alerts > 0)
}

/// NaN lies on the axis.
fn y(share: f32) -> f64 {
    if share.is_nan() { HEIGHT } else { HEIGHT * f64::from(1.0 - share.clamp(0.0, 1.0)) }
}

fn legend(f: &mut Formatter<'_>) -> fmt::Result {
    for (x, shape, colour, meaning) in [
        (30.0, "m-8 0h16", BLUE, "healthy head"),
        (145.0, "m-8 0h16", VERMILION, "head with an alert"),
        (285.0, RING, "black", "alert"),
        (350.0, CROSS, "black", "not finite"),
    ] {
        mark(f, (x, 16.0), shape, colour)?;
        text(f, (x + 12.0, 20.0), "start", meaning)?;
    }
    Ok(())
}

fn mark(f: &mut Formatter<'_>, (x, y): (f64, f64), shape: &str, colour: &str) -> fmt::Result {
    writeln!(f, r#"<path d="M{x:.1} {y:.1}{shape}" fill="none" stroke="{colour}"/>"#)
}

fn text(
    f: &mut Formatter<'_>,
    (x, y): (f64, f64),
    anchor: &str,
    words: impl fmt::Display,
) -> fmt::Result {
    writeln!(f, r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
}
