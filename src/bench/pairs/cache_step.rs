//! A step of a cache that appends and attends. It is then taken back, so every run is the same.

use super::cache::{self, Cache};
use super::{PAGE_SIZE, Side};
use crate::bench::check::packed_step;
use crate::bench::{Case, Operation, Timing};
use crate::front_end::{AnyBackend, Random, Result};
use crate::{CacheConfig, CacheType, Inputs, Tensor};
use std::rc::Rc;

/// What a cache holds, and how it steps.
#[derive(Clone, Copy)]
pub struct Setup {
    /// Its batch counts the sequences that step. They all have the same earlier tokens.
    pub case: Case,
    /// How many other sequences there are. They come first, and have `case.keys` tokens each.
    pub idle: usize,
    /// Whether the earlier tokens are appended once and forked, and not appended to each sequence.
    pub forks: bool,
    /// The cache's type, if it is not that of the inputs.
    pub stored: Option<CacheType>,
    /// Whether the step lists its sequences. Only a cache of one can do without.
    pub is_packed: bool,
}

/// Random tokens with no batch axis. Only the chunk has query heads.
pub struct Tokens {
    of_idle: Inputs<Tensor<'static>>,
    earlier: Inputs<Tensor<'static>>,
    chunk: Inputs<Tensor<'static>>,
}

pub struct RepeatedStep {
    setup: Setup,
    tokens: Rc<Tokens>,
    cache: Box<dyn Cache>,
    /// Each sequence that steps, with its number of tokens.
    sequences: Vec<(usize, usize)>,
}

impl Setup {
    /// Every sequence steps, and has its own copy of the earlier tokens.
    pub fn new(case: Case) -> Self {
        Self { case, idle: 0, forks: false, stored: None, is_packed: true }
    }

    fn earlier_tokens(&self) -> usize {
        self.case.keys - self.case.queries
    }

    /// The KV heads, and the features of a key and of a value.
    fn token_shape(&self) -> [usize; 3] {
        let Operation::Attention { kv_heads, head_dim, value_dim } = self.case.operation else {
            unreachable!("a pair refuses a softmax");
        };
        [kv_heads, head_dim, value_dim]
    }

    /// For one sequence, with no stated capacity.
    fn config(&self, kv_heads: usize) -> CacheConfig {
        let [_, head_dim, value_dim] = self.token_shape();
        let config = CacheConfig::new(self.case.dtype, kv_heads, head_dim).value_dim(value_dim);
        let stored = self.stored.unwrap_or(config.cache_type);
        config.cache_type(stored).page_size(PAGE_SIZE)
    }

    /// With no page to spare. So its memory is what the step needs, and a cache that took more
    /// would fail.
    fn tight_config(&self) -> CacheConfig {
        let sequences = self.idle + self.case.batch;
        let shared = if self.forks { self.earlier_tokens() / PAGE_SIZE } else { 0 };
        let own = self.case.keys.div_ceil(PAGE_SIZE) - shared;
        // Forks that all copy one shared page hold it until they have done so.
        let copied = usize::from(self.forks && !self.earlier_tokens().is_multiple_of(PAGE_SIZE));
        let pages = shared + copied + sequences * own;
        self.config(self.token_shape()[0]).batch(sequences).capacity(pages * PAGE_SIZE)
    }
}

impl Tokens {
    pub fn random(setup: &Setup) -> Result<Rc<Self>> {
        let (case, [kv_heads, head_dim, value_dim]) = (&setup.case, setup.token_shape());
        let mut random = Random::new();
        let mut tokens = |heads, count| {
            let shapes = [(heads, head_dim), (kv_heads, head_dim), (kv_heads, value_dim)];
            let [q, k, v] =
                shapes.map(|(heads, dim)| random.tensor(case.dtype, &[heads, count, dim]));
            Result::<_>::Ok(Inputs::new(q?, k?, v?))
        };
        Ok(Rc::new(Self {
            of_idle: tokens(0, if setup.idle > 0 { case.keys } else { 0 })?,
            earlier: tokens(0, setup.earlier_tokens())?,
            chunk: tokens(case.heads, case.batch * case.queries)?,
        }))
    }
}

impl RepeatedStep {
    pub fn new(backend: &AnyBackend, setup: Setup, tokens: &Rc<Tokens>) -> Result<Self> {
        let Setup { case, idle, forks, .. } = setup;
        let attention = case.options.stream_attention();
        let mut cache = cache::new(backend, &setup.tight_config(), attention, &tokens.chunk)?;
        if idle > 0 {
            cache.append(&tokens.of_idle, &Vec::from_iter(0..idle))?;
        }
        let stepping = Vec::from_iter(idle..idle + case.batch);
        let (filled, forked) = stepping.split_at(if forks { 1 } else { case.batch });
        if setup.earlier_tokens() > 0 {
            cache.append(&tokens.earlier, filled)?;
        }
        forked.iter().try_for_each(|&to| cache.fork(filled[0], to))?;
        let sequences = stepping.iter().map(|&sequence| (sequence, case.queries)).collect();
        Ok(Self { setup, tokens: tokens.clone(), cache, sequences })
    }

    fn stepping<T>(
        &mut self,
        step: impl FnOnce(&mut dyn Cache, cache::Packing<'_>) -> Result<T>,
    ) -> Result<T> {
        let outcome = step(&mut *self.cache, self.setup.is_packed.then_some(&self.sequences))?;
        for &(sequence, _) in &self.sequences {
            self.cache.truncate(sequence, self.setup.earlier_tokens() as u64)?;
        }
        Ok(outcome)
    }
}

impl Side for RepeatedStep {
    /// Of the second step, since every one that is timed follows another that was taken back.
    fn mismatches(&mut self) -> Result<Vec<String>> {
        self.time()?;
        let found = self.stepping(|cache, packing| cache.step(packing))?;
        let Tokens { earlier, chunk, .. } = &*self.tokens;
        packed_step::mismatches(&self.setup.case, &self.setup.config(1), [earlier, chunk], &found)
    }

    fn time(&mut self) -> Result<Timing> {
        self.stepping(|cache, packing| cache.time_step(packing))
    }

    fn kernel(&self) -> String {
        self.cache.kernel()
    }

    fn bytes(&self) -> Option<u64> {
        Some(self.cache.bytes())
    }
}
