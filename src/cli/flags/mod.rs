//! The groups of flags that several commands share, each with what it means to the library.
//!
//! Each flag's comment is its `--help`, which is the only list of flags that users get. Keep it to
//! one paragraph, so that a command can replace all of it with `Arg::help`.

mod attention;
mod backend;
mod cache;
mod input;
mod target;

pub use attention::{AttentionFlags, stats_help};
pub use backend::{BackendFlags, Choice, MatrixFlags};
pub use cache::CacheFlags;
pub use input::{InputFlags, load};
pub use target::TargetFlag;

use crate::DType;
use clap::builder::{PossibleValuesParser, TypedValueParser};

/// Parses the name of one of `choices`, and lists them all in `--help`.
pub fn one_of<T>(choices: Vec<T>, name: fn(&T) -> String) -> impl TypedValueParser<Value = T>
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

/// Parses the name of a type that inputs can be stored in.
pub fn float_type() -> impl TypedValueParser<Value = DType> {
    one_of(vec![DType::F32, DType::F16, DType::BF16], DType::to_string)
}
