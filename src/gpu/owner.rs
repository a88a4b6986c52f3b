//! Keeps the tensors and plans of one device away from another.
//!
//! wgpu knows a buffer by a number that holds only within its instance, and each device that we
//! open may have an instance of its own. Given another's buffer, wgpu panics or takes a wrong one.

use super::{DeviceTensor, Gpu};
use crate::{Error, Result};
use std::sync::atomic::{AtomicUsize, Ordering};

/// The device that something lies on. It is unknown for the caller's own devices and buffers,
/// since two `Gpu`s may share one of those.
#[derive(Clone, Copy, Debug, Default)]
pub struct Owner(Option<usize>);

impl Owner {
    /// For a device that was opened just now.
    pub fn unique() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        Self(Some(NEXT.fetch_add(1, Ordering::Relaxed)))
    }
}

impl Gpu {
    pub(super) fn check_owner(&self, name: &'static str, owner: Owner) -> Result<()> {
        if self.shared.owner.0.zip(owner.0).is_some_and(|(own, other)| own != other) {
            return Err(Error::argument(name, "one of another `Gpu`", "one made with this `Gpu`"));
        }
        Ok(())
    }

    pub(super) fn check_owners<'a>(
        &self,
        mut tensors: impl Iterator<Item = (&'static str, &'a DeviceTensor)>,
    ) -> Result<()> {
        tensors.try_for_each(|(name, tensor)| self.check_owner(name, tensor.owner))
    }
}
