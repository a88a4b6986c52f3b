//! The flags that pick benchmark cases and change them.

use crate::options::Options;
use crate::terminal;
use crate::workload::{
    Case, Operation, Place, default_cases, large_cases_hint, named_cases, small_case,
};
use attnscope::DType;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};

const FLOAT_TYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

#[derive(clap::Args)]
pub struct CaseFlags {
    /// The cases to run [default: all, or the first eight without a hardware GPU; with a shape
    /// flag, one case made from prefill]
    #[arg(long, value_name = "NAME", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = one_of(named_cases(), |case| case.name.into()))]
    case: Vec<Case>,
    /// The storage types to run each case in
    #[arg(
        long,
        value_name = "TYPE",
        value_delimiter = ',',
        ignore_case = true,
        default_value = "f32"
    )]
    #[arg(value_parser = one_of(FLOAT_TYPES.into(), DType::to_string))]
    dtype: Vec<DType>,
    #[command(flatten)]
    shape: Shape,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Shape, in place of the case's own")]
struct Shape {
    /// Sequences, or the requests of a ragged case
    #[arg(long, value_name = "B", value_parser = size())]
    batch: Option<usize>,
    /// Query heads
    #[arg(long, value_name = "H", value_parser = size())]
    heads: Option<usize>,
    /// Key and value heads; follows --heads unless the case groups its heads
    #[arg(long, value_name = "HKV", value_parser = size())]
    kv_heads: Option<usize>,
    /// Queries per sequence
    #[arg(long, value_name = "NQ", value_parser = size())]
    queries: Option<usize>,
    /// Keys per sequence
    #[arg(long, value_name = "NK", value_parser = size())]
    keys: Option<usize>,
    /// Features of q and k
    #[arg(long, value_name = "D", value_parser = size())]
    head_dim: Option<usize>,
    /// Features of v; follows --head-dim
    #[arg(long, value_name = "DV", value_parser = size())]
    value_dim: Option<usize>,
}

impl CaseFlags {
    pub fn cases(&self, place: &Place) -> Vec<Case> {
        let chosen = if !self.case.is_empty() {
            self.case.clone()
        } else if self.shape == Shape::default() {
            large_cases_hint(place).into_iter().for_each(terminal::note);
            let mut cases = default_cases(place);
            if let Err(reason) = self.options.check_for_stream() {
                terminal::note(format!("the case `stream` is left out: {reason}"));
                cases.retain(|case| !case.streamed);
            }
            cases
        } else {
            vec![Case { name: "custom", ..small_case("prefill") }]
        };
        let changed = |case: Case| {
            Case { options: overlay(self.options, case.options), ..self.shape.apply(case) }
                .with_window(self.options.window)
                .with_differentiable_stats()
                .as_run_on(place)
        };
        let chosen: Vec<_> = chosen.into_iter().map(changed).collect();
        self.note_idle_flags(&chosen);
        let in_each_type = |case: Case| self.dtype.iter().map(move |&dtype| Case { dtype, ..case });
        chosen.into_iter().flat_map(in_each_type).collect()
    }

    fn note_idle_flags(&self, cases: &[Case]) {
        let idle_in_all = |sentence: &&str| {
            cases.iter().all(|case| case.options.idle_flags(false).any(|s| s == *sentence))
        };
        self.options.idle_flags(false).filter(idle_in_all).for_each(terminal::note);
        if cases.iter().any(|case| case.options.stats() != self.options.stats()) {
            terminal::note("of --stats, only entropy and lse have an effect on a backward case");
        }
        let Shape { kv_heads, head_dim, value_dim, .. } = self.shape;
        if kv_heads.or(head_dim).or(value_dim).is_some()
            && cases.iter().all(|case| case.operation == Operation::Softmax)
        {
            terminal::note("--kv-heads, --head-dim and --value-dim have no effect on a softmax");
        }
    }
}

impl Shape {
    fn apply(&self, case: Case) -> Case {
        let heads = self.heads.unwrap_or(case.heads);
        let operation = match case.operation {
            Operation::Attention { kv_heads, head_dim, value_dim } => Operation::Attention {
                kv_heads: self.kv_heads.unwrap_or(if kv_heads == case.heads {
                    heads
                } else {
                    kv_heads
                }),
                head_dim: self.head_dim.unwrap_or(head_dim),
                value_dim: self.value_dim.or(self.head_dim).unwrap_or(value_dim),
            },
            Operation::Softmax => Operation::Softmax,
        };
        Case {
            operation,
            heads,
            batch: self.batch.unwrap_or(case.batch),
            queries: self.queries.unwrap_or(case.queries),
            keys: self.keys.unwrap_or(case.keys),
            ..case
        }
    }
}

/// The user's options, with the case's mask rules where the user gave none.
fn overlay(user: Options, case: Options) -> Options {
    Options {
        lookahead: user.lookahead().or(case.lookahead()),
        window: user.window.or(case.window),
        keep_first: user.keep_first.or(case.keep_first),
        ..user
    }
}

fn size() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u32::MAX.into())
}

/// Parses the name of one of `choices`, and lists them all in `--help`.
fn one_of<T>(choices: Vec<T>, name: fn(&T) -> String) -> impl TypedValueParser<Value = T>
where
    T: Copy + Send + Sync + 'static,
{
    PossibleValuesParser::new(choices.iter().map(name)).map(move |given| {
        *choices
            .iter()
            .find(|choice| name(choice).eq_ignore_ascii_case(&given))
            .expect("clap checked it")
    })
}
