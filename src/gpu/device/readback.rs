//! Brings device tensors back to the host.

use super::Gpu;
use super::ledger::Proof;
use super::pool::Supply;
use super::submit::Job;
use super::upload::pack;
use crate::backend::Pending;
use crate::error::try_filled;
use crate::error::{Error, Result};
use crate::gpu::tensor::DeviceTensor;
use crate::spec::{DType, Element, Layout, Tensor};
use futures_intrusive::channel::shared::oneshot_channel;
use half::{bf16, f16};
use ndarray::{ArrayD, ArrayViewD, IxDyn, ShapeBuilder};
use std::ops::Range;
use wgpu::BufferUsages;

/// A mappable buffer, how much of it is used, and the layout and bytes of each tensor in it.
type Staged = (wgpu::Buffer, u64, Vec<(Layout, Range<usize>)>);

impl Gpu {
    /// Copies a tensor to the host, after all the work that was submitted before.
    #[cfg(not(target_family = "wasm"))]
    pub fn download(&self, tensor: &DeviceTensor) -> Result<Tensor<'static>> {
        pollster::block_on(self.download_async(tensor))
    }

    /// [`download`](Self::download) without blocking. This call submits the copy, so the future gives
    /// what the tensor holds now, however late it is awaited. It borrows nothing.
    pub fn download_async(
        &self,
        tensor: &DeviceTensor,
    ) -> impl Future<Output = Result<Tensor<'static>>> + use<> {
        let pending = self.submit_and_read(|_| Ok(()), std::slice::from_ref(tensor));
        async move { Ok(pending?.await?.remove(0)) }
    }

    /// Waits for all that was submitted, and is an [`Error::Device`] unless all of this `Gpu`'s work
    /// on device tensors ran: its uploads, and the steps that it submitted or you recorded.
    ///
    /// Metal can drop a job with no error. Every call that reads a result makes this check, so it is
    /// needed only for results that you read or use yourself. An encoder that was never submitted
    /// is no error. Once a job is lost, no device tensor of this `Gpu` can be read again.
    #[cfg(not(target_family = "wasm"))]
    pub fn check_jobs(&self) -> Result<()> {
        pollster::block_on(self.check_jobs_async())
    }

    /// [`check_jobs`](Self::check_jobs) without blocking, for the work submitted before this call.
    pub fn check_jobs_async(&self) -> impl Future<Output = Result<()>> + use<> {
        let pending = self.read_nothing();
        async move { pending?.await.map(drop) }
    }

    fn read_nothing(&self) -> Result<Pending<Vec<Tensor<'static>>>> {
        self.submit_and_read(|_| Ok(()), &[])
    }

    /// Submits what `record` records, and with it the copies that bring `tensors` back.
    pub(crate) fn submit_and_read(
        &self,
        record: impl FnOnce(&mut Job<'_>) -> Result<()>,
        tensors: &[DeviceTensor],
    ) -> Result<Pending<Vec<Tensor<'static>>>> {
        self.shared.owner.check_all(tensors.iter().map(|tensor| ("tensor", tensor)))?;
        if let Some(tensor) =
            tensors.iter().find(|t| !t.buffer().usage().contains(BufferUsages::COPY_SRC))
        {
            return Err(Error::argument(
                "buffer",
                format!("{:?}", tensor.buffer().usage()),
                "COPY_SRC usage",
            ));
        }
        let ledger = self.ledger()?.clone();
        let tensors = &[tensors, std::slice::from_ref(&ledger.page)].concat();
        let words =
            |tensor: &DeviceTensor| tensor.offset() / 4 * 4..tensor.bytes().end.next_multiple_of(4);
        let size = |tensor: &DeviceTensor| words(tensor).end - words(tensor).start;
        let mut staged: Vec<Staged> = Vec::new();
        let (mut copies, loan) = (Vec::new(), self.loan());
        for (members, offsets, bytes) in pack(tensors, size, 8, self.limits().max_buffer_size) {
            let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
            let buffer = self.supply(Supply::Overwritten(&loan), "a download", bytes, usage)?;
            let mut contents = Vec::new();
            for (tensor, offset) in members.iter().zip(offsets) {
                copies.push((tensor, buffer.clone(), offset));
                let start = (offset + tensor.offset() % 4) as usize;
                contents.push((
                    tensor.layout().clone(),
                    start..start + tensor.layout().bytes() as usize,
                ));
            }
            staged.push((buffer, bytes.max(4), contents));
        }

        let (reading, submission, sent) = self.submit_with(|job| {
            record(job)?;
            for (tensor, to, offset) in copies.iter().filter(|(tensor, ..)| size(tensor) > 0) {
                job.encoder.copy_buffer_to_buffer(
                    tensor.buffer(),
                    words(tensor).start,
                    to,
                    *offset,
                    size(tensor),
                );
            }
            Ok(ledger.start_reading(self.queue(), &job.encoder))
        })?;
        let map = |(buffer, used, _): &Staged| {
            let (sender, receiver) = oneshot_channel();
            buffer.map_async(wgpu::MapMode::Read, ..*used, move |result| drop(sender.send(result)));
            receiver
        };
        let lost = || Error::device("the results could not be read; the device may be lost");
        let mappings = self
            .catching("a download", || staged.iter().map(map).collect::<Vec<_>>())
            .map_err(|_| lost())?;
        let (finished, gpu) = (self.wait_for(Some(submission)), self.clone());

        Ok(Box::pin(async move {
            // A browser tells of a failed allocation only now.
            finished.await.inspect_err(|error| gpu.shared.pool.yield_to(error))?;
            let mut tensors = Vec::new();
            for ((buffer, used, contents), mapping) in staged.iter().zip(mappings) {
                mapping.receive().await.ok_or_else(lost)?.map_err(|_| lost())?;
                let bytes = buffer.get_mapped_range(..*used).map_err(Error::device)?;
                for (layout, range) in contents {
                    tensors.push(to_host(layout, &bytes[range.clone()])?);
                }
                drop(bytes);
                gpu.catching("a download", || buffer.unmap())?;
            }
            loan.repay();
            let page = tensors.pop().expect("it was added above");
            if let Proof::ReadAgain = ledger.check(&reading, sent, page)? {
                let again = gpu.read_nothing()?;
                again.await?;
            }
            Ok(tensors)
        }))
    }

    /// wgpu holds an upload's memory until the next submission has run, and a call that fails makes
    /// none. A smaller try needs that memory.
    pub(crate) fn releasing_on_error<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        call().inspect_err(|error| {
            self.shared.pool.yield_to(error);
            #[cfg(not(target_family = "wasm"))]
            if self.flush_uploads().is_ok() {
                self.wait_until_idle();
            }
        })
    }

    /// Also runs the callbacks of all that was submitted. A browser cannot wait. An error is left to
    /// the next read.
    pub(crate) fn wait_until_idle(&self) {
        #[cfg(not(target_family = "wasm"))]
        drop(pollster::block_on(self.wait_for(None)));
    }

    #[cfg(not(target_family = "wasm"))]
    fn wait_for(&self, submission_index: Option<wgpu::SubmissionIndex>) -> Pending<()> {
        let device = self.device().clone();
        let wait = wgpu::PollType::Wait { submission_index, timeout: None };
        self.shared.waiter.run(move || device.poll(wait).map(drop).map_err(Error::device))
    }

    #[cfg(target_family = "wasm")]
    fn wait_for(&self, _: Option<wgpu::SubmissionIndex>) -> Pending<()> {
        let (errors, (sender, receiver)) = (self.late_errors(), oneshot_channel());
        // A mapping may complete before the callbacks that count the caller's signatures.
        self.queue().on_submitted_work_done(move || drop(sender.send(())));
        Box::pin(async move {
            errors.await?;
            receiver.receive().await;
            Ok(())
        })
    }
}

