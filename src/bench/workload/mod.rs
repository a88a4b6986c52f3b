//! A case whose random inputs are in place, ready to be checked and timed.

mod backward;
mod cache_step;
mod cpu;
mod forward;

use super::{Case, Measurement, Operation, Timing, buffers};
use crate::front_end::{AnyBackend, Error, ErrorKind, Result, bail};
use crate::{DType, Layout, Plan};
use backward::Backward;
use cache_step::FullCache;
use cpu::OnCpu;
use forward::Forward;
use std::hint::black_box;
use std::num::NonZeroUsize;

/// A [`Case`] with its shaders compiled and its random inputs in place.
pub struct Workload {
    pub(super) case: Case,
    pub(super) runner: Box<dyn Runner>,
}

/// How one kind of case runs on one kind of backend.
pub(super) trait Runner {
    /// Runs once.
    fn time(&self) -> Result<Timing>;

    /// A line for each sampled result that differs from the reference.
    fn mismatches(&self) -> Result<Vec<String>>;

    fn kernel(&self) -> String;

    /// Device memory beyond inputs, outputs and any cache. The CPU does not count its own.
    fn extra_bytes(&self) -> Option<u64>;

    /// How many times a run submits to the queue. The CPU has none.
    fn submissions(&self) -> Option<usize>;

    fn plan(&self) -> Option<&Plan>;
}

impl Workload {
    /// Checks the results, and then times `runs` runs. The default is as many as fit in a second,
    /// and at least 5.
    pub fn measure(&self, runs: Option<NonZeroUsize>) -> Result<Measurement> {
        self.check()?;
        Measurement::take(self, runs)
    }

    /// Compares sampled results with the reference. Any difference is an [`ErrorKind::Wrong`].
    pub fn check(&self) -> Result<()> {
        let mismatches = self.runner.mismatches()?;
        if mismatches.is_empty() { Ok(()) } else { Err(ErrorKind::Wrong(mismatches).into()) }
    }

    /// Runs once, for a harness that keeps its own statistics.
    pub fn time(&self) -> Result<Timing> {
        self.runner.time()
    }

    /// The plan that runs. The step of a cache has none, and nor has the CPU.
    pub fn plan(&self) -> Option<&Plan> {
        self.runner.plan()
    }
}

impl Case {
    /// Prepares the case on a GPU or the CPU. If it is too large, the error says that it
    /// [does not fit](Error::does_not_fit).
    pub fn load(&self, backend: &AnyBackend) -> Result<Workload> {
        self.check()?;
        let case = self.as_run_on(backend);
        let runner: Box<dyn Runner> = match backend {
            AnyBackend::Gpu(gpu) if case.streamed => Box::new(FullCache::new(gpu, &case)?),
            AnyBackend::Gpu(gpu) if case.backward => Box::new(Backward::new(gpu, &case)?),
            AnyBackend::Gpu(gpu) => Box::new(Forward::new(gpu, &case)?),
            AnyBackend::Cpu(level) if case.streamed => Box::new(OnCpu::streamed(*level, &case)?),
            AnyBackend::Cpu(level) => Box::new(OnCpu::new(*level, &case)?),
            AnyBackend::Reference => {
                bail!("the reference checks a case, so it cannot be timed on one")
            }
        };
        Ok(Workload { case, runner })
    }

    /// Asks for the case's memory alone, which takes far less time than to [`load`](Self::load) it.
    pub fn check_room(&self, backend: &AnyBackend) -> Result<()> {
        self.check()?;
        let requests = self.requests();
        let Some(gpu) = backend.gpu() else { return check_host_room(&requests) };
        let _inputs = buffers::allocate(gpu, &Vec::from_iter(requests.iter().map(Self::layouts)))?;
        let rows: usize = requests.iter().map(|call| call.batch * call.heads * call.queries).sum();
        gpu.zeros(match self.operation {
            Operation::Attention { value_dim, .. } => Layout::new(self.dtype, &[rows, value_dim]),
            Operation::Softmax => Layout::new(DType::F32, &[rows, self.keys]),
        })?;
        Ok(())
    }
}

/// Asks for the inputs of all the calls at once, which the system may refuse. It would grant them
/// one by one, and end the process as they were filled.
pub(super) fn check_host_room(calls: &[Case]) -> Result<()> {
    let mut bytes = 0u64;
    for layouts in calls.iter().map(Case::layouts) {
        bytes = layouts.iter().fold(bytes, |sum, (_, layout)| sum.saturating_add(layout.bytes()));
    }
    let mut room = Vec::<u8>::new();
    let fits = usize::try_from(bytes).is_ok_and(|bytes| room.try_reserve_exact(bytes).is_ok());
    // An allocation that nothing uses may be optimised away, and so never fail.
    black_box(room);
    fits.then_some(())
        .ok_or_else(|| Error::no_room(format!("its inputs need {bytes} bytes of memory")))
}
