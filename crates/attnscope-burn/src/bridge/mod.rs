//! Runs the core crate's plans beneath Burn's layers.
//!
//! | layer | file | thread |
//! | --- | --- | --- |
//! | dispatch, which picks the backend | `dispatch` | the caller's |
//! | autodiff | `autodiff` | the caller's |
//! | fusion, which queues operations | `runner` | the caller's |
//! | CubeCL, which owns the buffers | `submit` | Burn's worker |

mod autodiff;
mod dispatch;
mod plans;
mod runner;
mod submit;

pub use autodiff::{Call, track};
pub use dispatch::{is_tracked, primitive, with_autodiff};
pub use runner::Runner;

use attnscope::Outputs;
use burn::backend::Cube;
use burn::backend::tensor::FloatTensor;
use std::convert::Infallible;

/// A tensor of the fusion layer. Its integers and booleans have this type too.
pub type Primitive = FloatTensor<Cube>;

/// Converts each of the outputs that this crate's plans can have, stopping at the first error.
fn try_map_outputs<T, U, E>(
    outputs: &Outputs<T>,
    mut convert: impl FnMut(&'static str, &T) -> Result<U, E>,
) -> Result<Outputs<U>, E> {
    let mut converted = Outputs::default();
    macro_rules! convert {
        ($($name:ident),*) => {$(
            if let Some(output) = &outputs.$name {
                converted.$name = Some(convert(stringify!($name), output)?);
            }
        )*};
    }
    convert!(out, stats, head_summary, top_keys, top_weights, saved);
    convert!(d_q, d_k, d_v, d_sink, d_temperature, d_bias, d_alibi);
    convert!(d_table_0, d_table_1, d_table_2, d_table_3);
    Ok(converted)
}

fn map_outputs<T, U>(
    outputs: &Outputs<T>,
    mut convert: impl FnMut(&'static str, &T) -> U,
) -> Outputs<U> {
    let Ok(converted) =
        try_map_outputs(outputs, |name, output| Ok::<_, Infallible>(convert(name, output)));
    converted
}
