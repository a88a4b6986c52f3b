//! What `attnscope bench` and the criterion benches both time.

mod case;
mod cost;
mod resident;

pub use case::{Case, Operation, named_cases};
pub use resident::Resident;
