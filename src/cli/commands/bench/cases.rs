//! The flags that pick benchmark cases and change them.

use crate::DType;
use crate::bench::{Case, Operation, Pair};
use crate::cli::flags::{AttentionFlags, float_type, one_of};
use crate::cli::terminal;
use crate::front_end::{AnyBackend, Options};
use anyhow::Result;
use clap::builder::RangedU64ValueParser;

#[derive(clap::Args)]
pub struct CaseFlags {
    /// The cases to run, separated by commas [default: the first thirteen, or eight without a
    /// hardware GPU; with a shape flag, one case named custom that is made from prefill]
    #[arg(long, value_name = "NAME", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = one_of(Case::all(), |case| case.name.into()))]
    case: Vec<Case>,
    /// In place of the cases, time pairs that show what pages, idle slots, a shared prefix and a
    /// quantised cache cost or save. The shape flags apply, and the attention flags do not
    /// [default: all five]
    #[arg(long, value_name = "PAIR", value_delimiter = ',', ignore_case = true, num_args = 0..=1)]
    #[arg(value_parser = one_of(Pair::for_serving(), |pair| pair.case.name.into()))]
    #[arg(conflicts_with_all = ["case", "wgsl", "AttentionFlags"])]
    serving: Option<Vec<Pair>>,
    /// The same for score and mask functions, packed documents, dropout and top keys [default: all six]
    #[arg(long, value_name = "PAIR", value_delimiter = ',', ignore_case = true, num_args = 0..=1)]
    #[arg(value_parser = one_of(Pair::for_variants(), |pair| pair.case.name.into()))]
    #[arg(conflicts_with_all = ["case", "wgsl", "AttentionFlags", "serving"])]
    variants: Option<Vec<Pair>>,
    /// The storage types to run each case in, separated by commas [default: f32, or f16 with
    /// --serving]
    #[arg(long, value_name = "TYPE", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = float_type())]
    dtype: Vec<DType>,
    #[command(flatten)]
    shape: Shape,
    #[command(flatten)]
    attention: AttentionFlags,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Shape, in place of the case's own")]
struct Shape {
    /// The number of sequences, or of requests in `ragged`
    #[arg(long, value_name = "B", value_parser = size())]
    batch: Option<usize>,
    /// The number of query heads
    #[arg(long, value_name = "H", value_parser = size())]
    heads: Option<usize>,
    /// The number of key and value heads, which must divide that of the query heads. It follows
    /// --heads unless the case groups its heads
    #[arg(long, value_name = "HKV", value_parser = size())]
    kv_heads: Option<usize>,
    /// The queries of each sequence. In `ragged` it is the most that a request has, and in `stream`
    /// the tokens of a step
    #[arg(long, value_name = "NQ", value_parser = size())]
    queries: Option<usize>,
    /// The keys of each sequence. In `ragged` the lengths run from 1/32 of it to all of it. In
    /// `stream` it is the size of the cache, unless --window sets that
    #[arg(long, value_name = "NK", value_parser = size())]
    keys: Option<usize>,
    /// The features of each head of q and k
    #[arg(long, value_name = "D", value_parser = size())]
    head_dim: Option<usize>,
    /// The features of each head of v. It follows --head-dim
    #[arg(long, value_name = "DV", value_parser = size())]
    value_dim: Option<usize>,
}

impl CaseFlags {
    pub fn cases(&self, backend: &AnyBackend) -> Result<Vec<Case>> {
        let given = self.attention.options();
        let chosen = if !self.case.is_empty() {
            self.case.clone()
        } else if self.shape == Shape::default() {
            let (mut cases, hint) = Case::suited_to(backend);
            hint.into_iter().for_each(terminal::note);
            if let Err(reason) = given.check_for_stream() {
                terminal::note(format!("the case `stream` is left out: {reason}"));
                cases.retain(|case| !case.streamed);
            }
            cases
        } else {
            vec![Case { name: "custom", ..Case::named("prefill")? }]
        };
        let changed = |case: Case| {
            Case { options: overlay(given, case.options), ..self.shape.apply(case) }
                .with_window(given.window)
                .with_differentiable_stats()
        };
        let chosen: Vec<_> = chosen.into_iter().map(changed).collect();
        self.note_flags_without_effect(&chosen);
        Ok(chosen.into_iter().flat_map(|case| self.in_each_type(case)).collect())
    }

    /// What `--serving` or `--variants` asks for, if one is given.
    pub fn pairs(&self) -> Option<Vec<Pair>> {
        let (named, all) = match (&self.serving, &self.variants) {
            (Some(named), _) => (named.clone(), Pair::for_serving()),
            (_, named) => (named.clone()?, Pair::for_variants()),
        };
        let mut pairs = Vec::new();
        for mut pair in if named.is_empty() { all } else { named } {
            let shaped = self.shape.apply(pair.case);
            for case in self.in_each_type(shaped) {
                pair.case = Case { queries: case.queries.min(case.keys), ..case };
                pairs.push(pair);
            }
        }
        Some(pairs)
    }

    fn in_each_type(&self, case: Case) -> Vec<Case> {
        let types = if self.dtype.is_empty() { &[case.dtype][..] } else { &self.dtype };
        types.iter().map(|&dtype| Case { dtype, ..case }).collect()
    }

    fn note_flags_without_effect(&self, cases: &[Case]) {
        let given = self.attention.options();
        let true_of_all = |sentence: &&str| {
            cases.iter().all(|case| case.options.without_effect(false).any(|s| s == *sentence))
        };
        given.without_effect(false).filter(true_of_all).for_each(terminal::note);
        if cases.iter().any(|case| case.options.stats() != given.stats()) {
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
