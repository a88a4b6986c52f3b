//! A suite of calls that checks a machine's kernels against the f64 reference. It covers every
//! operation, type and option, with their gradients. It needs the feature `bench`.
//!
//! ```
//! use attnscope::Cpu;
//! use attnscope::suite::{self, UnderTest};
//!
//! let under_test = UnderTest { gpu: None, kernel: None, levels: Cpu::levels() };
//! let case = &suite::cases()?[0];
//! for (level, checks) in case.check(&under_test)? {
//!     assert!(checks?.iter().all(|check| check.passed()), "{} fails on {level}", case.name());
//! }
//! # Ok::<(), attnscope::front_end::Error>(())
//! ```

mod case;
mod cases;
mod under_test;

pub use case::Case;
pub use cases::cases;
pub use under_test::UnderTest;
