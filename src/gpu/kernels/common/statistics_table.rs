//! The table of statistics and the layout of a record, written out as WGSL constants.

use crate::gpu::dispatch::{Arguments, Interface};
use crate::spec::{DType, Stats, record};
use std::sync::{Arc, LazyLock};

/// Gives a shader `NAME_BIT` for each statistic, `NAME_WORD` for each weighted sum's place in a
/// record, and `RECORD_M` and so on for the other places.
#[derive(Clone, Debug)]
pub struct StatisticsTable;

static WGSL: LazyLock<Arc<str>> = LazyLock::new(|| {
    let integers = Stats::all().iter().filter(|statistic| statistic.dtype() == DType::I32);
    let fixed = [
        ("RECORD_M", record::M),
        ("RECORD_L", record::L),
        ("RECORD_T", record::T),
        ("RECORD_ARGMAX", record::ARGMAX),
        ("RECORD_TEMPERATURE", record::TEMPERATURE),
        ("RECORD_COUNT", record::COUNT),
        ("RECORD_WORDS", record::WORDS),
        ("INTEGER_STATISTICS", integers.collect::<Stats>().bits() as usize),
    ];
    let fixed = fixed.map(|(name, value)| (name.to_owned(), value));
    let bits = Stats::all().named().map(|(one, name)| (format!("{name}_BIT"), one.bits() as usize));
    let sums = Stats::all().weighted_sums().named();
    let words = sums.map(|(one, name)| (format!("{name}_WORD"), record::word_of(one)));
    let all = fixed.into_iter().chain(bits).chain(words);
    all.map(|(name, value)| format!("const {name} = {value}u;\n")).collect::<String>().into()
});

impl Interface for StatisticsTable {
    fn add_to(&self, arguments: &mut Arguments) {
        if arguments.is_first::<Self>() {
            arguments.generated.push(WGSL.clone());
        }
    }
}
