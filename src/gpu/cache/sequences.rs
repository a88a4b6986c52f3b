//! What a cache does to whole sequences: truncate, fork, save and resume.

use super::KvCache;
use super::recording::Admitted;
use crate::backend::Pending;
use crate::error::{Error, Result};
use crate::gpu::device::Job;
use crate::gpu::kernels::common::StateLayout;
use crate::gpu::plan::{Bound, Buffers};
use crate::gpu::schedule;
use crate::gpu::tensor::DeviceTensor;
use crate::paging::{Change, RowFormat, SavedSequence};
use crate::spec::{CacheConfig, DType, Layout, Tensor};
use ndarray::{ArrayView3, Ix3, s};
use wgpu::CommandEncoder;

impl KvCache {
    /// Empties one sequence, at this point of the encoder, and frees the pages that no other has.
    pub fn reset(&mut self, sequence: usize, encoder: &mut CommandEncoder) -> Result<()> {
        self.truncate(sequence, 0, encoder)
    }

    /// [`Stream::truncate`](crate::Stream::truncate), at this point of the encoder.
    ///
    /// After a step with `query_lengths`, only the device may know how far back a sequence can go:
    /// until that step is submitted, and for good under a window with neither a capacity nor a
    /// margin. Going further then gives NaN in its later steps, until it is reset.
    pub fn truncate(
        &mut self,
        sequence: usize,
        tokens: u64,
        encoder: &mut CommandEncoder,
    ) -> Result<()> {
        self.edit(Change::Truncate { sequence, tokens }, None, Some(encoder))
    }

    /// [`Stream::fork`](crate::Stream::fork), at this point of the encoder.
    pub fn fork(&mut self, from: usize, to: usize, encoder: &mut CommandEncoder) -> Result<()> {
        if from == to {
            return self.config.check_sequence(from);
        }
        self.edit(Change::Fork { from, to }, None, Some(encoder))
    }

    /// [`Stream::resume`](crate::Stream::resume), at this point of the encoder.
    pub fn resume(
        &mut self,
        sequence: usize,
        saved: &SavedSequence,
        encoder: &mut CommandEncoder,
    ) -> Result<()> {
        let saved = saved.fitted_to(&self.config)?;
        self.edit(Change::Resume { sequence, extent: saved.extent }, Some(&saved), Some(encoder))
    }

    /// Copies a sequence to the host, and keeps it. Submit or drop the cache's encoders first.
    #[cfg(not(target_family = "wasm"))]
    pub fn save(&mut self, sequence: usize) -> Result<SavedSequence> {
        pollster::block_on(self.save_async(sequence))
    }

    /// [`save`](Self::save) without blocking. This call takes the copy, and the future borrows nothing.
    pub fn save_async(
        &mut self,
        sequence: usize,
    ) -> impl Future<Output = Result<SavedSequence>> + use<> {
        let pending = self.start_saving(sequence);
        async move { pending?.await }
    }

    /// Without an encoder, the change is submitted.
    pub(super) fn edit(
        &mut self,
        change: Change,
        saved: Option<&SavedSequence>,
        encoder: Option<&mut CommandEncoder>,
    ) -> Result<()> {
        let admitted = self.admit(change.clone(), false, encoder.as_deref())?;
        let bound = self.bind_edit(&admitted, &change, saved)?;
        match encoder {
            Some(encoder) => self.record_change(admitted, &bound, encoder),
            None => self.submit_change(admitted, &bound)?,
        }
        Ok(())
    }

    fn bind_edit(
        &self,
        admitted: &Admitted,
        change: &Change,
        saved: Option<&SavedSequence>,
    ) -> Result<Bound> {
        let mut buffers = Buffers::default();
        let memory = self.memory_for(admitted).place(&self.config, &mut buffers);
        let mut upload = |rows: &ndarray::Array3<u32>| {
            let rows = rows.as_standard_layout();
            let words: &[i32] = bytemuck::cast_slice(rows.as_slice().expect("in order"));
            let words = ArrayView3::from_shape(rows.dim(), words).expect("of that shape");
            self.gpu.upload(words).map(|uploaded| buffers.place(&uploaded))
        };
        let rows = match saved {
            Some(SavedSequence { rows: [keys, values], .. }) => {
                Some([upload(keys)?, upload(values)?])
            }
            None => None,
        };
        let schedule = schedule::cache::edit(&self.gpu.shared.hardware, &memory, change, rows)?;
        self.gpu.bind(&schedule, &buffers, &self.workspace)
    }

    pub(super) fn start_saving(&mut self, sequence: usize) -> Result<Pending<SavedSequence>> {
        self.config.check_sequence(sequence)?;
        self.settle();
        let (gpu, config, layout) = (&self.gpu, self.config.clone(), self.memory.layout);
        let doubt = (self.journal.doubt(None) * config.page_size) as u64;
        let recorded = self.journal.expected.extent(sequence).tokens;
        let most = recorded + doubt;
        let room = config.most_seen(config.margin).unwrap_or(layout.table_width * config.page_size);
        let count = most.min(room as u64) as usize;
        let [keys, values] = RowFormat::new(&config)
            .words
            .map(|words| gpu.zeros(Layout::new(DType::I32, &[config.kv_heads, count, words])));
        let rows = [keys?, values?];

        let mut buffers = Buffers::default();
        let memory = self.memory.place(&config, &mut buffers);
        let placed = rows.each_ref().map(|rows| buffers.place(rows));
        let schedule = schedule::cache::save(&gpu.shared.hardware, &memory, sequence, placed)?;
        let bound = gpu.bind(&schedule, &buffers, &self.workspace)?;
        let record = |job: &mut Job<'_>| {
            self.moves.iter().for_each(|open| job.record(&open.bound.steps));
            job.record(&bound.steps);
            Ok(())
        };
        let held = self.memory.state.slice(0, layout.sequences(sequence..sequence + 1))?;
        let tensors: Vec<DeviceTensor> = [held].into_iter().chain(rows).collect();
        let pending = gpu.submit_and_read(record, &tensors)?;
        let is_exact = !self.journal.is_guessing();
        Ok(Box::pin(async move {
            let saved = saved_from(config, sequence, pending.await?)?;
            if is_exact && saved.tokens() != recorded {
                let found = format!("{sequence}, which an encoder of yours has yet to change");
                return Err(Error::argument(
                    "sequence",
                    found,
                    "that encoder submitted or dropped",
                ));
            }
            Ok(saved)
        }))
    }
}

/// From the sequence's words of the state, and its rows of keys and of values.
fn saved_from(
    config: CacheConfig,
    sequence: usize,
    read: Vec<Tensor<'_>>,
) -> Result<SavedSequence> {
    let words =
        |index: usize| read[index].as_array::<i32>().map(|all| all.mapv(i32::cast_unsigned));
    let held = Vec::from_iter(words(0)?);
    let extent = StateLayout::extent(&held);
    let Some(extent) = extent.filter(|extent| extent.held() <= read[1].shape()[1]) else {
        let found = format!("{sequence}, on which a change failed on the device");
        return Err(Error::argument("sequence", found, "one that has been reset since"));
    };
    let rows = |index| {
        let all = words(index)?.into_dimensionality::<Ix3>().expect("three axes");
        Ok::<_, Error>(all.slice(s![.., ..extent.held(), ..]).as_standard_layout().into_owned())
    };
    Ok(SavedSequence { config, extent, rows: [rows(1)?, rows(2)?] })
}
