//! A case whose random inputs are on the device, ready to be checked and timed.

use super::Case;
use super::backward::Backward;
use super::clock::Timing;
use super::planned::Planned;
use super::streamed::Streamed;
use anyhow::Result;
use attnscope::{Gpu, Plan};

pub trait Resident {
    /// Runs once.
    fn time(&self) -> Result<Timing>;

    /// A line for each sampled result that differs from the reference.
    fn mismatches(&self) -> Result<Vec<String>>;

    fn kernel(&self) -> String;

    /// Device memory beyond inputs, outputs and any cache.
    fn extra_bytes(&self) -> u64;

    /// The step of a cache has none.
    fn plan(&self) -> Option<&Plan>;
}

impl Case {
    pub fn load(&self, gpu: &Gpu) -> Result<Box<dyn Resident>> {
        Ok(if self.streamed {
            Box::new(Streamed::new(gpu, self)?)
        } else if self.backward {
            Box::new(Backward::new(gpu, self)?)
        } else {
            Box::new(Planned::new(gpu, self)?)
        })
    }
}
