//! The table of the fastest kernels on one adapter, as `attnscope tune` saves it.

use super::Gpu;
use crate::error::{Error, Result};
use crate::gpu::kernels::Kernel;
use crate::spec::{Attention, Inputs, Layout, Operation, Problem};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::{fmt, str::FromStr};

const FORMAT: &str = "attnscope.tuning";
const VERSION: &str = "1";

/// The kernel to prefer for each kind of call, on one adapter and driver.
///
/// It prints as the text that `attnscope tune` saves, and parses from it. A kernel in it still has
/// to be able to run the call, and to pass its known problem; otherwise the default runs.
///
/// ```
/// use attnscope::{Attention, DType, Gpu, Inputs, Layout, Tuning};
///
/// let gpu = Gpu::new()?;
/// let x = Layout::new(DType::F32, &[1, 8, 1024, 64]);
/// let (attn, inputs) = (Attention::new(), Inputs::<Layout>::new(x.clone(), x.clone(), x));
/// let mut tuning = Tuning::new(&gpu);
/// tuning.prefer(&attn, &inputs, Some("prefill/32".parse()?))?;
///
/// let text = tuning.to_string(); // or std::fs::read_to_string(the file that `tune` names)
/// let gpu = gpu.with_tuning(&text.parse()?)?;
/// assert_eq!(gpu.kernels_for(&attn, &inputs)?[0].to_string(), "prefill/32");
/// # Ok::<(), attnscope::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tuning {
    adapter: String,
    driver: String,
    /// As text, so that a table opens whole in a version that has other kernels.
    kernels: BTreeMap<String, String>,
}

impl Tuning {
    /// An empty table for this device's adapter and driver.
    pub fn new(gpu: &Gpu) -> Self {
        let info = gpu.info();
        let one_line = |text: String| text.split_whitespace().collect::<Vec<_>>().join(" ");
        Self {
            adapter: one_line(format!("{} on {}", info.name, info.backend)),
            driver: one_line(format!("{} {}", info.driver, info.driver_info)),
            kernels: BTreeMap::new(),
        }
    }

    /// Prefers `kernel` for every call of the same kind as this one, or with `None` the default.
    pub fn prefer(
        &mut self,
        attention: &Attention,
        inputs: &Inputs<impl AsRef<Layout>>,
        kernel: Option<Kernel>,
    ) -> Result<()> {
        let problem = Problem::new(attention, &inputs.map(|tensor| tensor.as_ref().clone()))?;
        match kernel {
            Some(kernel) => self.kernels.insert(kind_of(&problem), kernel.to_string()),
            None => self.kernels.remove(&kind_of(&problem)),
        };
        Ok(())
    }

    pub(crate) fn kernel_for(&self, problem: &Problem) -> Option<Kernel> {
        self.kernels.get(&kind_of(problem))?.parse().ok()
    }
}

/// A forward pass that saves and its backward pass are of one kind, as they need the same logits.
fn kind_of(problem: &Problem) -> String {
    let up_to = |size: usize, limits: &[usize]| match limits.iter().find(|&&limit| size <= limit) {
        Some(limit) => format!("up to {limit}"),
        None => format!("over {}", limits[limits.len() - 1]),
    };
    let dtype = problem.dtype;
    match problem.operation {
        Operation::Attention => format!(
            "{}, {dtype}, {} features, {} rows",
            if problem.needs_gradients() { "gradients" } else { "attention" },
            up_to(problem.head_dim.max(problem.value_dim), &[32, 64, 128, 256]),
            up_to(problem.rows_per_kv_head(), &[1, 2, 4, 8, 16, 32]),
        ),
        Operation::Softmax => {
            format!("softmax, {dtype}, {} keys", up_to(problem.keys, &[1024, 8192, 32_768]))
        }
        Operation::RowEntropy => format!("row entropy, {dtype}"),
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{FORMAT} = {VERSION}\nadapter = {}\ndriver = {}", self.adapter, self.driver)?;
        self.kernels.iter().try_for_each(|(kind, kernel)| writeln!(f, "{kind} = {kernel}"))
    }
}

impl FromStr for Tuning {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |found: String, expected: &str| Error::argument("tuning", found, expected);
        let mut entries = BTreeMap::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let at = |what: &str| format!("{what} on line {number}");
            match line.split_once('=').map(|(name, value)| (name.trim(), value.trim())) {
                Some((name, _)) if entries.contains_key(name) => {
                    return Err(refuse(at(&format!("a second {name:?}")), "each name once"));
                }
                Some((name, value)) => drop(entries.insert(name.to_owned(), value.to_owned())),
                None if line.trim().is_empty() => {}
                None => return Err(refuse(at("no `=`"), "lines of `name = value`")),
            }
        }
        let mut take = |name: &str| {
            entries.remove(name).ok_or_else(|| {
                refuse(format!("no line `{name} = ...`"), "a table from `attnscope tune`")
            })
        };
        match take(FORMAT)?.as_str() {
            VERSION => {
                Ok(Self { adapter: take("adapter")?, driver: take("driver")?, kernels: entries })
            }
            other => {
                Err(refuse(format!("version {other:?}"), "version 1, the latest that this reads"))
            }
        }
    }
}

impl Gpu {
    /// The same device, preferring the table's kernels. One of another adapter or driver is an error.
    pub fn with_tuning(&self, tuning: &Tuning) -> Result<Self> {
        let own = Tuning::new(self);
        if (&tuning.adapter, &tuning.driver) != (&own.adapter, &own.driver) {
            let describe = |table: &Tuning| format!("one for {} [{}]", table.adapter, table.driver);
            return Err(Error::argument("tuning", describe(tuning), describe(&own)));
        }
        Ok(Self { tuning: Some(Arc::new(tuning.clone())), ..self.clone() })
    }
}
