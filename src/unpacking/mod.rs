//! Turns packed, paged and scaled keys into plain ones on the host, for the few calls that need it.

mod dense;
mod own_keys;
mod sequence;

pub use dense::DenseCall;
pub use own_keys::OwnKeys;
pub use sequence::SequenceKeys;
