//! One case of the built-in suite, and how it is run on each kernel.

use attnscope::{Attention, Check, Error, Expected, Gpu, Inputs, Kernel, Output, Result, Tensor};

pub type Request = Inputs<Tensor<'static>>;

pub struct Case {
    pub name: String,
    attention: Attention,
    /// Several make one batch.
    requests: Vec<Request>,
    /// If any, the keys at which a request is cut into partial results.
    cuts: &'static [usize],
}

impl Case {
    pub fn new(name: impl Into<String>, attention: Attention, inputs: Request) -> Self {
        Self::batch(name, attention, vec![inputs])
    }

    pub fn batch(name: impl Into<String>, attention: Attention, requests: Vec<Request>) -> Self {
        Self { name: name.into(), attention, requests, cuts: &[] }
    }

    /// Runs as partial results, which are then merged and finished.
    pub fn cut_at(self, cuts: &'static [usize]) -> Self {
        Self { cuts, ..self }
    }

    /// Runs each kernel that is able to, or just `only`. One that fails to run stops no other.
    pub fn check(
        &self,
        gpu: &Gpu,
        only: Option<Kernel>,
    ) -> Result<Vec<(Kernel, Result<Vec<Check>>)>> {
        let mut kernels = only.map_or_else(|| gpu.kernels(), |kernel| vec![kernel]);
        for request in &self.requests {
            let able = gpu.kernels_for(&self.attention, &request.map(Tensor::layout))?;
            kernels.retain(|kernel| able.iter().any(|able| design(*able) == design(*kernel)));
        }
        if kernels.is_empty() {
            return Ok(Vec::new());
        }
        let expected =
            self.requests.iter().map(|request| Expected::strict(&self.attention, request));
        let expected = expected.collect::<Result<Vec<_>>>()?;
        let check = |kernel| {
            let mut checks = Vec::new();
            for (output, expected) in self.run(&gpu.with_kernel(kernel))?.iter().zip(&expected) {
                checks.extend_from_slice(expected.check(output.iter())?.checks());
            }
            Ok(checks)
        };
        let mut outcomes: Vec<_> =
            kernels.into_iter().map(|kernel| (kernel, check(kernel))).collect();
        if only.is_some() {
            // A forced tile size may suit only some of the cases that its kernel can run.
            outcomes.retain(|(_, outcome)| {
                !matches!(outcome, Err(Error::Argument { name: "kernel", .. }))
            });
        }
        Ok(outcomes)
    }

    fn run(&self, gpu: &Gpu) -> Result<Vec<Output>> {
        if self.cuts.is_empty() {
            return self.attention.run_batch(gpu, &self.requests);
        }
        self.requests.iter().map(|request| self.run_in_parts(gpu, request)).collect()
    }

    fn run_in_parts(&self, gpu: &Gpu, request: &Request) -> Result<Output> {
        const KEY_AXIS: usize = 2;
        let keys = request.k.as_ref().expect("only attention is cut").shape()[KEY_AXIS];
        let mut parts = Vec::new();
        for edges in [&[0], self.cuts, &[keys]].concat().windows(2) {
            let shard = request.try_map(|name, tensor| match name {
                "k" | "v" => tensor.view().slice(KEY_AXIS, edges[0]..edges[1]),
                _ => Ok(tensor.view()),
            })?;
            parts.push(self.attention.partial(gpu, &shard, edges[0], keys)?);
        }
        // Out of order, and in two steps.
        parts.reverse();
        let middle = parts.remove(1);
        attnscope::finish(gpu, &[middle, attnscope::merge(gpu, &parts)?])
    }
}

/// A kernel's name without its tile size.
fn design(kernel: Kernel) -> String {
    kernel.to_string().chars().take_while(|&c| c != '/').collect()
}
