//! `attnscope validate`.

use super::Verdict;
use crate::cli::flags::{self, AttentionFlags, BackendFlags, Choice, InputFlags, TargetFlag};
use crate::cli::output::describe_inputs;
use crate::cli::table::table;
use crate::cli::terminal::{self, print};
use crate::files::{AxisOrder, Operation};
use crate::front_end::Options;
use crate::front_end::text::{count, describe_adapter, describe_cpu};
use crate::suite::{self, UnderTest};
use crate::{Backend, Check, Expected, Gpu, PassedOver, Tensor};
use anyhow::{Context, Result, bail, ensure};

/// Check every kernel of the device, and the CPU backend, against the f64 reference
///
/// By default it takes the best adapter, even a software one, and each SIMD level of the CPU.
/// --backend, --kernel and --simd narrow that down.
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
    attention: AttentionFlags,
    #[command(flatten)]
    target: TargetFlag,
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
        let files = self.input.open(None)?;
        let operation =
            files.operation(&[Operation::Attention, Operation::Softmax, Operation::RowEntropy])?;
        let options = match operation {
            Operation::Attention => {
                files.capture()?.defaults_for(self.attention.options(), terminal::note)
            }
            _ => self.attention.options(),
        };
        let mut inputs = flags::load(files, operation, &options)?;
        let (attention, under_test) = (options.attention(), self.under_test()?);
        let solver: &dyn Backend = match &under_test.gpu {
            Some(gpu) => gpu,
            None => &under_test.levels[0],
        };
        let solved = self.target.solve(&attention, solver, &mut inputs)?;
        let able = under_test.backends(|gpu| {
            let kernels = match under_test.kernel {
                Some(kernel) => vec![kernel],
                None => gpu.kernels_for(&attention, &inputs.map(Tensor::layout))?,
            };
            ensure!(!kernels.is_empty(), "no kernel of this device can run these inputs");
            Ok(kernels)
        })?;
        let expected =
            terminal::while_busy("running the reference", || Expected::new(&attention, &inputs))?;

        let mut checks = Vec::new();
        for (kernel, backend) in terminal::progress_bar(able.len()).wrap_iter(able.into_iter()) {
            let output =
                attention.run(&*backend, &inputs).with_context(|| format!("kernel {kernel}"))?;
            let validation = expected.check(self.target.asked_for(&output))?;
            checks.extend(validation.checks().iter().map(|check| (kernel.clone(), check.clone())));
        }
        let lines = checks.iter().map(|(kernel, check)| {
            [vec![kernel.clone(), check.name.into(), format!("{:?}", check.index)], cells(check)]
                .concat()
        });
        print(format!("{}\n{}", heading(&under_test), describe_inputs(&inputs)))?;
        print(format!("mask: {}\n", options.describe_mask(&inputs)))?;
        print(table(["kernel", "result", "worst at", "error", "tolerance", "verdict"], 3, lines))?;
        for (kernel, check) in checks.iter().filter(|(_, check)| !check.passed()) {
            print(format!("{kernel}: {check}"))?;
        }
        solved.iter().try_for_each(print)?;
        let passes = checks.iter().map(|(_, check)| check.passed()).collect();
        Ok((
            with_passed_over(passes, &under_test)?,
            checks.iter().any(|(_, check)| check.undecided > 0),
        ))
    }

    /// A line per case and kernel, with the result nearest its tolerance. Returns whether each passed.
    fn on_suite(&self) -> Result<Vec<bool>> {
        if self.attention.options() != Options::default()
            || self.target.target_entropy.is_some()
            || self.input.layout() != AxisOrder::Bhnd
        {
            terminal::note("the attention options and --layout have no effect without an INPUT");
        }
        let under_test = self.under_test()?;
        let cases = suite::cases()?;
        let (mut lines, mut failures, mut passes) = (Vec::new(), Vec::new(), Vec::new());
        let bar = terminal::progress_bar(cases.len());
        for case in bar.wrap_iter(cases.iter()) {
            bar.set_message(case.name().to_owned());
            let outcomes =
                case.check(&under_test).with_context(|| format!("case {}", case.name()))?;
            for (kernel, outcome) in outcomes {
                let (cells, problems) = summarise(outcome);
                lines.push([vec![case.name().to_owned(), kernel.clone()], cells].concat());
                passes.push(problems.is_empty());
                failures.extend(
                    problems.iter().map(|problem| format!("{}, {kernel}: {problem}", case.name())),
                );
            }
        }
        drop(bar);
        ensure!(
            !passes.is_empty() || !passed_over(&under_test).is_empty(),
            "this device cannot run that kernel. `attnscope devices` lists its kernels"
        );
        print(format!("{}\n", heading(&under_test)))?;
        print(table(
            ["case", "kernel", "worst result", "error", "tolerance", "verdict"],
            3,
            lines,
        ))?;
        failures.iter().try_for_each(print)?;
        with_passed_over(passes, &under_test)
    }

    fn under_test(&self) -> Result<UnderTest> {
        let flags = &self.backend;
        let (gpu, levels) = match flags.choice(None)? {
            Choice::Auto => (flags.open_if_any()?, flags.levels()),
            Choice::Gpu => (Some(flags.open()?), Vec::new()),
            Choice::Cpu => (None, flags.levels()),
            Choice::Reference => bail!(
                "`validate` compares with the reference, so it cannot go with --backend reference"
            ),
        };
        Ok(UnderTest { gpu, kernel: flags.kernel, levels })
    }
}

/// A line for each backend.
fn heading(UnderTest { gpu, levels, .. }: &UnderTest) -> String {
    let levels: Vec<_> = levels.iter().map(ToString::to_string).collect();
    let gpu = gpu.as_ref().map(|gpu| ("gpu", describe_adapter(gpu)));
    let cpu = (!levels.is_empty())
        .then(|| ("cpu", format!("{} [{}]", describe_cpu(), levels.join(", "))));
    let line = |(name, hardware)| format!("backend {name} against the reference, on {hardware}");
    gpu.into_iter().chain(cpu).map(line).collect::<Vec<_>>().join("\n")
}

/// What failed a known problem, and so ran none of the cases.
fn passed_over(under_test: &UnderTest) -> Vec<PassedOver> {
    under_test.gpu.as_ref().map(Gpu::passed_over).unwrap_or_default()
}

/// Results stay right without a kernel that failed its known problem, but it did fail.
fn with_passed_over(mut passes: Vec<bool>, under_test: &UnderTest) -> Result<Vec<bool>> {
    for failure in passed_over(under_test) {
        print(failure)?;
        passes.push(false);
    }
    Ok(passes)
}

/// One kernel's cells in the suite's table, and a sentence on each thing that went wrong.
fn summarise(outcome: crate::Result<Vec<Check>>) -> (Vec<String>, Vec<String>) {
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
