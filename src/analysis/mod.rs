//! What the statistics say about a model. All of it runs on the host, on results of any backend.
//!
//! | To | Use |
//! | --- | --- |
//! | find the heads and keys that soak up weight | [`sink_heads`], [`find_sinks`] |
//! | watch a training run for entropy collapse | [`CollapseMonitor`] |
//! | bound entropy by the size of the logits | [`entropy_floor`] |
//! | keep attention sharp past the trained length | [`TemperatureRule`] |

mod collapse;
mod floor;
mod sequences;
mod sinks;
mod temperature;
mod viewers;

pub use collapse::{Alert, AlertKind, CollapseMonitor, CollapseRule, Span};
pub use floor::entropy_floor;
pub use sinks::{Sink, SinkRule, find_sinks, sink_heads};
pub use temperature::TemperatureRule;

use crate::error::{Error, Result};

fn check_fraction(name: &'static str, value: f32) -> Result<()> {
    if (0.0..=1.0).contains(&value) {
        return Ok(());
    }
    Err(Error::argument(name, value, "a number from 0 to 1"))
}
