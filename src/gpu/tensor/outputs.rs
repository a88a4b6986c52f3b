//! The tensors that a plan writes, and the checks on those that a caller gives.

use super::DeviceTensor;
use crate::error::{Error, Result};
use crate::spec::{CheckedMeasure, DType, Layout, Problem, Stats, search};

/// What a plan is to write.
#[derive(Clone, Debug, PartialEq)]
pub enum OutputKind {
    Results,
    /// One record a row, to be merged with others.
    Records,
    /// Its result, in `stats`, given each sequence's query and key lengths.
    Measure(CheckedMeasure, Vec<[usize; 2]>),
}

macro_rules! outputs {
    ($($(#[$doc:meta])* $name:ident),*) => {
        /// The tensors that a [`Plan`](crate::Plan) writes. Those that it does not write are `None`.
        ///
        /// Take them from [`Plan::allocate_outputs`](crate::Plan::allocate_outputs), or start from
        /// `Outputs::default()` and fill in ranges of your own buffers, with any strides.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct Outputs<T = DeviceTensor> {
            $($(#[$doc])* pub $name: Option<T>,)*
        }

        pub(crate) const NAMES: [&str; [$(stringify!($name)),*].len()] = [$(stringify!($name)),*];

        impl<T> Outputs<T> {
            fn from_fields([$($name),*]: [Option<T>; NAMES.len()]) -> Self {
                Self { $($name),* }
            }

            pub(crate) fn fields(&self) -> [(&'static str, Option<&T>); NAMES.len()] {
                [$((stringify!($name), self.$name.as_ref())),*]
            }
        }
    };
}

outputs! {
    /// `[B, H, Nq, Dv]`, in the type of `q`.
    out,
    /// f32 `[B, H, Nq, S]`: the `S` per-row statistics that were asked for, in the order of the
    /// [`Stats`] constants. `argmax` holds the bits of an i32.
    /// [`Plan::statistic`](crate::Plan::statistic) picks one out.
    stats,
    /// f32 `[B, H, Nq, Nk]`.
    weights,
    /// f32 `[B, H, Nk, S]`: the `S` per-key statistics that were asked for, in the same way.
    key_stats,
    /// From a cache, beside `key_stats`: i32 `[B, Hkv, Nk]`, the token that each column stands for.
    key_tokens,
    /// f32 `[H, 8]`. [`Plan::read_head_summaries`](crate::Plan::read_head_summaries) reads it.
    head_summary,
    /// f32 `[H, Nq]`.
    width_by_position,
    /// i32 `[B, H, Nq, K]`.
    top_keys,
    /// f32 `[B, H, Nq, K]`.
    top_weights,
    /// What [`Inputs::saved`](crate::Inputs::saved()) takes, if
    /// [`save_for_backward`](crate::Attention::save_for_backward) asked for it: about `Dv + 8` f32
    /// words a row, with a stride of 1. Their number and meaning may differ between versions.
    saved,
    /// From [`Gpu::plan_partial`](crate::Gpu::plan_partial): words like those of `saved`.
    partial,
    /// In the shape and type of `q`.
    d_q,
    /// In the shape and type of `k`.
    d_k,
    /// In the shape and type of `v`.
    d_v,
    /// f32, in the shape of `scores`.
    d_scores,
    /// f32, in the shape of `sink`.
    d_sink,
    /// f32, in the shape of `temperature`.
    d_temperature,
    /// f32, in the shape of `bias`, if [`Attention::gradients`](crate::Attention::gradients) asks for it.
    d_bias,
    /// The same for `alibi`.
    d_alibi,
    /// The same for `table_0`.
    d_table_0,
    /// The same for `table_1`.
    d_table_1,
    /// The same for `table_2`.
    d_table_2,
    /// The same for `table_3`.
    d_table_3
}

impl<T> Default for Outputs<T> {
    fn default() -> Self {
        Self::from_fields(Default::default())
    }
}

impl<T> Outputs<T> {
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&'static str, &T)> {
        self.fields().into_iter().filter_map(|(name, tensor)| Some((name, tensor?)))
    }

    pub(crate) fn get(&self, name: &str) -> Option<&T> {
        self.iter().find_map(|(known, tensor)| (known == name).then_some(tensor))
    }

    pub(crate) fn map<'s, U>(
        &'s self,
        mut convert: impl FnMut(&'static str, &'s T) -> U,
    ) -> Outputs<U> {
        Outputs::from_fields(self.fields().map(|(name, tensor)| Some(convert(name, tensor?))))
    }
}

impl Outputs<Layout> {
    pub(crate) fn of(problem: &Problem, kind: &OutputKind) -> Self {
        let floats = |shape: Vec<usize>| Layout::new(DType::F32, &shape);
        let only = |shape| Self { stats: Some(floats(shape)), ..Self::default() };
        let asked = problem.stats();
        let alone = |one: Stats| {
            asked.contains(one).then(|| Layout::new(one.dtype(), &problem.shape_of(one)))
        };
        let side_by_side = |some: Stats| {
            let (first, _) = some.named().next()?;
            Some(floats([problem.shape_of(first), vec![some.names().count()]].concat()))
        };
        let gradients = Self::from_fields(NAMES.map(|name| problem.gradient(name).cloned()));
        match kind {
            OutputKind::Records => {
                Self { partial: Some(problem.record_layout()), ..Self::default() }
            }
            OutputKind::Measure(measure @ CheckedMeasure::Temperatures(_), _) => Self {
                saved: Some(floats(problem.result_shape(search::PROGRESS_WORDS))),
                ..only(measure.shape(problem))
            },
            OutputKind::Measure(measure, _) => only(measure.shape(problem)),
            OutputKind::Results if !problem.runs_forward() => gradients,
            OutputKind::Results => Self {
                out: (problem.value_dim > 0)
                    .then(|| Layout::new(problem.dtype, &problem.result_shape(problem.value_dim))),
                stats: side_by_side(asked.per_row()),
                weights: alone(Stats::WEIGHTS),
                key_stats: side_by_side(asked.per_key()),
                head_summary: alone(Stats::HEAD_SUMMARY),
                width_by_position: alone(Stats::WIDTH_BY_POSITION),
                top_keys: alone(Stats::TOP_KEYS),
                top_weights: alone(Stats::TOP_WEIGHTS),
                saved: problem.options.saves.then(|| problem.record_layout()),
                ..gradients
            },
        }
    }
}

impl Outputs {
    pub(crate) fn check(&self, planned: &Outputs<Layout>) -> Result<()> {
        for ((name, found), (_, wanted)) in self.fields().into_iter().zip(planned.fields()) {
            let found = found.map(DeviceTensor::layout);
            Layout::require_like(name, found, wanted)?;
            if let Some(layout) = found.filter(|layout| !layout.is_one_to_one()) {
                let found = format!("strides {:?}", layout.strides());
                return Err(Error::argument(name, found, "a place of its own for each element"));
            }
        }
        check_records("saved", self.saved.as_ref())?;
        check_records("partial", self.partial.as_ref())
    }
}

/// Shaders step through a record a word at a time.
pub(crate) fn check_records(name: &'static str, records: Option<&DeviceTensor>) -> Result<()> {
    match records
        .map(|tensor| tensor.layout().strides())
        .filter(|strides| strides.last() != Some(&1))
    {
        Some(strides) => {
            Err(Error::argument(name, format!("strides {strides:?}"), "a last stride of 1"))
        }
        None => Ok(()),
    }
}

/// Fails if a tensor that is written shares bytes with any other.
pub(crate) fn check_apart<'a>(
    read: impl Iterator<Item = (&'static str, &'a DeviceTensor)>,
    written: impl Iterator<Item = (&'static str, &'a DeviceTensor)>,
) -> Result<()> {
    let all = read.map(|named| (named, false)).chain(written.map(|named| (named, true)));
    let mut all: Vec<_> = all.filter(|((_, tensor), _)| !tensor.bytes().is_empty()).collect();
    all.sort_by_key(|((_, tensor), _)| (tensor.buffer(), tensor.offset()));
    // Of those read and those written so far, the one that ends last.
    let mut open: [Option<(&'static str, &DeviceTensor)>; 2] = [None; 2];
    for ((name, tensor), is_written) in all {
        let mut rivals = open[usize::from(!is_written)..].iter().flatten();
        if let Some(&(other, _)) = rivals.find(|(_, other)| other.overlaps(tensor)) {
            let (output, other) = if is_written { (name, other) } else { (other, name) };
            return Err(Error::argument(
                output,
                format!("bytes that overlap `{other}`"),
                "a range of its own",
            ));
        }
        let last = &mut open[usize::from(is_written)];
        if last
            .is_none_or(|(_, last)| !last.overlaps(tensor) || last.bytes().end < tensor.bytes().end)
        {
            *last = Some((name, tensor));
        }
    }
    Ok(())
}
