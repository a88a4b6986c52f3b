//! A plain call on keys and values that are dense, or in shuffled pages.

use super::call::{Call, HostInputs};
use super::{PAGE_SIZE, Side};
use crate::bench::check::FinishedCall;
use crate::bench::{Case, Timing};
use crate::front_end::{AnyBackend, Error, Random, Result};
use crate::{Inputs, Tensor};
use ndarray::{Array2, Array4, s};
use std::rc::Rc;

pub struct PagedCall {
    case: Case,
    /// What the reference is given, whichever form the call reads.
    dense: HostInputs,
    call: Call,
}

impl PagedCall {
    pub fn paged_and_dense(backend: &AnyBackend, case: &Case) -> Result<[Self; 2]> {
        let mut random = Random::new();
        let dense = case.layouts().try_map(|_, x| random.tensor(x.dtype(), x.shape()))?;
        let (paged, dense) = (Rc::new(in_pages(case, &dense)?), Rc::new(dense));
        let load = |inputs| {
            let call = Call::new(backend, case.options.attention(), inputs)?;
            Ok::<_, Error>(Self { case: *case, dense: dense.clone(), call })
        };
        Ok([load(paged)?, load(dense.clone())?])
    }
}

/// The same keys and values, in pools whose pages lie in a random order.
fn in_pages(case: &Case, dense: &Inputs<Tensor<'_>>) -> Result<Inputs<Tensor<'static>>> {
    let width = case.keys.div_ceil(PAGE_SIZE);
    let as_i32 = |count| i32::try_from(count).map_err(|_| Error::no_room("it has too many keys"));
    let mut pages = Vec::from_iter(0..as_i32(case.batch * width)?);
    fastrand::Rng::with_seed(0).shuffle(&mut pages);
    let table = Array2::from_shape_vec((case.batch, width), pages).expect("sized from the shape");

    let pool = |tensor: &Tensor<'_>| {
        let (values, shape) = (tensor.to_f32(), tensor.shape());
        let mut pool = Array4::<f32>::zeros((table.len(), shape[1], PAGE_SIZE, shape[3]));
        for ((sequence, index), &page) in table.indexed_iter() {
            let keys = index * PAGE_SIZE..case.keys.min((index + 1) * PAGE_SIZE);
            let mut slots = pool.slice_mut(s![page as usize, .., ..keys.len(), ..]);
            slots.assign(&values.slice(s![sequence, .., keys, ..]));
        }
        Tensor::from(pool).cast(case.dtype)
    };
    let pooled = dense.try_map(|name, tensor| {
        Ok::<_, Error>(if name == "q" { tensor.view().into_owned() } else { pool(tensor) })
    })?;
    Ok(pooled.page_table(table).key_lengths(vec![as_i32(case.keys)?; case.batch]))
}

impl Side for PagedCall {
    fn mismatches(&mut self) -> Result<Vec<String>> {
        FinishedCall::on_host(self.case, &self.dense, &self.call.run()?).row_mismatches()
    }

    fn time(&mut self) -> Result<Timing> {
        self.call.time()
    }

    fn kernel(&self) -> String {
        self.call.kernel()
    }

    fn bytes(&self) -> Option<u64> {
        None
    }
}
