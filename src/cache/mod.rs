//! Key-value caches for host tensors, above the backends that store them.

mod stream;

pub use stream::Stream;
