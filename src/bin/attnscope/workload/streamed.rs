//! A step of a streaming cache that is full, and whose ring has wrapped.

use super::clock::{Clock, Timing};
use super::feed::Feed;
use super::view::View;
use super::{Case, Resident, data, replay};
use crate::random::Random;
use anyhow::Result;
use attnscope::{Attention, CacheStep, DeviceTensor, Gpu, Inputs, KvCache, Plan};
use std::cell::RefCell;

pub struct Streamed {
    clock: Clock,
    state: RefCell<(KvCache, CacheStep)>,
    /// Of the first step, since each one changes the cache.
    mismatches: Vec<String>,
}

impl Streamed {
    pub fn new(gpu: &Gpu, case: &Case) -> Result<Self> {
        let feed = Feed::new(case)?;
        let (history, chunk) = (random(gpu, &feed.history, 1)?, random(gpu, &feed.chunk, 2)?);
        let mut cache = KvCache::new(gpu, &feed.cache)?;
        run_once(&mut cache, &Attention::new(), &history)?;
        let step = run_once(&mut cache, &case.options.stream_attention(), &chunk)?;

        let fed = [&history, &chunk].map(|inputs| View::of_device(gpu, inputs));
        let mismatches = replay::mismatches(&feed, &fed, &step.read()?)?;
        Ok(Self { clock: Clock::new(gpu)?, state: RefCell::new((cache, step)), mismatches })
    }
}

fn random(gpu: &Gpu, case: &Case, seed: u64) -> Result<Inputs<DeviceTensor>> {
    let inputs = data::allocate(gpu, &[case.layouts()])?.remove(0);
    let mut random = Random::with_seed(seed);
    for (_, tensor) in inputs.iter().filter(|(_, tensor)| tensor.layout().bytes() > 0) {
        data::fill(gpu, tensor.buffer(), case.dtype, &mut random)?;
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

impl Resident for Streamed {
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
