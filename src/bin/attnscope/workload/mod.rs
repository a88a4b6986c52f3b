//! What `attnscope bench` and the criterion benches both time.

mod backward;
mod case;
pub mod clock;
mod cost;
pub mod data;
pub mod device;
mod feed;
pub mod host;
mod planned;
mod replay;
mod request;
mod resident;
mod sample;
mod streamed;
mod view;
mod whole_group;
mod whole_head;

pub use case::{Case, Operation, default_cases, large_cases_hint, named_cases, small_case};
pub use resident::{Place, Resident};
