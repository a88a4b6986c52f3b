//! `attnscope validate`.

mod case;
mod subjects;
mod suite;

use super::Verdict;
use crate::backend::BackendFlags;
use crate::inputs::{self, AxisOrder, InputFlags, Operation};
use crate::options::Options;
use crate::table::{count, table};
use crate::target::Target;
use crate::terminal::{self, print};
use anyhow::{Context, Result, ensure};
use attnscope::{Check, Expected, Tensor};
use subjects::{Subject, Subjects};

/// Check every kernel of the device, and the CPU backend, against the f64 reference
///
/// By default it takes the best adapter, even a software one, and each SIMD level of the CPU.
///
/// With no INPUT it runs a built-in suite. Otherwise it runs attention if the input holds q and k,
/// a softmax if it holds scores, or row entropy if it holds weights. With d_out, d_weights,
/// d_entropy or d_lse it checks the gradients too. It exits with 1 if a result is out of tolerance.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  attnscope validate\n  attnscope validate --backend cpu\n  \
    attnscope validate layer.safetensors --causal --stats entropy,lse")]
pub struct Validate {
    #[command(flatten)]
    input: InputFlags,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    backend: BackendFlags,
}

impl Validate {
    pub fn execute(self) -> Result<Verdict> {
        let (passes, has_undecided_rows) =
            if self.input.files.is_empty() { (self.on_suite()?, false) } else { self.on_files()? };
        let (failures, total) = (passes.iter().filter(|&&passed| !passed).count(), passes.len());
        print(match failures {
            0 if has_undecided_rows => format!(
                "\n{} passed on the rows that can be decided. Rounding alone could move the others \
                 by over a tenth.",
                count(total, "check", "checks")
            ),
            0 => format!("\n{} passed.", count(total, "check", "checks")),
            _ => format!("\n{failures} of {} FAILED.", count(total, "check", "checks")),
        })?;
        Ok(Verdict::of(failures == 0))
    }

    /// A line per kernel and result. Returns whether each passed, and whether any row is undecided.
    fn on_files(&self) -> Result<(Vec<bool>, bool)> {
        let catalog = self.input.open(None)?;
        let operation = catalog.operation(&[
            Operation::Attention,
            Operation::Softmax,
            Operation::RowEntropy,
        ])?;
        let options = match operation {
            Operation::Attention => catalog.capture()?.defaults_for(self.options),
            _ => self.options,
        };
        let mut inputs = catalog.load(operation, &options)?;
        let (attention, subjects) = (options.attention(), Subjects::new(&self.backend)?);
        let solved = self.target.solve(&attention, subjects.first(), &mut inputs)?;
        let able = subjects.list(|gpu| {
            let kernels = match subjects.only {
                Some(kernel) => vec![kernel],
                None => gpu.kernels_for(&attention, &inputs.map(Tensor::layout))?,
            };
            ensure!(!kernels.is_empty(), "no kernel of this device can run these inputs");
            Ok(kernels)
        })?;
        let expected =
            terminal::while_busy("running the reference", || Expected::new(&attention, &inputs))?;

        let mut checks = Vec::new();
        for Subject { name: kernel, backend } in
            terminal::progress_bar(able.len()).wrap_iter(able.into_iter())
        {
            let output =
                attention.run(&*backend, &inputs).with_context(|| format!("kernel {kernel}"))?;
            let validation = expected.check(self.target.asked_for(&output))?;
            checks.extend(validation.checks().iter().map(|check| (kernel.clone(), check.clone())));
        }
        let lines = checks.iter().map(|(kernel, check)| {
            [vec![kernel.clone(), check.name.into(), format!("{:?}", check.index)], cells(check)]
                .concat()
        });
        print(format!("{}\n{}", subjects.heading(), inputs::describe(&inputs)))?;
        print(format!("mask: {}\n", options.describe_mask(&inputs)))?;
        print(table(["kernel", "result", "worst at", "error", "tolerance", "verdict"], 3, lines))?;
        for (kernel, check) in checks.iter().filter(|(_, check)| !check.passed()) {
            print(format!("{kernel}: {check}"))?;
        }
        solved.iter().try_for_each(print)?;
        let passes = checks.iter().map(|(_, check)| check.passed()).collect();
        Ok((
            with_passed_over(passes, &subjects)?,
            checks.iter().any(|(_, check)| check.undecided > 0),
        ))
    }

    /// A line per case and kernel, with the result nearest its tolerance. Returns whether each passed.
    fn on_suite(&self) -> Result<Vec<bool>> {
        if self.options != Options::default()
            || self.target != Target::default()
            || self.input.layout != AxisOrder::Bhnd
        {
            terminal::note("the attention options and --layout have no effect without an INPUT");
        }
        let subjects = Subjects::new(&self.backend)?;
        let cases = suite::cases()?;
        let (mut lines, mut failures, mut passes) = (Vec::new(), Vec::new(), Vec::new());
        let bar = terminal::progress_bar(cases.len());
        for case in bar.wrap_iter(cases.iter()) {
            bar.set_message(case.name.clone());
            let outcomes = case.check(&subjects).with_context(|| format!("case {}", case.name))?;
            for (kernel, outcome) in outcomes {
                let (cells, problems) = summarise(outcome);
                lines.push([vec![case.name.clone(), kernel.clone()], cells].concat());
                passes.push(problems.is_empty());
                failures.extend(
                    problems.iter().map(|problem| format!("{}, {kernel}: {problem}", case.name)),
                );
            }
        }
        drop(bar);
        ensure!(
            !passes.is_empty() || !subjects.passed_over().is_empty(),
            "this device cannot run that kernel. `attnscope devices` lists its kernels"
        );
        print(format!("{}\n", subjects.heading()))?;
        print(table(
            ["case", "kernel", "worst result", "error", "tolerance", "verdict"],
            3,
            lines,
        ))?;
        failures.iter().try_for_each(print)?;
        with_passed_over(passes, &subjects)
    }
}

/// Results stay right without a kernel that failed its known problem, but it did fail.
fn with_passed_over(mut passes: Vec<bool>, subjects: &Subjects) -> Result<Vec<bool>> {
    for failure in subjects.passed_over() {
        print(failure)?;
        passes.push(false);
    }
    Ok(passes)
}

/// One kernel's cells in the suite's table, and a sentence on each thing that went wrong.
fn summarise(outcome: attnscope::Result<Vec<Check>>) -> (Vec<String>, Vec<String>) {
    let checks = match outcome {
        Ok(checks) => checks,
        Err(error) => {
            let cells = ["none", "-", "-", Verdict::Failed.word()];
            return (cells.map(String::from).into(), vec![error.to_string()]);
        }
    };
    let share = |check: &Check| check.error / check.tolerance;
    let worst =
        checks.iter().max_by(|a, b| share(a).total_cmp(&share(b))).expect("a call has a result");
    let problems = checks.iter().filter(|check| !check.passed()).map(Check::to_string);
    ([vec![worst.name.into()], cells(worst)].concat(), problems.collect())
}

fn cells(check: &Check) -> Vec<String> {
    let mut verdict = Verdict::of(check.passed()).word().to_owned();
    if check.undecided > 0 {
        verdict += &format!(", {} of {} rows undecided", check.undecided, check.rows);
    }
    vec![format!("{:.1e}", check.error), format!("{:.1e}", check.tolerance), verdict]
}
