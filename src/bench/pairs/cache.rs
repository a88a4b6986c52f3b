//! A cache and one step of it, as each backend's users would hold them.

use crate::bench::clock::{self, Clock};
use crate::bench::{Timing, commands};
use crate::front_end::{AnyBackend, Result};
use crate::{Attention, CacheConfig, CacheStep, Gpu, Inputs, KvCache, Output};
use crate::{SimdLevel, Stream, Tensor, wgpu};

/// Each sequence of a packed step, with its number of tokens. A step of the whole batch has none.
pub type Packing<'a> = Option<&'a [(usize, usize)]>;

pub trait Cache {
    /// Appends the same tokens to each of these sequences. `q` has no heads, so nothing attends.
    fn append(&mut self, tokens: &Inputs<Tensor<'_>>, sequences: &[usize]) -> Result<()>;

    fn fork(&mut self, from: usize, to: usize) -> Result<()>;

    fn truncate(&mut self, sequence: usize, tokens: u64) -> Result<()>;

    /// Takes the step, and gives its results.
    fn step(&mut self, packing: Packing<'_>) -> Result<Output>;

    /// Takes the step, and gives its time.
    fn time_step(&mut self, packing: Packing<'_>) -> Result<Timing>;

    fn kernel(&self) -> String;

    fn bytes(&self) -> u64;
}

/// An empty cache, whose step is on this chunk.
pub fn new(
    backend: &AnyBackend,
    config: &CacheConfig,
    attention: Attention,
    chunk: &Inputs<Tensor<'_>>,
) -> Result<Box<dyn Cache>> {
    Ok(match backend {
        AnyBackend::Gpu(gpu) => {
            let cache = KvCache::new(gpu, config)?;
            let step = bind(gpu, &cache, &attention, chunk)?;
            Box::new(OnGpu { gpu: gpu.clone(), clock: Clock::new(gpu)?, cache, step })
        }
        &AnyBackend::Cpu(level) => {
            let chunk = chunk.map(|tensor| tensor.view().into_owned());
            Box::new(OnCpu { level, stream: Stream::new(&level, config)?, attention, chunk })
        }
        AnyBackend::Reference => unreachable!("a pair refuses it"),
    })
}

fn count(tokens: &Inputs<Tensor<'_>>) -> usize {
    tokens.k.as_ref().expect("tokens have keys").shape()[1]
}

fn bind(
    gpu: &Gpu,
    cache: &KvCache,
    attention: &Attention,
    chunk: &Inputs<Tensor<'_>>,
) -> Result<CacheStep> {
    let inputs = chunk.try_map(|_, tensor| gpu.upload(tensor.view()))?;
    Ok(cache.bind(attention, &inputs, &cache.allocate_outputs(attention, &inputs)?)?)
}

struct OnGpu {
    gpu: Gpu,
    clock: Clock,
    cache: KvCache,
    step: CacheStep,
}

impl OnGpu {
    /// Waits for the change, so that no later time includes it.
    fn edit(
        &mut self,
        record: impl FnOnce(&mut KvCache, &mut wgpu::CommandEncoder) -> crate::Result<()>,
    ) -> Result<()> {
        let mut recorded = Ok(());
        commands::run(&self.gpu, |encoder| recorded = record(&mut self.cache, encoder))?;
        Ok(recorded?)
    }
}

fn submit(cache: &mut KvCache, step: &mut CacheStep, packing: Packing<'_>) -> crate::Result<()> {
    match packing {
        Some(sequences) => cache.submit_packed(step, sequences),
        None => cache.submit(step),
    }
}

impl Cache for OnGpu {
    fn append(&mut self, tokens: &Inputs<Tensor<'_>>, sequences: &[usize]) -> Result<()> {
        let mut step = bind(&self.gpu, &self.cache, &Attention::new(), tokens)?;
        let submit = |&one: &usize| self.cache.submit_packed(&mut step, &[(one, count(tokens))]);
        Ok(sequences.iter().try_for_each(submit)?)
    }

    fn fork(&mut self, from: usize, to: usize) -> Result<()> {
        self.edit(|cache, encoder| cache.fork(from, to, encoder))
    }

    fn truncate(&mut self, sequence: usize, tokens: u64) -> Result<()> {
        self.edit(|cache, encoder| cache.truncate(sequence, tokens, encoder))
    }

    fn step(&mut self, packing: Packing<'_>) -> Result<Output> {
        submit(&mut self.cache, &mut self.step, packing)?;
        Ok(self.step.read()?)
    }

    fn time_step(&mut self, packing: Packing<'_>) -> Result<Timing> {
        self.clock.time_call(|| submit(&mut self.cache, &mut self.step, packing))
    }

    fn kernel(&self) -> String {
        self.step.kernel()
    }

    fn bytes(&self) -> u64 {
        self.cache.bytes()
    }
}

struct OnCpu {
    level: SimdLevel,
    stream: Stream,
    attention: Attention,
    chunk: Inputs<Tensor<'static>>,
}

impl Cache for OnCpu {
    fn append(&mut self, tokens: &Inputs<Tensor<'_>>, sequences: &[usize]) -> Result<()> {
        for &sequence in sequences {
            self.stream.push_packed(&Attention::new(), tokens, &[(sequence, count(tokens))])?;
        }
        Ok(())
    }

    fn fork(&mut self, from: usize, to: usize) -> Result<()> {
        Ok(self.stream.fork(from, to)?)
    }

    fn truncate(&mut self, sequence: usize, tokens: u64) -> Result<()> {
        Ok(self.stream.truncate(sequence, tokens)?)
    }

    fn step(&mut self, packing: Packing<'_>) -> Result<Output> {
        Ok(match packing {
            Some(sequences) => self.stream.push_packed(&self.attention, &self.chunk, sequences)?,
            None => self.stream.push(&self.attention, &self.chunk)?,
        })
    }

    fn time_step(&mut self, packing: Packing<'_>) -> Result<Timing> {
        clock::time_on_host(|| self.step(packing))
    }

    fn kernel(&self) -> String {
        self.level.to_string()
    }

    fn bytes(&self) -> u64 {
        self.stream.bytes()
    }
}
