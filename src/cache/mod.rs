//! Key-value caches for host tensors, above the backends that store them.

mod stream;
#[cfg(test)]
mod tests;

pub use stream::Stream;
