//! A step of a streaming cache that is full, and whose ring has wrapped.

use super::clock::{Clock, Timing};
use super::{Case, Operation, Resident, data, device, replay};
use crate::random::Random;
use anyhow::Result;
use attnscope::{
    Attention, CacheConfig, CacheStep, DeviceTensor, Gpu, Inputs, KvCache, Plan, Rope,
};
use std::cell::RefCell;

const THETA: f64 = 10_000.0;
/// The library's default, and so the spare slots that most callers have.
const TOKENS_AT_ONCE: usize = 512;

pub struct Streamed {
    clock: Clock,
    state: RefCell<(KvCache, CacheStep)>,
    /// Of the first step, since each one changes the cache.
    mismatches: Vec<String>,
}

impl Streamed {
    pub fn new(gpu: &Gpu, case: &Case) -> Result<Self> {
        case.options.check_for_stream()?;
        let Operation::Attention { kv_heads, head_dim, value_dim } = case.operation else {
            unreachable!("only attention is streamed");
        };
        let policy = |config: CacheConfig| {
            config
                .value_dim(value_dim)
                .window(case.options.window.expect("a streamed case has a window"))
                .keep_first(case.options.keep_first.unwrap_or(0))
                .rope(Rope::new(THETA))
                .tokens_at_once(TOKENS_AT_ONCE)
        };
        // Enough to go round the ring, and an eighth of the way into the next turn.
        let earlier = case.keys.saturating_add(TOKENS_AT_ONCE + case.keys / 8);
        let history = random(gpu, &Case { heads: 0, queries: earlier, keys: earlier, ..*case }, 1)?;
        let chunk = random(gpu, &Case { keys: case.queries, ..*case }, 2)?;

        let config = policy(CacheConfig::new(case.dtype, kv_heads, head_dim).batch(case.batch));
        let mut cache = KvCache::new(gpu, &config)?;
        // With no query heads, tokens are appended and nothing attends.
        run_once(gpu, &mut cache, &Attention::new(), &history)?;
        let step = run_once(gpu, &mut cache, &case.options.stream_attention(), &chunk)?;

        let one_head = policy(CacheConfig::new(case.dtype, 1, head_dim));
        let mismatches =
            replay::mismatches(gpu, case, &one_head, [&history, &chunk], &step.read()?)?;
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
    gpu: &Gpu,
    cache: &mut KvCache,
    attention: &Attention,
    inputs: &Inputs<DeviceTensor>,
) -> Result<CacheStep> {
    let mut step = cache.bind(attention, inputs, &cache.allocate_outputs(attention, inputs)?)?;
    let mut recorded = Ok(());
    device::run(gpu, |encoder| recorded = cache.record(&mut step, encoder))?;
    recorded?;
    Ok(step)
}

impl Resident for Streamed {
    fn time(&self) -> Result<Timing> {
        let (cache, step) = &mut *self.state.borrow_mut();
        let mut recorded = Ok(());
        let timing = self.clock.time(|encoder| recorded = cache.record(step, encoder))?;
        recorded?;
        Ok(timing)
    }

    fn mismatches(&self) -> Result<Vec<String>> {
        Ok(self.mismatches.clone())
    }

    fn kernel(&self) -> String {
        self.state.borrow().1.kernel()
    }

    fn extra_bytes(&self) -> u64 {
        self.state.borrow().1.extra_bytes()
    }

    fn plan(&self) -> Option<&Plan> {
        None
    }
}
