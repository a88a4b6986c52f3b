//! `attnscope demo`.

use super::Verdict;
use crate::backend::{BackendFlags, Selected};
use crate::files::Source;
use crate::heads::head_table;
use crate::inputs;
use crate::table::table;
use crate::terminal::{self, print};
use anyhow::{Context, Result};
use attnscope::ndarray::ArrayD;
use attnscope::{Attention, Expected, Inputs, Mask, Stats, Tensor};

const CAPTURES: [(&str, &[u8]); 2] = [
    ("GPT-2, layer 5", include_bytes!("../../../../assets/gpt2_layer5.safetensors")),
    (
        "SmolLM2-135M, layer 20",
        include_bytes!("../../../../assets/smollm2-135m_layer20.safetensors"),
    ),
];
/// The promised accuracy on these captures, for results no larger than 1.
const TOLERANCE: f64 = 1e-4;

/// Run layers captured from GPT-2 and SmolLM2, check the results, and print a table per head
#[derive(clap::Args)]
#[command(after_help = "Example:\n  attnscope demo")]
pub struct Demo {
    #[command(flatten)]
    backend: BackendFlags,
}

impl Demo {
    pub fn execute(self) -> Result<Verdict> {
        let backend = self.backend.select()?;
        let mut passed = true;
        for (title, bytes) in CAPTURES {
            passed &= show(title, Source::bundled(title, bytes)?, &backend)?;
        }
        print(
            "Entropy is in nats, and its exp is the width: how many keys a query in effect looks at.\n\
             prefix_mass is the weight on the first token. Heads near 1 use it as an attention sink.\n",
        )?;
        print(if passed {
            "Every check passed. Next, on your own tensors: attnscope run FILE --causal"
        } else {
            "A check FAILED. `attnscope validate` tries every kernel on this device."
        })?;
        Ok(Verdict::of(passed))
    }
}

/// Prints one capture's tables, and returns whether it passed.
fn show(title: &str, mut capture: Source, backend: &Selected) -> Result<bool> {
    let mut read = |name: &str| -> Result<Tensor<'static>> {
        let index = capture.archive.names().iter().position(|known| known == name);
        capture
            .archive
            .read(index.with_context(|| format!("{title} has no `{name}`"))?)?
            .to_floats()
    };
    let inputs = Inputs::new(read("q")?, read("k")?, read("v")?);
    let attention = Attention::new()
        .mask(Mask::causal())
        .stats(Stats::ENTROPY | Stats::LSE | Stats::PREFIX_MASS);
    let output = backend.run(&attention, &inputs)?;
    let reference = terminal::while_busy("checking", || Expected::strict(&attention, &inputs))?;

    let (mut lines, mut passed) = (Vec::new(), true);
    for (name, found) in output.iter() {
        let found = found.to_f32().mapv(f64::from);
        let exact = reference.get(name).expect("the reference ran the same call").to_owned();
        let tolerance = TOLERANCE * exact.fold(1.0, |largest: f64, x| largest.max(x.abs()));
        let stored = (name != "prefix_mass").then(|| read(name)).transpose()?;
        let errors = [Some(exact), stored.map(|stored| stored.to_f32().mapv(f64::from))]
            .map(|expected| expected.map(|expected| largest_error(&found, &expected)));
        let within = errors.iter().flatten().all(|&error| error <= tolerance);
        let [from_reference, from_stored] =
            errors.map(|error| error.map_or("-".into(), |error| format!("{error:.1e}")));
        let verdict = Verdict::of(within).word().into();
        lines.push([name.into(), from_reference, from_stored, format!("{tolerance:.1e}"), verdict]);
        passed &= within;
    }
    print(format!(
        "{title}: causal attention\n{}\n{}\n",
        backend.describe(&output),
        inputs::describe(&inputs)
    ))?;
    print(head_table(&inputs, &output)?)?;
    let header = ["largest error in", "from the reference", "from PyTorch", "tolerance", "verdict"];
    print(format!("\n{}\n", table(header, 1, lines)))?;
    Ok(passed)
}

/// Infinite if there is a NaN.
fn largest_error(found: &ArrayD<f64>, expected: &ArrayD<f64>) -> f64 {
    (found - expected)
        .fold(0.0, |largest: f64, x| if x.is_nan() { f64::INFINITY } else { largest.max(x.abs()) })
}
