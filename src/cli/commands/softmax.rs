//! `attnscope softmax`.

use crate::cli::flags::{self, AttentionFlags, BackendFlags, InputFlags, TargetFlag};
use crate::cli::interrupt;
use crate::cli::output::{describe_inputs, gradient_table, head_table, out_file, report_written};
use crate::cli::table::{HEADER_LINES, bar, table};
use crate::cli::terminal::print;
use crate::files::Operation;
use crate::front_end::text::number;
use crate::front_end::{HeadTable, is_gradient};
use crate::{Output, Stats, Tensor};
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;
use std::str::FromStr;

/// The longest row from a file whose weights are printed one by one.
const LONGEST_PRINTED_ROW: usize = 64;
/// The length of the bar for a weight of 1. It is fixed, so that runs can be compared by eye.
const BAR_CELLS: usize = 48;

/// Take the masked softmax of given scores
///
/// The input holds scores [..., Nq, Nk], or one row; a lone .npy file needs no name. A score at or
/// below -1e8, or the lowest of its type, hides its key. The input may also hold mask (true is
/// visible), bias, temperature, sink, alibi, key_lengths and query_lengths. It takes no defaults
/// from a capture's metadata.
///
/// With d_weights, d_entropy or d_lse, a loss's gradients for those results, it also gives d_scores,
/// and d_sink and d_temperature if the input holds those tensors.
#[derive(clap::Args)]
#[command(mut_arg("files", |files| files.required_unless_present("values")))]
#[command(mut_arg("ignore_metadata", |flag| flag.hide(true)))]
#[command(mut_arg("dropout", |flag| flag.hide(true)))]
#[command(mut_arg("seed", |flag| flag.hide(true)))]
#[command(after_help = "Examples:\n  \
    attnscope softmax --values 3,2.1,-0.8 --temperature 0.5\n  \
    attnscope softmax scores.npy --causal --softmax1 --stats entropy,sink_mass --out weights.npz")]
pub struct Softmax {
    /// One row of scores in one argument, separated by commas or spaces; -inf hides a key. It also
    /// takes a row as Python, NumPy or PyTorch prints it, such as 'tensor([1., -inf])'. It cannot go
    /// with a `scores` tensor
    #[arg(long, value_name = "A,B,...", allow_hyphen_values = true)]
    values: Option<Values>,
    /// Write the weights, the statistics, any gradients and any solved temperatures to a
    /// .safetensors or .npz file.
    /// It appears only once it is complete, and never replaces an input, a .npy file, or a
    /// file that holds q, k, v, scores, mask, bias or d_out
    #[arg(long, short, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    input: InputFlags,
    #[command(flatten)]
    attention: AttentionFlags,
    #[command(flatten)]
    target: TargetFlag,
    #[command(flatten)]
    backend: BackendFlags,
}

#[derive(Clone)]
struct Values(Vec<f32>);

impl FromStr for Values {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let list = without_brackets(text);
        ensure!(!list.contains(['[', ']']), "expected one row in one pair of brackets");
        // Typeset text has a minus sign or a dash for `-`.
        let list = list.strip_suffix(',').unwrap_or(list).replace(['\u{2212}', '\u{2013}'], "-");
        let list = list.replace('∞', "inf");
        let fields: Vec<Vec<_>> =
            list.split(',').map(|field| field.split_whitespace().collect()).collect();
        ensure!(fields.iter().all(|words| !words.is_empty()), "a number is missing");
        ensure!(
            fields.len() == 1 || fields.iter().all(|words| words.len() == 1),
            "separate the numbers by commas or by spaces, and write decimals with a point"
        );
        let parse = |word: &str| {
            let score: f32 =
                word.parse().ok().with_context(|| format!("{word:?} is not a number"))?;
            let overflows = score == f32::INFINITY && word.contains(|c: char| c.is_ascii_digit());
            ensure!(!overflows, "{word} is too large for f32");
            Ok(score)
        };
        Ok(Self(fields.into_iter().flatten().map(parse).collect::<Result<_>>()?))
    }
}

/// The inside of a list as Python, NumPy or PyTorch prints it: `(1, 2)`, `[[1 2]]` or
/// `tensor([1., 2.], dtype=torch.float16)`.
fn without_brackets(text: &str) -> &str {
    let text = text.trim();
    let between = |open, close| text.strip_prefix(open)?.strip_suffix(close);
    let argument = between("array([", ')').or(between("tensor([", ')'));
    let list = argument.and_then(|rest| Some(rest.rsplit_once(']')?.0));
    list.or(between("[", ']')).or(between("(", ')')).map_or(text, without_brackets)
}

