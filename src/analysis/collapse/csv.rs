//! The monitor's history as CSV.

use super::{CollapseMonitor, Span};
use std::fmt;

const HEADER: &str = "layer,head,first_step,last_step,observations,non_finite,alerts,\
                      lowest_share,highest_share,lowest_entropy,highest_entropy,max_logit";

pub(super) struct Table<'a>(pub &'a CollapseMonitor);

impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{HEADER}")?;
        for (layer, state) in &self.0.layers {
            for (head, spans) in state.histories() {
                for span in spans {
                    write!(f, "{layer},{head},")?;
                    write_fields(f, span)?;
                }
            }
        }
        Ok(())
    }
}

fn write_fields(f: &mut fmt::Formatter<'_>, span: &Span) -> fmt::Result {
    for count in [span.first_step, span.last_step, span.observations, span.non_finite, span.alerts]
    {
        write!(f, "{count},")?;
    }
    for value in [span.lowest_share, span.highest_share, span.lowest_entropy, span.highest_entropy]
    {
        write!(f, "{value},")?;
    }
    writeln!(f, "{}", span.max_logit)
}
