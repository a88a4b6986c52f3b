//! A case on the CPU backend: the whole public call, on random host tensors.

use super::clock::Timing;
use super::device::NoRoom;
use super::feed::Feed;
use super::request::{self, Request};
use super::view::View;
use super::{Case, Resident, replay};
use crate::random::Random;
use anyhow::{Result, ensure};
use attnscope::{Attention, Inputs, Output, Plan, SimdLevel, Stream, Tensor};
use std::cell::RefCell;
use std::hint::black_box;
use std::time::Instant;

pub struct OnHost {
    level: SimdLevel,
    attention: Attention,
    inputs: Vec<Inputs<Tensor<'static>>>,
    /// A streamed case's full cache.
    stream: Option<RefCell<Stream>>,
    /// Of the first call, since each step of a stream changes its cache.
    mismatches: Vec<String>,
}

impl OnHost {
    pub fn new(level: SimdLevel, case: &Case) -> Result<Self> {
        let (attention, inputs) = (case.options.attention(), random(&case.requests())?);
        let mut this = Self { level, attention, inputs, stream: None, mismatches: Vec::new() };
        let outputs = this.call()?;
        this.mismatches = request::mismatches(case, |index, call| {
            Ok(Request::on_host(call, &this.inputs[index], &outputs[index]))
        })?;
        Ok(this)
    }

    pub fn streamed(level: SimdLevel, case: &Case) -> Result<Self> {
        let feed = Feed::new(case)?;
        let mut inputs = random(&[feed.history, feed.chunk])?;
        let history = inputs.remove(0);
        let mut stream = Stream::new(&level, &feed.cache)?;
        stream.push(&Attention::new(), &history)?;
        let attention = case.options.stream_attention();
        let found = stream.push(&attention, &inputs[0])?;
        let mismatches =
            replay::mismatches(&feed, &[&history, &inputs[0]].map(View::of_host), &found)?;
        Ok(Self { level, attention, inputs, stream: Some(RefCell::new(stream)), mismatches })
    }

    fn call(&self) -> Result<Vec<Output>> {
        Ok(match (&self.stream, &self.inputs[..]) {
            (Some(stream), chunk) => vec![stream.borrow_mut().push(&self.attention, &chunk[0])?],
            (None, [inputs]) => vec![self.attention.run(&self.level, inputs)?],
            (None, batch) => self.attention.run_batch(&self.level, batch)?,
        })
    }
}

/// Asks for the inputs of all the calls at once, which the system may refuse. It would grant them
/// one by one, and end the process as they were filled.
pub fn find_room(calls: &[Case]) -> Result<()> {
    let mut bytes = 0u64;
    for layouts in calls.iter().map(Case::layouts) {
        bytes = layouts.iter().fold(bytes, |sum, (_, layout)| sum.saturating_add(layout.bytes()));
    }
    let mut room = Vec::<u8>::new();
    let fits = usize::try_from(bytes).is_ok_and(|bytes| room.try_reserve_exact(bytes).is_ok());
    // An allocation that nothing uses may be optimised away, and so never fail.
    black_box(room);
    ensure!(fits, NoRoom(format!("its inputs need {bytes} bytes of memory")));
    Ok(())
}

fn random(calls: &[Case]) -> Result<Vec<Inputs<Tensor<'static>>>> {
    find_room(calls)?;
    let mut random = Random::new();
    let fill = |call: &Case| {
        call.layouts().try_map(|_, layout| random.tensor(layout.dtype(), layout.shape()))
    };
    calls.iter().map(fill).collect()
}

impl Resident for OnHost {
    /// Allocating the results and freeing them both count.
    fn time(&self) -> Result<Timing> {
        let start = Instant::now();
        drop(black_box(self.call()?));
        Ok(Timing { host: start.elapsed(), device: None })
    }

    fn mismatches(&self) -> Result<Vec<String>> {
        Ok(self.mismatches.clone())
    }

    fn kernel(&self) -> String {
        self.level.to_string()
    }

    fn extra_bytes(&self) -> Option<u64> {
        None
    }

    fn submissions(&self) -> Option<usize> {
        None
    }

    fn plan(&self) -> Option<&Plan> {
        None
    }
}
