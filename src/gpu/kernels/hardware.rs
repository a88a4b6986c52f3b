//! What a device offers.

use crate::gpu::shader::Words;
use crate::{DType, Error, Result};
use wgpu::{DeviceType, Features};

/// What decides the choice of kernels on a device.
#[derive(Clone, Debug)]
pub struct Hardware {
    pub is_software: bool,
    pub limits: wgpu::Limits,
    /// The multiply-adds of one dispatch or submission.
    pub most_work: u64,
    features: Features,
    widest_subgroup: usize,
    /// Of the cooperative matrices that multiply f16 into f32. Empty unless the caller opted in.
    pub matrix_sizes: Vec<usize>,
}

impl Hardware {
    pub fn new(device: &wgpu::Device, is_software: bool, matrix_sizes: Vec<usize>) -> Result<Self> {
        let limits = device.limits();
        macro_rules! require {
            ($($limit:ident >= $needed:expr),*) => {$(
                Error::check_limit("attnscope", $needed, stringify!($limit), limits.$limit.into())?;
            )*};
        }
        require!(
            max_storage_buffers_per_shader_stage >= 8,
            max_compute_workgroup_storage_size >= 16_352,
            max_compute_invocations_per_workgroup >= 256,
            max_compute_workgroup_size_x >= 256,
            max_compute_workgroups_per_dimension >= 65_535,
            max_storage_buffer_binding_size >= 1024
        );
        let info = device.adapter_info();
        // Half a second at 35 GFLOP/s, or at 275 on a discrete GPU. Watchdogs allow 2 seconds.
        let most_work = if info.device_type == DeviceType::DiscreteGpu { 1 << 36 } else { 1 << 33 };
        // Browsers get only the shaders that Chromium can check with no GPU. Its software adapter
        // has no f16, and subgroups need a directive there that naga refuses.
        let features =
            if cfg!(target_family = "wasm") { Features::empty() } else { device.features() };
        Ok(Self {
            is_software,
            most_work,
            limits,
            features,
            widest_subgroup: info.subgroup_max_size as usize,
            matrix_sizes,
        })
    }

    /// How to declare an input that is read four elements at a time.
    pub fn fastest_words(&self, dtype: DType) -> Words {
        // lavapipe checks the bounds of each word that it reads, so longer words are faster.
        if self.is_software && self.features.contains(Features::SHADER_INT64) {
            Words::Paired
        } else if dtype == DType::F16 && self.features.contains(Features::SHADER_F16) {
            Words::NativeF16
        } else {
            Words::Plain
        }
    }

    /// Whether a workgroup of `threads` can use subgroups, all of them full.
    pub fn has_subgroups(&self, threads: usize) -> bool {
        self.features.contains(Features::SUBGROUP) && threads.is_multiple_of(self.widest_subgroup)
    }

    /// Bindings start at multiples of this.
    pub fn alignment(&self) -> u64 {
        u64::from(self.limits.min_storage_buffer_offset_alignment).max(16)
    }

    /// The largest binding. Past 2 GiB a shader's indices could overflow.
    pub fn binding_bytes(&self) -> u64 {
        self.limits.max_storage_buffer_binding_size.min(self.limits.max_buffer_size).min(1 << 31)
            / 4
            * 4
    }

    /// Fails unless one binding can hold this much, wherever it starts.
    pub fn check_binding(&self, what: impl std::fmt::Display, bytes: u64) -> Result<()> {
        let what = format_args!("{what}, in bytes,");
        Error::check_limit(
            what,
            bytes + self.alignment(),
            "max_storage_buffer_binding_size",
            self.binding_bytes(),
        )
    }

    /// Keys are split until there are about this many workgroups.
    pub fn groups_to_fill(&self) -> u64 {
        if self.is_software { 16 } else { 1024 }
    }
}
