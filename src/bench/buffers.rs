//! Puts random inputs on the device, gigabytes of them without as much on the host.

use super::commands;
use crate::front_end::Random;
use crate::front_end::{Error, Result};
use crate::{DType, DeviceTensor, Gpu, Inputs, Layout, wgpu};

/// Random values repeat after this many 4-byte words. It is prime, so that no two rows or heads
/// are alike, and a kernel that reads the wrong one is still caught.
const PERIOD_WORDS: u64 = 1_048_573;

/// Tensors for each request. Those of one name share a buffer, so that requests share dispatches.
pub fn allocate(gpu: &Gpu, batch: &[Inputs<Layout>]) -> Result<Vec<Inputs<DeviceTensor>>> {
    let limits = gpu.device().limits();
    let alignment = u64::from(limits.min_storage_buffer_offset_alignment).max(16);
    let mut tensors = vec![Inputs::default(); batch.len()];
    for (name, _) in batch[0].iter() {
        let (mut places, mut bytes) = (Vec::new(), 0u64);
        for layout in batch.iter().filter_map(|request| request.get(name)) {
            let offset = bytes.checked_next_multiple_of(alignment).unwrap_or(u64::MAX);
            places.push((offset, layout));
            bytes = offset.saturating_add(layout.bytes());
        }
        let limit = limits.max_buffer_size;
        if bytes > limit {
            return Err(Error::no_room(format!(
                "`{name}` needs {bytes} bytes, but `max_buffer_size` is {limit}"
            )));
        }
        let buffer = buffer(gpu, bytes)?;
        for (request, (offset, layout)) in tensors.iter_mut().zip(places) {
            *request.field_mut(name).expect("an input's name") =
                Some(DeviceTensor::new(buffer.clone(), offset, layout.clone())?);
        }
    }
    Ok(tensors)
}

/// A buffer for shaders and copies.
pub fn buffer(gpu: &Gpu, bytes: u64) -> Result<wgpu::Buffer> {
    let words = usize::try_from(bytes.div_ceil(4)).map_err(Error::no_room)?;
    Ok(gpu.zeros(Layout::new(DType::F32, &[words]))?.buffer().clone())
}

/// Fills the whole buffer with unit-normal values.
pub fn fill(gpu: &Gpu, buffer: &wgpu::Buffer, dtype: DType, random: &mut Random) -> Result<()> {
    let period = buffer.size().min(4 * PERIOD_WORDS);
    let block = gpu.upload(random.tensor(dtype, &[period as usize / dtype.size()])?)?;
    commands::run(gpu, |encoder| {
        for at in (0..buffer.size()).step_by(period as usize) {
            let bytes = period.min(buffer.size() - at);
            encoder.copy_buffer_to_buffer(block.buffer(), block.offset(), buffer, at, bytes);
        }
    })?;
    commands::check_ran(first_word(gpu, buffer)? == first_word(gpu, block.buffer())?)
}

/// Runs `work`, which must leave the buffer's first word other than zero, and checks that it did.
pub fn checking_it_ran<T>(
    gpu: &Gpu,
    buffer: &wgpu::Buffer,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    commands::run(gpu, |encoder| encoder.clear_buffer(buffer, 0, Some(4)))?;
    commands::check_ran(first_word(gpu, buffer)? == 0)?;
    let outcome = work()?;
    commands::check_ran(first_word(gpu, buffer)? != 0)?;
    Ok(outcome)
}

fn first_word(gpu: &Gpu, buffer: &wgpu::Buffer) -> Result<i32> {
    let word = DeviceTensor::new(buffer.clone(), 0, Layout::new(DType::I32, &[1]))?;
    Ok(gpu.download(&word)?.as_array::<i32>()?[0])
}