impl Softmax {
    pub fn execute(self) -> Result<()> {
        let typed = self.values.is_some();
        let is_number = |file: &PathBuf| {
            file.to_string_lossy().trim_matches(['[', ']']).parse::<Values>().is_ok()
        };
        let is_split = typed && self.input.files.iter().any(is_number);
        let files = self.input.open(Some("scores")).map_err(|error| match is_split {
            true => error.context("--values takes one argument, so quote a list with spaces"),
            false => error,
        })?;
        let out = out_file(self.out.as_deref(), &files)?;
        if typed {
            ensure!(
                !files.has("scores"),
                "`scores` is given twice, by --values and by a file: keep one"
            );
        } else {
            files.operation(&[Operation::Softmax])?;
        }
        let options = self.attention.options();
        let mut inputs = flags::load(files, Operation::Softmax, &options)?;
        if let Some(Values(values)) = self.values {
            inputs.scores = Some(values.into());
        }

        let (attention, backend) = (options.attention(), self.backend.select()?);
        let solved = self.target.solve(&attention, backend.as_dyn(), &mut inputs)?;
        let output = super::compute(&backend, &attention, &inputs)?;
        let results = self.target.results(&inputs, &output);
        if let Some(out) = &out {
            interrupt::write_whole(out, |draft| draft.write_tensors(&results))?;
        }
        print(format!("{}\n{}", backend.describe([&output]), describe_inputs(&inputs)))?;
        print(format!("mask: {}\n", options.describe_mask(&inputs)))?;
        let scores = inputs.scores.as_ref().expect("the softmax ran");
        print(match *scores.shape() {
            [keys] if typed || keys <= LONGEST_PRINTED_ROW => {
                row_tables(scores, &output, &results)?
            }
            _ => head_table(HeadTable::new(&attention, &inputs, &output)?),
        })?;
        gradient_table(&results).iter().try_for_each(print)?;
        solved.iter().try_for_each(print)?;
        report_written(out.as_ref(), &results)
    }
}

/// Each key's weight, then the row's statistics.
fn row_tables(
    scores: &Tensor<'_>,
    output: &Output,
    results: &[(&str, Tensor<'_>)],
) -> Result<String> {
    let weights = output.weights()?;
    let mut header = vec!["key", "score", "weight"];
    let keys = scores.to_f32().into_iter().zip(&weights).enumerate();
    let mut lines: Vec<_> = keys
        .map(|(key, (score, &weight))| {
            vec![key.to_string(), number(score.into()), number(weight.into())]
        })
        .collect();

    let mut statistics: Vec<[String; 2]> = Vec::new();
    for &(name, ref tensor) in results {
        let values = tensor.to_f32().mapv(f64::from);
        match name {
            "weights" => {}
            _ if name == "d_scores" || Stats::all().per_key().names().any(|stat| stat == name) => {
                header.push(name);
                lines.iter_mut().zip(&values).for_each(|(line, &x)| line.push(shown(name, x)));
            }
            _ if is_gradient(name) => {}
            // Its other fields repeat the row's own statistics.
            "head_summary" => statistics.extend(
                output
                    .head_summaries()?
                    .iter()
                    .map(|head| ["entropy_share".into(), number(head.entropy_share.into())]),
            ),
            "top_keys" | "top_weights" => {
                let listed = Vec::from_iter(values.iter().map(|&x| shown(name, x)));
                statistics.push([name.into(), listed.join(", ")]);
            }
            _ => statistics.extend(values.iter().map(|&x| [name.into(), shown(name, x)])),
        }
        if name == "entropy" {
            statistics.extend(values.iter().map(|x| ["width".into(), number(x.exp())]));
        }
    }

    let keys = table(header, 0, lines);
    let mut lines: Vec<_> = keys.lines().map(String::from).collect();
    for (line, &weight) in lines.iter_mut().skip(HEADER_LINES).zip(&weights) {
        *line = format!("{line}  {}", bar(weight, BAR_CELLS)).trim_end().into();
    }
    if !statistics.is_empty() {
        lines.push(format!("\n{}", table(["statistic", "value"], 1, statistics)));
    }
    Ok(lines.join("\n"))
}

fn shown(statistic: &str, value: f64) -> String {
    match statistic {
        "argmax" | "top_keys" if value < 0.0 => "none".into(),
        "argmax" | "top_keys" | "visible_keys" | "visible_queries" => value.to_string(),
        _ => number(value),
    }
}
