//! What became of an encoder. wgpu calls its callbacks once it has run, and drops them with it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, OnceLock};
use wgpu::CommandEncoder;

#[derive(Clone, Debug)]
pub struct Fate {
    encoder: u64,
    has_run: Arc<OnceLock<bool>>,
}

/// Unless it is told otherwise, its encoder was dropped.
struct Witness(Arc<OnceLock<bool>>);

impl Witness {
    fn saw_it_run(self) {
        _ = self.0.set(true);
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        _ = self.0.set(false);
    }
}

/// An encoder cannot be cloned, but it hashes by its identity.
fn identity(encoder: &CommandEncoder) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(encoder)
}

impl Fate {
    pub fn of(encoder: &CommandEncoder) -> Self {
        let has_run = Arc::<OnceLock<bool>>::default();
        let witness = Witness(has_run.clone());
        encoder.on_submitted_work_done(move || witness.saw_it_run());
        Self { encoder: identity(encoder), has_run }
    }

    /// Of an encoder that the library is about to submit.
    pub fn certain() -> Self {
        Self { encoder: 0, has_run: Arc::new(true.into()) }
    }

    /// None while it is held or running.
    pub fn has_run(&self) -> Option<bool> {
        self.has_run.get().copied()
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.has_run, &other.has_run)
    }

    pub fn is_of(&self, encoder: &CommandEncoder) -> bool {
        self.has_run().is_none() && self.encoder == identity(encoder)
    }
}
