//! Loss by step, as SVG.

use anyhow::Result;
use attnscope_burn::attnscope::analysis::Alert;
use plotters::prelude::*;

/// The blue of the monitor's plot.
const LINE: RGBColor = RGBColor(0, 114, 178);
/// A loss can round to 0, which has no place on a log scale.
const LEAST_LOSS: f64 = 1e-6;

/// A ring marks each step with an alert.
pub fn losses(losses: &[f32], alerts: &[Alert]) -> Result<String> {
    let finite = (1u64..).zip(losses).filter(|(_, loss)| loss.is_finite());
    let points = finite.map(|(step, &loss)| (step, f64::from(loss).max(LEAST_LOSS)));
    let powers = points.clone().map(|(_, loss)| loss.log10());
    // Just under a power of ten, or rounding can drop its label.
    let low = 0.99 * 10f64.powf(powers.clone().fold(0.0, f64::min).floor());
    let high = 10f64.powf(powers.fold(1.0, f64::max).ceil());

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (920, 260)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .margin(16)
            .x_label_area_size(40)
            .y_label_area_size(64)
            .build_cartesian_2d(0..losses.len() as u64, (low..high).log_scale())?;
        chart
            .configure_mesh()
            .x_desc(if alerts.is_empty() { "step" } else { "step (rings mark alerts)" })
            .y_desc("loss (log scale)")
            .y_label_formatter(&|&loss| (loss as f32).to_string())
            .disable_x_mesh()
            .light_line_style(BLACK.mix(0.04))
            .bold_line_style(BLACK.mix(0.12))
            .label_style(("sans-serif", 15))
            .draw()?;
        chart.draw_series(LineSeries::new(points.clone(), LINE.stroke_width(2)))?;
        let marked = points.filter(|(step, _)| alerts.iter().any(|alert| alert.step == *step));
        chart.draw_series(marked.map(|at| Circle::new(at, 4, BLACK)))?;
        area.present()?;
    }
    Ok(svg)
}
