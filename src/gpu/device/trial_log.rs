//! The known problems that a device has been given, and how each went.

use crate::gpu::kernels::Kernel;
use crate::spec::{DType, PassedOver};
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use wgpu::Features;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trial {
    /// One that changes how the portable kernels read or sum.
    Feature(Features),
    Matrices(Kernel, DType, MatrixPass),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MatrixPass {
    Forward,
    /// The forward pass in its lowest tile, where some subgroups have no strip.
    FewRows,
    PerKey,
    Backward,
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Feature(feature) => f.write_str(&feature_names(*feature)),
            Self::Matrices(kernel, dtype, MatrixPass::Forward) => write!(f, "{kernel} in {dtype}"),
            Self::Matrices(kernel, dtype, MatrixPass::FewRows) => {
                write!(f, "{kernel} in {dtype} on few rows")
            }
            Self::Matrices(kernel, dtype, MatrixPass::PerKey) => {
                write!(f, "{kernel} in {dtype} with per-key statistics")
            }
            Self::Matrices(kernel, dtype, MatrixPass::Backward) => {
                write!(f, "{kernel} in {dtype} with gradients")
            }
        }
    }
}

pub fn feature_names(features: Features) -> String {
    features.iter_names().map(|(name, _)| name.to_lowercase()).collect::<Vec<_>>().join(", ")
}

/// The outcome of each trial so far: why it failed, if it did.
#[derive(Default)]
pub struct Trials {
    outcomes: Mutex<Vec<(Trial, Option<PassedOver>)>>,
    /// Held throughout a trial, so that threads which need the same one wait for it.
    pub running: Mutex<()>,
    /// On the `Gpu` that runs trials, which must try what it is given.
    pub are_waived: bool,
}

impl Trials {
    pub fn waived() -> Self {
        Self { are_waived: true, ..Self::default() }
    }

    pub fn outcomes(&self) -> MutexGuard<'_, Vec<(Trial, Option<PassedOver>)>> {
        self.outcomes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn outcome(&self, trial: Trial) -> Option<Option<PassedOver>> {
        let outcomes = self.outcomes();
        outcomes.iter().find(|(known, _)| *known == trial).map(|(_, outcome)| outcome.clone())
    }
}