fn to_host(layout: &Layout, bytes: &[u8]) -> Result<Tensor<'static>> {
    fn copy<S: bytemuck::Pod, T: Element + Default>(
        layout: &Layout,
        bytes: &[u8],
        convert: impl Fn(S) -> T,
    ) -> Result<Tensor<'static>> {
        let too_large = |_| Error::OutOfMemory { what: format!("{layout} on the host") };
        let len = layout.shape().iter().fold(1usize, |len, &axis| len.saturating_mul(axis));
        let mut array =
            ArrayD::from_shape_vec(layout.shape(), try_filled("tensor", len, T::default())?)
                .map_err(too_large)?;
        if len > 0 {
            let shape = IxDyn(layout.shape()).strides(IxDyn(layout.strides()));
            let stored =
                ArrayViewD::from_shape(shape, bytemuck::cast_slice(bytes)).map_err(too_large)?;
            array.zip_mut_with(&stored, |to, &from| *to = convert(from));
        }
        Ok(array.into())
    }
    match layout.dtype() {
        DType::F32 => copy(layout, bytes, |x: f32| x),
        DType::F16 => copy(layout, bytes, |x: f16| x),
        DType::BF16 => copy(layout, bytes, |x: bf16| x),
        DType::I32 => copy(layout, bytes, |x: i32| x),
        DType::I8 => copy(layout, bytes, |x: i8| x),
        DType::FP8 => copy(layout, bytes, float8::F8E4M3::from_bits),
        DType::Bool => copy(layout, bytes, |x: u8| x != 0),
    }
}
