//! What `attnscope bench` and the criterion benches both time.

mod backward;
mod case;
pub mod clock;
mod cost;
pub mod data;
pub mod device;
mod planned;
mod replay;
mod resident;
mod sample;
mod streamed;
mod whole_group;
mod whole_head;

pub use case::{Case, Operation, default_cases, large_cases_hint, named_cases, small_case};
pub use resident::Resident;
