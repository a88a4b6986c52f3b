//! One case of the built-in suite, and how it is run on each kernel and SIMD level.

use super::UnderTest;
use crate::front_end::chunks::{self, Results};
use crate::{
    Attention, Backend, CacheConfig, Check, Error, Expected, Gpu, Inputs, Kernel, Mask, Output,
    Result, Stats, Stream, Tensor,
};

pub type Request = Inputs<Tensor<'static>>;

const KEY_AXIS: usize = 2;

/// One call of the suite, with its inputs.
pub struct Case {
    name: String,
    attention: Attention,
    /// Several make one batch.
    requests: Vec<Request>,
    /// If any, the keys at which a request is cut into partial results, or into chunks.
    cuts: &'static [usize],
    cache: Option<CacheConfig>,
    /// The inputs of the call that gives the expected results, where they are not its own.
    plain: Option<Request>,
    /// If `v` is a view of `k`, its features.
    values_in_keys: Option<usize>,
}

impl Case {
    /// What the case covers, in a few words.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn new(name: impl Into<String>, attention: Attention, inputs: Request) -> Self {
        Self::batch(name, attention, vec![inputs])
    }

    pub(super) fn batch(
        name: impl Into<String>,
        attention: Attention,
        requests: Vec<Request>,
    ) -> Self {
        Self {
            name: name.into(),
            attention,
            requests,
            cuts: &[],
            cache: None,
            plain: None,
            values_in_keys: None,
        }
    }

    /// Runs as partial results, which are then merged and finished.
    pub(super) fn cut_at(self, cuts: &'static [usize]) -> Self {
        Self { cuts, ..self }
    }

    /// Feeds the parts to this cache instead. Its policy must equal the case's mask.
    pub(super) fn through(self, cache: CacheConfig) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// Expects the results of these inputs, in which a cache's rounding or eviction is written out.
    pub(super) fn held_to(self, plain: Request) -> Self {
        Self { plain: Some(plain), ..self }
    }

    /// Takes the first features of `k` as `v`.
    pub(super) fn with_values_in_keys(self, features: usize) -> Self {
        Self { values_in_keys: Some(features), ..self }
    }

    /// Runs each kernel that is able to, and each level. It gives the name of each, with a check of
    /// each result or the error that stopped it.
    pub fn check(&self, under_test: &UnderTest) -> Result<Vec<(String, Result<Vec<Check>>)>> {
        let requests = self.requests()?;
        let able = under_test.backends(|gpu| self.kernels(gpu, &requests, under_test.kernel))?;
        if able.is_empty() {
            return Ok(Vec::new());
        }
        let plain = self.plain.as_ref().map_or(&requests[..], std::slice::from_ref);
        let expected = plain.iter().map(|request| Expected::strict(&self.attention, request));
        let expected = expected.collect::<Result<Vec<_>>>()?;
        let check = |backend: &dyn Backend| {
            let mut checks = Vec::new();
            for (results, expected) in self.run(backend, &requests)?.into_iter().zip(&expected) {
                checks.extend_from_slice(expected.check(results)?.checks());
            }
            Ok(checks)
        };
        let mut outcomes: Vec<_> =
            able.into_iter().map(|(name, backend)| (name, check(&*backend))).collect();
        if under_test.kernel.is_some() {
            // A forced tile size may suit only some of the cases that its kernel can run.
            outcomes.retain(|(_, outcome)| {
                !matches!(outcome, Err(Error::Argument { name: "kernel", .. }))
            });
        }
        Ok(outcomes)
    }

    fn requests(&self) -> Result<Vec<Inputs<Tensor<'_>>>> {
        let mut views: Vec<_> = self.requests.iter().map(|own| own.map(Tensor::view)).collect();
        for (view, own) in views.iter_mut().zip(&self.requests) {
            if let (Some(k), Some(features)) = (&own.k, self.values_in_keys) {
                view.v = Some(k.view().slice(KEY_AXIS + 1, 0..features)?);
            }
        }
        Ok(views)
    }

    fn kernels(
        &self,
        gpu: &Gpu,
        requests: &[Inputs<Tensor<'_>>],
        only: Option<Kernel>,
    ) -> Result<Vec<Kernel>> {
        let mut attention = self.attention.clone();
        if self.cache.as_ref().is_some_and(|cache| cache.keep_heavy.is_some()) {
            // Heavy keys are chosen by their mass, which not every kernel gives.
            attention.stats |= Stats::KEY_MASS;
        }
        let mut kernels = only.map_or_else(|| gpu.kernels(), |kernel| vec![kernel]);
        for request in requests {
            let able = gpu.kernels_for(&attention, &request.map(Tensor::layout))?;
            kernels.retain(|kernel| {
                able.iter().any(|able| without_tile(*able) == without_tile(*kernel))
            });
        }
        Ok(kernels)
    }

    fn run(&self, backend: &dyn Backend, requests: &[Inputs<Tensor<'_>>]) -> Result<Vec<Results>> {
        let results = |output: Output| {
            output.iter().map(|(name, tensor)| (name, tensor.into_owned())).collect()
        };
        if self.cuts.is_empty() {
            let outputs = self.attention.run_batch(backend, requests)?;
            return Ok(outputs.into_iter().map(results).collect());
        }
        let run = |request| match &self.cache {
            Some(cache) => self.run_in_chunks(backend, cache, request),
            None => self.run_in_parts(backend, request).map(results),
        };
        self.requests.iter().map(run).collect()
    }

    fn run_in_chunks(
        &self,
        backend: &dyn Backend,
        cache: &CacheConfig,
        request: &Request,
    ) -> Result<Results> {
        let tokens = request.k.as_ref().expect("only attention is cut").shape()[KEY_AXIS];
        let attention = self.attention.clone().mask(Mask::causal());
        let (mut stream, mut outputs) = (Stream::new(backend, cache)?, Vec::new());
        for edges in [&[0], self.cuts, &[tokens]].concat().windows(2) {
            outputs.push(stream.push(&attention, &chunks::cut(request, edges[0]..edges[1])?)?);
        }
        chunks::join(&outputs)
    }

    fn run_in_parts(&self, backend: &dyn Backend, request: &Request) -> Result<Output> {
        let keys = request.k.as_ref().expect("only attention is cut").shape()[KEY_AXIS];
        let mut parts = Vec::new();
        for edges in [&[0], self.cuts, &[keys]].concat().windows(2) {
            let shard = request.try_map(|name, tensor| match name {
                "k" | "v" => tensor.view().slice(KEY_AXIS, edges[0]..edges[1]),
                _ => Ok(tensor.view()),
            })?;
            parts.push(self.attention.partial(backend, &shard, edges[0], keys)?);
        }
        // Out of order, and in two steps.
        parts.reverse();
        let middle = parts.remove(1);
        crate::finish(backend, &[middle, crate::merge(backend, &parts)?])
    }
}

/// A kernel's name without its tile size.
fn without_tile(kernel: Kernel) -> String {
    kernel.to_string().chars().take_while(|&c| c != '/').collect()
}
