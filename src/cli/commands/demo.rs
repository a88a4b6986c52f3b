//! `attnscope demo`.

use super::{Verdict, compute};
use crate::cli::flags::{BackendFlags, Choice};
use crate::cli::output::{describe_inputs, head_table};
use crate::cli::table::table;
use crate::cli::terminal::{self, print};
use crate::files::{InputFiles, ReadOptions};
use crate::front_end::{AnyBackend, HeadTable};
use crate::ndarray::ArrayD;
use crate::{Attention, DType, Expected, Gpu, Inputs, Mask, Output, Stats, Tensor};
use anyhow::Result;

const CAPTURES: [(&str, &[u8]); 2] = [
    ("GPT-2, layer 5", include_bytes!("../../../assets/gpt2_layer5.safetensors")),
    ("SmolLM2-135M, layer 20", include_bytes!("../../../assets/smollm2-135m_layer20.safetensors")),
];
/// The promised accuracy on these captures, for results no larger than 1.
const TOLERANCE: f64 = 1e-4;

/// Run layers captured from GPT-2 and SmolLM2, check the results, and print a table per head
///
/// By default it runs both the WGSL kernels, if there is any adapter, and the CPU backend. Where
/// the adapter has cooperative matrices, it runs the layers in f16 on those too.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  attnscope demo")]
pub struct Demo {
    #[command(flatten)]
    backend: BackendFlags,
}

impl Demo {
    pub fn execute(self) -> Result<Verdict> {
        let backends = self.backends()?;
        let mut passed = true;
        for (title, bytes) in CAPTURES {
            let capture = InputFiles::from_safetensors(title, bytes, &ReadOptions::default())?;
            passed &= show(title, capture, &backends)?;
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

    fn backends(&self) -> Result<Vec<AnyBackend>> {
        let flags = &self.backend;
        Ok(match flags.choice(None)? {
            Choice::Auto => {
                let gpu = flags.open_if_any()?.map(AnyBackend::Gpu);
                gpu.into_iter().chain([flags.select_as(Choice::Cpu)?]).collect()
            }
            choice => vec![flags.select_as(choice)?],
        })
    }
}

/// Prints one capture's tables, and returns whether it passed. The first backend gives the heads.
fn show(title: &str, mut capture: InputFiles, backends: &[AnyBackend]) -> Result<bool> {
    let mut read = |name: &str| capture.read_floats(name);
    let inputs = Inputs::new(read("q")?, read("k")?, read("v")?);
    let attention = Attention::new()
        .mask(Mask::causal())
        .stats(Stats::ENTROPY | Stats::LSE | Stats::PREFIX_MASS);
    let outputs = backends.iter().map(|backend| compute(backend, &attention, &inputs));
    let outputs: Vec<Output> = outputs.collect::<Result<_>>()?;
    let reference = terminal::while_busy("checking", || Expected::strict(&attention, &inputs))?;

    let (mut lines, mut passed) = (Vec::new(), true);
    for output in &outputs {
        for (name, found) in output.iter() {
            let exact = reference.get(name).expect("the reference ran the same call").to_owned();
            let stored = (name != "prefix_mass").then(|| read(name)).transpose()?;
            let (cells, within) = compare(&found, exact, stored);
            lines.push([vec![name.into(), output.backend().into()], cells].concat());
            passed &= within;
        }
    }
    print(format!("{title}: causal attention"))?;
    backends
        .iter()
        .zip(&outputs)
        .try_for_each(|(backend, output)| print(backend.describe([output])))?;
    print(format!("{}\n", describe_inputs(&inputs)))?;
    print(head_table(HeadTable::new(&attention, &inputs, &outputs[0])?))?;
    let header = [
        "largest error in",
        "backend",
        "from the reference",
        "from PyTorch",
        "tolerance",
        "verdict",
    ];
    print(format!("\n{}\n", table(header, 2, lines)))?;
    if let Some(AnyBackend::Gpu(gpu)) = backends.first() {
        passed &= show_on_matrices(title, gpu, &attention, &inputs)?;
    }
    Ok(passed)
}

/// The same layer in f16, if the adapter has cooperative matrices.
fn show_on_matrices(
    title: &str,
    gpu: &Gpu,
    attention: &Attention,
    inputs: &Inputs<Tensor<'_>>,
) -> Result<bool> {
    let mut kernels = gpu.kernels().into_iter().filter(|kernel| kernel.uses_matrices());
    // lavapipe's own size is the last, and the other takes it half a minute to compile.
    let Some(kernel) = (if gpu.is_software() { kernels.next_back() } else { kernels.next() })
    else {
        return Ok(true);
    };
    print(format!("{title}: in f16, on cooperative matrices (tensor cores)"))?;
    let inputs = inputs.map(|tensor| tensor.cast(DType::F16));
    let output = match compute(&AnyBackend::Gpu(gpu.with_kernel(kernel)), attention, &inputs) {
        Err(error) if !gpu.passed_over().is_empty() => {
            return print(format!("{error:#}\nOther calls use a portable kernel.\n"))
                .map(|()| false);
        }
        output => output?,
    };
    let expected = terminal::while_busy("checking", || Expected::strict(attention, &inputs))?;
    let validation = expected.check(output.iter())?;
    let lines = validation.checks().iter().map(|check| {
        let [error, tolerance] = [check.error, check.tolerance].map(|x| format!("{x:.1e}"));
        let verdict = Verdict::of(check.passed()).word().into();
        [kernel.to_string(), check.name.into(), error, tolerance, verdict]
    });
    let header = ["kernel", "largest error in", "from the reference", "tolerance", "verdict"];
    print(format!("{}\n", table(header, 2, lines)))?;
    Ok(validation.passed())
}

/// A result's errors, tolerance and verdict as cells, and whether it passed.
fn compare(
    found: &Tensor<'_>,
    exact: ArrayD<f64>,
    stored: Option<Tensor<'_>>,
) -> (Vec<String>, bool) {
    let found = found.to_f32().mapv(f64::from);
    let tolerance = TOLERANCE * exact.fold(1.0, |largest: f64, x| largest.max(x.abs()));
    let errors = [Some(exact), stored.map(|stored| stored.to_f32().mapv(f64::from))]
        .map(|expected| expected.map(|expected| largest_error(&found, &expected)));
    let within = errors.iter().flatten().all(|&error| error <= tolerance);
    let [from_reference, from_stored] =
        errors.map(|error| error.map_or("-".into(), |error| format!("{error:.1e}")));
    let verdict = Verdict::of(within).word().into();
    (vec![from_reference, from_stored, format!("{tolerance:.1e}"), verdict], within)
}

/// Infinite if there is a NaN.
fn largest_error(found: &ArrayD<f64>, expected: &ArrayD<f64>) -> f64 {
    (found - expected)
        .fold(0.0, |largest: f64, x| if x.is_nan() { f64::INFINITY } else { largest.max(x.abs()) })
}
