//! The calls that wait for their results. A browser cannot block, so it has none of them.

use crate::backend::Backend;
use crate::cpu::Cpu;
use crate::error::{Error, Result};
use crate::gpu::Gpu;
use crate::spec::{Attention, Float, Inputs, Measure, Output, Partial, Temperatures, Tensor};
use crate::stopping;
use crate::validate::{Expected, Validation};
use ndarray::{Array, ArrayD, ArrayRef, Dimension};
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

/// Scaled dot-product attention with no mask: on a hardware GPU, which the whole process shares, or
/// on the [`Cpu`] if there is none.
///
/// ```
/// use attnscope::ndarray::array;
///
/// let q = array![[0.0f32, 0.0]];
/// let k = array![[1.0, 0.0], [0.0, 1.0]];
/// let v = array![[1.0], [3.0]];
/// assert_eq!(attnscope::attention(&q, &k, &v)?, array![[2.0]]);
/// # Ok::<(), attnscope::Error>(())
/// ```
pub fn attention<T: Float, D: Dimension>(
    q: &ArrayRef<T, D>,
    k: &ArrayRef<T, D>,
    v: &ArrayRef<T, D>,
) -> Result<Array<T, D>> {
    static SHARED: Mutex<Option<Arc<dyn Backend>>> = Mutex::new(None);
    let shared = || SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    let backend = match &mut *shared() {
        Some(backend) => Arc::clone(backend),
        none => Arc::clone(none.insert(match Gpu::hardware()? {
            Some(gpu) => Arc::new(gpu),
            None => Arc::new(Cpu),
        })),
    };
    let result = Attention::new().forward(&*backend, q.view(), k.view(), v.view());
    if let Err(Error::Device { .. }) = result {
        // The device may be lost, so the next call opens a new one.
        *shared() = None;
    }
    let out = result?.into_out()?;
    Ok(out.into_dimensionality().expect("`out` has the rank of `q`"))
}

/// `-sum p ln p` along the last axis of weights that you already have.
///
/// Nothing is renormalised. What a row lacks of 1, beyond its type's rounding, counts as one more
/// outcome, as a sink does. A negative weight or a sum above 1 gives NaN. An f32 row that was
/// widened from f16 or bf16 is allowed that type's rounding.
///
/// ```
/// use attnscope::{Gpu, ndarray::array};
///
/// let entropy = attnscope::row_entropy(&Gpu::new()?, &array![[0.5f32, 0.5], [1.0, 0.0]])?;
/// assert!((entropy[0] - 2f32.ln()).abs() < 1e-5 && entropy[1] < 1e-5);
/// # Ok::<(), attnscope::Error>(())
/// ```
pub fn row_entropy<'a>(
    backend: &dyn Backend,
    weights: impl Into<Tensor<'a>>,
) -> Result<ArrayD<f32>> {
    Attention::new().run(backend, &Inputs::from_weights(weights))?.into_array("entropy")
}

/// Combines results over disjoint keys, in any order, into one over all their keys.
///
/// See [`Attention::partial`].
pub fn merge(backend: &dyn Backend, partials: &[Partial]) -> Result<Partial> {
    block_on(super::merge_async(backend, partials))
}

/// Merges results that cover every key between them, adds the sink once, and normalises.
///
/// See [`Attention::partial`].
pub fn finish(backend: &dyn Backend, partials: &[Partial]) -> Result<Output> {
    block_on(super::finish_async(backend, partials))
}

