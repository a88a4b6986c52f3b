//! Perplexity by position, as SVG.

use super::losses::Losses;
use crate::terminal;
use anyhow::Result;
use plotters::element::DashedPathElement;
use plotters::prelude::*;

/// From Okabe and Ito's palette for colour-blind readers.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 0, 0),
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
];
/// Dash and gap, so that lines differ without colour too. The last is a solid line.
const DASHES: [(u32, u32); 3] = [(3, 4), (10, 5), (u16::MAX as u32, 1)];

pub fn render(model: &str, results: &[Losses], span: usize) -> Result<String> {
    let points = |losses: &Losses| -> Vec<_> {
        let spans = losses.by_position(span);
        spans.map(|(at, value)| ((at.start() + at.end()) as f64 / 2.0, value.min(1e30))).collect()
    };
    let values = results.iter().flat_map(points).map(|(_, value)| value);
    let (low, high) = values.fold((f64::MAX, 1.0), |(low, high), y| (y.min(low), y.max(high)));
    let (low, high) = (10f64.powf(low.log10().floor()), 10f64.powf(high.log10().floor() + 1.0));
    let length = results[0].nll.len() as f64 + 1.0;

    // Heavy keys make a label too long for three to a row.
    let columns = if results.iter().any(|losses| losses.policy.has_heavy_keys()) { 2 } else { 3 };

    let mut svg = String::new();
    {
        // The legend goes below the chart, where it can hide no point.
        let height = 410 + 24 * results.len().div_ceil(columns) as u32;
        let area = SVGBackend::with_string(&mut svg, (760, height)).into_drawing_area();
        area.fill(&WHITE)?;
        let (above, legend) = area.split_vertically(400);
        let mut chart = ChartBuilder::on(&above)
            .caption(terminal::escape(model), ("sans-serif", 20))
            .margin(16)
            .x_label_area_size(48)
            .y_label_area_size(64)
            .build_cartesian_2d(0.0..length, (low..high).log_scale())?;
        chart
            .configure_mesh()
            .x_desc(format!("position in the text, in spans of {span} tokens"))
            .y_desc("perplexity (log scale)")
            .x_label_formatter(&|x| x.to_string())
            .y_label_formatter(&|y| format!("{y:.0}"))
            .x_max_light_lines(0)
            .light_line_style(BLACK.mix(0.05))
            .bold_line_style(BLACK.mix(0.12))
            .label_style(("sans-serif", 16))
            .draw()?;
        for (index, losses) in results.iter().enumerate() {
            let colour = COLOURS[index % COLOURS.len()];
            let ((dash, gap), stroke) = (DASHES[index % DASHES.len()], colour.stroke_width(2));
            let dots = points(losses).into_iter().map(|at| Circle::new(at, 3, colour.filled()));
            chart.draw_series(DashedLineSeries::new(points(losses), dash, gap, stroke))?;
            chart.draw_series(dots)?;

            let (x, y) =
                (40 + (690 / columns * (index % columns)) as i32, 24 * (index / columns) as i32);
            let label = format!("{}: {:.2}", losses.policy.describe(), losses.perplexity());
            legend.draw(&DashedPathElement::new(
                [(x, y + 6), (x + 26, y + 6)],
                dash,
                gap,
                stroke,
            ))?;
            legend.draw(&Text::new(label, (x + 34, y), ("sans-serif", 16)))?;
        }
        area.present()?;
    }
    Ok(svg)
}
