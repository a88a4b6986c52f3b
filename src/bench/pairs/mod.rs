//! What a feature costs: pairs of calls that do the same work, with a feature and without it.

mod cache;
mod cache_step;
mod call;
mod comparison;
mod paged_call;
mod variant_call;

pub use comparison::{Comparison, SideTime};

use super::case::small_case;
use super::workload::check_host_room;
use super::{Case, Operation, Timing};
use crate::front_end::{AnyBackend, Context, ErrorKind, Options, Result, bail, ensure};
use crate::{CacheType, DType, Stats};
use cache_step::{RepeatedStep, Setup, Tokens};
use paged_call::PagedCall;
use std::num::NonZeroUsize;
use variant_call::{MORE, Variant};

const PAGE_SIZE: usize = 16;

/// What sets a [`Pair`]'s subject apart from its baseline.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Feature {
    /// A plain call reads shuffled pages, and not dense tensors.
    Pages,
    /// One sequence steps in a cache whose others are idle, and not in a cache of its own.
    IdleSlots,
    /// The sequences are forks of one prefix, and not copies of it.
    SharedPrefix,
    /// The cache stores this type, and not that of the inputs.
    Quantised(CacheType),
    Variant(Variant),
}

/// Two ways to do the same causal attention, to be timed in turn.
///
/// ```
/// use attnscope::{bench::Pair, front_end::AnyBackend};
///
/// let mut pair = Pair::named("shared-prefix")?;
/// pair.case.keys = 65;
/// let comparison = pair.measure(&AnyBackend::cpu(), std::num::NonZeroUsize::new(3))?;
/// assert!(comparison.memory_ratio().is_some_and(|ratio| ratio < 0.5));
/// # Ok::<(), attnscope::front_end::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Pair {
    /// Its name, type and shape, which may be changed. `keys` counts a step's own tokens too.
    pub case: Case,
    feature: Feature,
}

/// One of a pair's two calls, with its inputs in place.
trait Side {
    /// Runs once, and gives a line for each sampled result that differs from the reference.
    fn mismatches(&mut self) -> Result<Vec<String>>;

    /// Runs once.
    fn time(&mut self) -> Result<Timing>;

    fn kernel(&self) -> String;

    /// The memory of its cache's keys and values, if it has a cache.
    fn bytes(&self) -> Option<u64>;
}

impl Pair {
    /// `"pages"`, `"idle-slots"`, `"shared-prefix"`, `"q8"` and `"q4"`.
    pub fn for_serving() -> Vec<Self> {
        let pair = |name, feature, shape: Case| Self {
            case: Case { name, dtype: DType::F16, options: Self::options(), ..shape },
            feature,
        };
        let decode = small_case("decode");
        let long_decode = Case { keys: 32_768, ..decode };
        vec![
            pair("pages", Feature::Pages, decode),
            pair("idle-slots", Feature::IdleSlots, Case { batch: 8, ..small_case("causal") }),
            pair("shared-prefix", Feature::SharedPrefix, Case { batch: 16, keys: 4097, ..decode }),
            pair("q8", Feature::Quantised(CacheType::Q8), long_decode),
            pair("q4", Feature::Quantised(CacheType::Q4), long_decode),
        ]
    }

    /// `"mask-function"`, `"score-function"`, `"documents"`, `"more-documents"`, `"dropout"` and
    /// `"top-keys"`.
    pub fn for_variants() -> Vec<Self> {
        let pair = |name, variant, shape: Case| Self {
            case: Case { name, options: Self::options(), ..shape },
            feature: Feature::Variant(variant),
        };
        let causal = Case { queries: 2048, keys: 2048, ..small_case("causal") };
        // Not a multiple of a tile, since real documents are not.
        let documents = Case { batch: 16, heads: 2, queries: 500, keys: 500, ..causal };
        let operation = Operation::Attention { kv_heads: 2, head_dim: 64, value_dim: 64 };
        vec![
            pair("mask-function", Variant::MaskFunction, causal),
            pair("score-function", Variant::ScoreFunction, causal),
            pair("documents", Variant::Documents, Case { operation, ..documents }),
            pair("more-documents", Variant::MoreDocuments, Case { operation, ..documents }),
            pair("dropout", Variant::Dropout, causal),
            pair("top-keys", Variant::TopKeys, causal),
        ]
    }

