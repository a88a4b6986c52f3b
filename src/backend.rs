//! What every backend does with a call that passed the checks.

use crate::error::Result;
use crate::paging::SavedSequence;
use crate::spec::{CacheConfig, CheckedMeasure, Output, Partial, Request, Step};
use ndarray::ArrayD;
use std::pin::Pin;

/// Results that may still be on their way from a device.
#[cfg(not(target_family = "wasm"))]
pub type Pending<T> = Pin<Box<dyn Future<Output = Result<T>> + Send>>;
#[cfg(target_family = "wasm")]
pub type Pending<T> = Pin<Box<dyn Future<Output = Result<T>>>>;

/// For a backend that has its result already.
pub fn at_once<T: Send + 'static>(result: T) -> Result<Pending<T>> {
    Ok(Box::pin(std::future::ready(Ok(result))))
}

/// Something that runs attention: [`Gpu`](crate::Gpu), [`Cpu`](crate::Cpu) or
/// [`Reference`](crate::Reference).
///
/// Calls take `&dyn Backend`, so the choice can wait until run time. The trait is sealed.
pub trait Backend: Sealed + std::fmt::Debug + wgpu::WasmNotSendSync {}

/// A supertrait's methods can be called from any crate, so this one asks for what only ours has.
pub trait Sealed {
    #[doc(hidden)]
    fn executor(&self, _: Private) -> &dyn Execute;
}

pub struct Private;

/// Starting a call may fail, and so may waiting for it.
pub trait Execute: wgpu::WasmNotSendSync {
    /// Whether it takes every call as given, since it loses nothing to large logits.
    fn is_exact(&self) -> bool {
        false
    }

    fn run(&self, requests: &[Request<'_>]) -> Result<Pending<Vec<Output>>>;

    /// In the shape that [`CheckedMeasure::shape`] gives.
    fn measure(
        &self,
        request: &Request<'_>,
        measure: &CheckedMeasure,
    ) -> Result<Pending<ArrayD<f32>>>;

    /// Each row's record over the request's keys.
    fn partial(&self, request: &Request<'_>) -> Result<Pending<Vec<f32>>>;

    /// Each row's record over all the parts' keys.
    fn merge(&self, parts: &[Partial]) -> Result<Pending<Vec<f32>>>;

    /// Merges the parts, adds the sink and normalises.
    fn finish(&self, parts: &[Partial]) -> Result<Pending<Output>>;

    fn stream(&self, config: &CacheConfig) -> Result<Box<dyn Streaming>>;
}

/// A backend's cache. Each change has passed [`PageTable::check`](crate::paging::PageTable::check),
/// and an error leaves the cache as it was.
pub trait Streaming: wgpu::WasmNotSendSync {
    /// The request's problem is that of the step's chunk.
    fn push(&mut self, request: &Request<'_>, step: &Step) -> Result<Pending<Output>>;

    /// They are different sequences.
    fn fork(&mut self, from: usize, to: usize) -> Result<()>;

    fn truncate(&mut self, sequence: usize, tokens: u64) -> Result<()>;

    fn save(&mut self, sequence: usize) -> Result<Pending<SavedSequence>>;

    /// `saved` has been [fitted](SavedSequence::fitted_to) to the cache.
    fn resume(&mut self, sequence: usize, saved: &SavedSequence) -> Result<()>;

    /// The memory that its keys and values take.
    fn bytes(&self) -> u64;
}