impl Attention {
    /// Attention on `q`, `k` and `v`. For further tensors see [`run`](Self::run).
    pub fn forward<'a>(
        &self,
        backend: &dyn Backend,
        q: impl Into<Tensor<'a>>,
        k: impl Into<Tensor<'a>>,
        v: impl Into<Tensor<'a>>,
    ) -> Result<Output> {
        self.run(backend, &Inputs::new(q, k, v))
    }

    /// The masked softmax of given scores, `[..., Nq, Nk]` or one row, as
    /// [`Output::weights`]. A score of -1e8 or less, or the lowest of its type, hides its key.
    ///
    /// ```
    /// use attnscope::{Attention, Gpu, Stats};
    ///
    /// let softmax_1 = Attention::new().softmax_1().stats(Stats::SINK_MASS);
    /// let result = softmax_1.softmax(&Gpu::new()?, vec![0.0f32; 3])?;
    /// assert!((result.weights()?[0] - 0.25).abs() < 1e-6);
    /// assert!((result.sink_mass()?[[]] - 0.25).abs() < 1e-6);
    /// # Ok::<(), attnscope::Error>(())
    /// ```
    pub fn softmax<'a>(
        &self,
        backend: &dyn Backend,
        scores: impl Into<Tensor<'a>>,
    ) -> Result<Output> {
        self.run(backend, &Inputs::from_scores(scores))
    }

    /// Runs the operation that `inputs` describes, with any of its optional tensors.
    ///
    /// ```
    /// use attnscope::{Attention, Gpu, Inputs, Stats, ndarray::{Array2, array}};
    ///
    /// let (q, k) = (Array2::<f32>::zeros((1, 8)), Array2::<f32>::zeros((3, 8)));
    /// let inputs = Inputs::from_qk(&q, &k).mask(array![true, false, true]);
    /// let result = Attention::new().stats(Stats::ENTROPY).run(&Gpu::new()?, &inputs)?;
    /// assert!((result.entropy()?[0] - 2f32.ln()).abs() < 1e-5);
    /// # Ok::<(), attnscope::Error>(())
    /// ```
    pub fn run(&self, backend: &dyn Backend, inputs: &Inputs<Tensor<'_>>) -> Result<Output> {
        block_on(self.run_async(backend, inputs))
    }

    /// Runs many calls of unequal shapes together, with no padding.
    ///
    /// ```
    /// use attnscope::{Attention, Gpu, Inputs, Mask, ndarray::Array3};
    ///
    /// let (short, long) = (Array3::<f32>::ones((4, 5, 16)), Array3::<f32>::ones((4, 90, 16)));
    /// let batch = [Inputs::new(&short, &short, &short), Inputs::new(&long, &long, &long)];
    /// let results = Attention::new().mask(Mask::causal()).run_batch(&Gpu::new()?, &batch)?;
    /// assert_eq!(results[1].out::<f32>()?.shape(), [4, 90, 16]);
    /// # Ok::<(), attnscope::Error>(())
    /// ```
    pub fn run_batch(
        &self,
        backend: &dyn Backend,
        batch: &[Inputs<Tensor<'_>>],
    ) -> Result<Vec<Output>> {
        block_on(self.run_batch_async(backend, batch))
    }

    /// Looks at the weights without storing them all. `v` and the statistics play no part.
    ///
    /// ```
    /// use attnscope::{Attention, Gpu, Inputs, Mask, Measure, ndarray::Array2};
    ///
    /// let x = Array2::<f32>::zeros((4, 8));
    /// let window = Measure::TotalVariation(Attention::new().mask(Mask::causal().window(1)));
    /// let causal = Attention::new().mask(Mask::causal());
    /// let cost = causal.measure(&Gpu::new()?, &Inputs::from_qk(&x, &x), &window)?;
    /// // The last query loses three of its four equal keys.
    /// assert!((cost[3] - 0.75).abs() < 1e-5);
    /// # Ok::<(), attnscope::Error>(())
    /// ```
    pub fn measure(
        &self,
        backend: &dyn Backend,
        inputs: &Inputs<Tensor<'_>>,
        measure: &Measure,
    ) -> Result<ArrayD<f32>> {
        block_on(self.measure_async(backend, inputs, measure))
    }

    /// Finds the temperature at which each row's keys, without the sink, have this entropy.
    ///
    /// A row that cannot reach it gets the nearer end of 1e-4 to 1e4. No temperature may be given.
    ///
    /// ```
    /// use attnscope::{Attention, Gpu, Inputs};
    ///
    /// let inputs = Inputs::from_scores(vec![3.0f32, 2.1, -0.8]);
    /// let solved = Attention::new().solve_temperature(&Gpu::new()?, &inputs, 0.5)?;
    /// assert!(solved.unreached == 0 && solved.temperature[[]] < 1.0);
    /// # Ok::<(), attnscope::Error>(())
    /// ```
    pub fn solve_temperature(
        &self,
        backend: &dyn Backend,
        inputs: &Inputs<Tensor<'_>>,
        target_entropy: f32,
    ) -> Result<Temperatures> {
        block_on(self.solve_temperature_async(backend, inputs, target_entropy))
    }

    /// Attention over a shard: `k` and `v` hold the keys from `first_key` on, of `total_keys`.
    ///
    /// Everything else describes the whole sequence, and is the same for every shard: `mask` and
    /// `bias` broadcast to `[B, H, Nq, total_keys]`, and `key_lengths` count from key 0.
    ///
    /// ```
    /// use attnscope::{Attention, Gpu, Inputs, Mask, Reference, ndarray::{Array2, array, s}};
    ///
    /// let (q, k) = (Array2::<f32>::zeros((1, 4)), Array2::<f32>::zeros((3, 4)));
    /// let v = array![[1.0f32], [2.0], [6.0]];
    /// let shard = |keys: std::ops::Range<usize>| {
    ///     Inputs::new(&q, k.slice(s![keys.clone(), ..]), v.slice(s![keys, ..]))
    /// };
    /// let (attn, gpu) = (Attention::new().mask(Mask::causal()), Gpu::new()?);
    /// let early = attn.partial(&gpu, &shard(0..2), 0, 3)?;
    /// let late = attn.partial(&Reference, &shard(2..3), 2, 3)?;
    /// let result = attnscope::finish(&gpu, &[late, early])?;
    /// assert!((result.out::<f32>()?[[0, 0]] - 3.0).abs() < 1e-5);
    /// # Ok::<(), attnscope::Error>(())
    /// ```
    pub fn partial(
        &self,
        backend: &dyn Backend,
        inputs: &Inputs<Tensor<'_>>,
        first_key: usize,
        total_keys: usize,
    ) -> Result<Partial> {
        block_on(self.partial_async(backend, inputs, first_key, total_keys))
    }

    /// Runs the call and compares each result with the f64 reference. To check several kernels
    /// against one run of the reference, use [`Expected`].
    ///
    /// ```
    /// use attnscope::{Attention, Gpu, Inputs, Stats, ndarray::Array2};
    ///
    /// let x = Array2::from_shape_fn((40, 8), |(i, j)| ((i * j) as f32).sin());
    /// let attn = Attention::new().stats(Stats::ENTROPY);
    /// let validation = attn.validate(&Gpu::new()?, &Inputs::new(&x, &x, &x))?;
    /// assert!(validation.passed(), "{validation}");
    /// # Ok::<(), attnscope::Error>(())
    /// ```
    pub fn validate(
        &self,
        backend: &dyn Backend,
        inputs: &Inputs<Tensor<'_>>,
    ) -> Result<Validation> {
        let output = self.run(backend, inputs)?;
        Expected::new(self, inputs)?.check(output.iter())
    }
}

/// It wakes now and then, so that a call can stop while it waits for a device.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Sleeper(Thread);
    impl Wake for Sleeper {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Sleeper(thread::current()))));
    loop {
        if let Poll::Ready(result) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return result;
        }
        thread::park_timeout(stopping::PERIOD);
        stopping::check();
    }
}
