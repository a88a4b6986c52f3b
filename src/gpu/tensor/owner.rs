//! Keeps the tensors and plans of one device away from another.
//!
//! wgpu knows a buffer by a number that holds only within its instance, and each device may have an
//! instance of its own. Given another's buffer, wgpu panics or takes a wrong one.

use super::DeviceTensor;
use crate::error::{Error, Result};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

/// The device that something lies on. It is unknown for the caller's own buffers.
#[derive(Clone, Debug, Default)]
pub struct Owner(Option<Arc<wgpu::Device>>);

impl Owner {
    pub fn of(device: &wgpu::Device) -> Self {
        #[allow(clippy::arc_with_non_send_sync, reason = "it is both, outside a browser")]
        Self(Some(Arc::new(device.clone())))
    }
}

/// Natively, devices of two instances can compare equal. But only one device shares its error scopes
/// with itself, so this makes an error on one handle and looks for it on the other.
fn is_one_device(one: &wgpu::Device, other: &wgpu::Device) -> bool {
    if one != other || cfg!(target_family = "wasm") {
        return one == other;
    }
    let [outer, inner] =
        [one, other].map(|device| device.push_error_scope(wgpu::ErrorFilter::Validation));
    let no_usage = wgpu::BufferUsages::empty();
    let invalid =
        wgpu::BufferDescriptor { label: None, size: 0, usage: no_usage, mapped_at_creation: false };
    drop(one.create_buffer(&invalid));
    let caught = std::pin::pin!(inner.pop()).poll(&mut Context::from_waker(Waker::noop()));
    drop(outer);
    matches!(caught, Poll::Ready(Some(_)))
}

impl Owner {
    /// Fails if the argument of this name is known to lie on another device.
    pub fn check(&self, name: &'static str, other: &Self) -> Result<()> {
        match (&self.0, &other.0) {
            (Some(own), Some(other)) if !Arc::ptr_eq(own, other) && !is_one_device(own, other) => {
                Err(Error::argument(name, "one of another device", "one made on this `Gpu`'s"))
            }
            _ => Ok(()),
        }
    }

    pub fn check_all<'a>(
        &self,
        mut tensors: impl Iterator<Item = (&'static str, &'a DeviceTensor)>,
    ) -> Result<()> {
        tensors.try_for_each(|(name, tensor)| self.check(name, &tensor.owner))
    }
}
