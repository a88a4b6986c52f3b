//! A step of a streaming cache that is full, and has begun to evict.

use super::Runner;
use crate::bench::check::{self, AnyTensor};
use crate::bench::clock::Clock;
use crate::bench::stream_setup::StreamSetup;
use crate::bench::{Case, Timing, buffers};
use crate::front_end::{Random, Result};
use crate::{Attention, CacheStep, DeviceTensor, Gpu, Inputs, KvCache, Plan};
use std::cell::RefCell;

pub struct FullCache {
    clock: Clock,
    state: RefCell<(KvCache, CacheStep)>,
    /// Of the first step, since each one changes the cache.
    mismatches: Vec<String>,
}

impl FullCache {
    pub fn new(gpu: &Gpu, case: &Case) -> Result<Self> {
        let setup = StreamSetup::new(case)?;
        let (history, chunk) = (random(gpu, &setup.history, 1)?, random(gpu, &setup.chunk, 2)?);
        let mut cache = KvCache::new(gpu, &setup.cache)?;
        run_once(&mut cache, &Attention::new(), &history)?;
        let step = run_once(&mut cache, &case.options.stream_attention(), &chunk)?;

        let fed = [&history, &chunk].map(|inputs| AnyTensor::of_device(gpu, inputs));
        let mismatches = check::cache_step::mismatches(&setup, &fed, &step.read()?)?;
        Ok(Self { clock: Clock::new(gpu)?, state: RefCell::new((cache, step)), mismatches })
    }
}

fn random(gpu: &Gpu, case: &Case, seed: u64) -> Result<Inputs<DeviceTensor>> {
    let inputs = buffers::allocate(gpu, &[case.layouts()])?.remove(0);
    let mut random = Random::with_seed(seed);
    for (_, tensor) in inputs.iter().filter(|(_, tensor)| tensor.layout().bytes() > 0) {
        buffers::fill(gpu, tensor.buffer(), case.dtype, &mut random)?;
    }
    Ok(inputs)
}

fn run_once(
    cache: &mut KvCache,
    attention: &Attention,
    inputs: &Inputs<DeviceTensor>,
) -> Result<CacheStep> {
    let mut step = cache.bind(attention, inputs, &cache.allocate_outputs(attention, inputs)?)?;
    cache.submit(&mut step)?;
    Ok(step)
}

impl Runner for FullCache {
    fn time(&self) -> Result<Timing> {
        let (cache, step) = &mut *self.state.borrow_mut();
        self.clock.time_call(|| cache.submit(step))
    }

    fn mismatches(&self) -> Result<Vec<String>> {
        Ok(self.mismatches.clone())
    }

    fn kernel(&self) -> String {
        self.state.borrow().1.kernel()
    }

    fn extra_bytes(&self) -> Option<u64> {
        Some(self.state.borrow().1.extra_bytes())
    }

    fn submissions(&self) -> Option<usize> {
        Some(self.state.borrow().1.submissions())
    }

    fn plan(&self) -> Option<&Plan> {
        None
    }
}