    /// One of [`for_serving`](Self::for_serving) or [`for_variants`](Self::for_variants).
    pub fn named(name: &str) -> Result<Self> {
        let all = [Self::for_serving(), Self::for_variants()].concat();
        let found = all.iter().find(|pair| pair.case.name.eq_ignore_ascii_case(name));
        found.copied().with_context(|| {
            let names = Vec::from_iter(all.iter().map(|pair| pair.case.name)).join(", ");
            format!("no pair is named {name:?}: choose from {names}")
        })
    }

    /// What results call its subject and its baseline.
    pub fn labels(&self) -> [String; 2] {
        let Case { batch, dtype, .. } = self.case;
        match self.feature {
            Feature::Pages => [format!("pages of {PAGE_SIZE}"), "dense".into()],
            Feature::IdleSlots => [format!("1 slot of {batch}"), "alone".into()],
            Feature::SharedPrefix => ["forks".into(), "copies".into()],
            Feature::Quantised(stored) => [stored.to_string(), dtype.to_string()],
            Feature::Variant(variant) => match variant {
                Variant::MaskFunction | Variant::ScoreFunction => {
                    ["function", "built in"].map(Into::into)
                }
                Variant::Documents => [format!("{batch} documents"), "batch".into()],
                Variant::MoreDocuments => {
                    [format!("{} documents", MORE * batch), batch.to_string()]
                }
                Variant::Dropout | Variant::TopKeys => ["with", "without"].map(Into::into),
            },
        }
    }

    /// Checks both calls, and then times them in turn for `rounds` rounds. The default is as many as
    /// fit in two seconds, and at least 5.
    ///
    /// A wrong result is an [`ErrorKind::Wrong`]. If the pair is too large, the error says that it
    /// [does not fit](crate::front_end::Error::does_not_fit).
    pub fn measure(
        &self,
        backend: &AnyBackend,
        rounds: Option<NonZeroUsize>,
    ) -> Result<Comparison> {
        self.check()?;
        if matches!(backend, AnyBackend::Reference) {
            bail!("the reference checks a pair, so it cannot be timed on one");
        }
        let more = if self.feature == Feature::Variant(Variant::MoreDocuments) { MORE } else { 1 };
        check_host_room(&[Case { batch: self.case.batch.saturating_mul(more), ..self.case }])?;
        let mut sides = self.load(backend)?;
        let mut wrong = Vec::new();
        for (side, label) in sides.iter_mut().zip(self.labels()) {
            wrong.extend(side.mismatches()?.into_iter().map(|line| format!("{label}, {line}")));
        }
        if !wrong.is_empty() {
            return Err(ErrorKind::Wrong(wrong).into());
        }
        Comparison::take(self, &mut sides, rounds)
    }

    /// Those of an engine, which asks for no statistics.
    fn options() -> Options {
        Options { causal: true, stats: Some(Stats::empty()), ..Options::default() }
    }

    fn check(&self) -> Result<()> {
        let case = &self.case;
        case.check()?;
        let is_plain = !(case.ragged || case.streamed || case.backward);
        ensure!(
            is_plain && case.operation != Operation::Softmax && case.options == Self::options(),
            "only the name, the type and the sizes of a pair's case can be changed"
        );
        ensure!(case.queries <= case.keys, "a pair's keys include its queries' own");
        ensure!(
            case.queries == case.keys
                || !matches!(
                    self.feature,
                    Feature::Variant(Variant::Documents | Variant::MoreDocuments)
                ),
            "a document has as many queries as keys"
        );
        // Refuses heads that do not go together, before any time is spent on data.
        crate::spec::Problem::new(&case.options.attention(), &case.layouts())?;
        Ok(())
    }

    fn load(&self, backend: &AnyBackend) -> Result<[Box<dyn Side>; 2]> {
        let case = self.case;
        let copies = Setup::new(case);
        let [subject, baseline] = match self.feature {
            Feature::Pages => {
                let calls = PagedCall::paged_and_dense(backend, &case)?;
                return Ok(calls.map(|call| Box::new(call) as _));
            }
            Feature::Variant(variant) => {
                return Ok(variant.load(backend, &case)?.map(|call| Box::new(call) as _));
            }
            Feature::IdleSlots => {
                let alone = Setup::new(Case { batch: 1, ..case });
                [Setup { idle: case.batch - 1, ..alone }, Setup { is_packed: false, ..alone }]
            }
            Feature::SharedPrefix => [Setup { forks: true, ..copies }, copies],
            Feature::Quantised(stored) => [Setup { stored: Some(stored), ..copies }, copies],
        };
        let tokens = Tokens::random(&subject)?;
        let load = |setup| RepeatedStep::new(backend, setup, &tokens).map(Box::new);
        Ok([load(subject)?, load(baseline)?])
    }
}
