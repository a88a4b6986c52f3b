//! The memory of a cache's keys and values.

use crate::error::{Error, Result};
use crate::gpu::device::Gpu;
use crate::gpu::tensor::DeviceTensor;
use crate::spec::{CacheConfig, Layout, MAX_POSITION};

/// A growing cache starts with this many. Counts are even, so that a head starts on a whole word.
const FEWEST: usize = 64;

/// Each `[batch, kv_heads, slots, features]`, in a buffer of its own.
#[derive(Clone, Debug)]
pub struct Slots {
    pub k: DeviceTensor,
    pub v: DeviceTensor,
}

impl Slots {
    pub fn new(gpu: &Gpu, config: &CacheConfig, count: usize) -> Result<Self> {
        let count = if count == 0 { FEWEST } else { count.next_multiple_of(2) };
        Error::check_limit("a cache's length", count as u64, "max_position", MAX_POSITION)?;
        let tensor = |name, features| {
            // A ring cannot be bound in parts.
            gpu.shared.hardware.check_binding(
                "one head of the cache",
                Layout::new(config.dtype, &[count, features]).bytes(),
            )?;
            let layout =
                Layout::new(config.dtype, &[config.batch, config.kv_heads, count, features]);
            Ok::<_, Error>(gpu.allocate(&[(name, layout)])?.remove(0))
        };
        Ok(Self {
            k: tensor("cached keys", config.head_dim)?,
            v: tensor("cached values", config.value_dim)?,
        })
    }

    pub fn count(&self) -> usize {
        self.k.layout().shape()[2]
    }

    pub fn bytes(&self) -> u64 {
        self.k.layout().bytes() + self.v.layout().bytes()
    }

    /// New memory for at least `needed` tokens: twice the present size, or as near as there is room.
    pub fn with_room(&self, gpu: &Gpu, config: &CacheConfig, needed: usize) -> Result<Self> {
        let mut spare = (2 * self.count()).saturating_sub(needed);
        loop {
            match Self::new(gpu, config, needed + spare) {
                Err(_) if spare > 0 => spare /= 2,
                result => return result,
            }
        }
    }

    pub fn copy_to(&self, larger: &Self, encoder: &mut wgpu::CommandEncoder) {
        for (from, to) in [(&self.k, &larger.k), (&self.v, &larger.v)] {
            let heads = from.layout().shape()[..2].iter().product::<usize>() as u64;
            let [old, new] = [from, to].map(|tensor| tensor.layout().bytes() / heads);
            for head in 0..heads {
                encoder.copy_buffer_to_buffer(
                    from.buffer(),
                    head * old,
                    to.buffer(),
                    head * new,
                    old,
                );
            }
        }
    }
}
