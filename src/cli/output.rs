//! What several commands print about a call, and how they write their files.

use crate::cli::interrupt;
use crate::cli::table::table;
use crate::cli::terminal::print;
use crate::files::{InputFiles, OutFile};
use crate::front_end::text::{escape, number};
use crate::front_end::{HeadTable, is_gradient};
use crate::{Inputs, Tensor};
use anyhow::Result;
use std::path::Path;

/// Each tensor's type and shape, in the library's order of axes.
pub fn describe_inputs(inputs: &Inputs<Tensor<'_>>) -> String {
    let described = inputs.iter().map(|(name, tensor)| format!("{name} {}", tensor.layout()));
    described.collect::<Vec<_>>().join(", ")
}

pub fn head_table(HeadTable { titles, lines, caption }: HeadTable) -> String {
    if titles.is_empty() { caption } else { format!("{}\n\n{caption}", table(titles, 0, lines)) }
}

/// A line for each gradient among `results`, after an empty one. None if there are no gradients.
pub fn gradient_table(results: &[(&str, Tensor<'_>)]) -> Option<String> {
    let line = |(name, tensor): &(&str, Tensor<'_>)| {
        // In this order a NaN without its sign is the largest.
        let largest = tensor.to_f32().into_iter().map(f32::abs).max_by(f32::total_cmp);
        [name.to_string(), tensor.layout().to_string(), number(largest.unwrap_or(0.0).into())]
    };
    let lines: Vec<_> = results.iter().filter(|(name, _)| is_gradient(name)).map(line).collect();
    (!lines.is_empty())
        .then(|| format!("\n{}", table(["gradient", "tensor", "largest magnitude"], 2, lines)))
}

/// The `--out` file for tensors, if there is one.
pub fn out_file(path: Option<&Path>, inputs: &InputFiles) -> Result<Option<OutFile>> {
    let checked = |path| interrupt::deferred(|| OutFile::for_tensors(path, inputs.paths()));
    Ok(path.map(checked).transpose()?)
}

pub fn report_written(out: Option<&OutFile>, results: &[(&str, Tensor<'_>)]) -> Result<()> {
    let Some(out) = out else { return Ok(()) };
    let names: Vec<_> = results.iter().map(|(name, _)| *name).collect();
    print(format!("Wrote {} to {}", names.join(", "), escape(out.path().display())))
}
