//! What a device offers.

use crate::{Error, Result};

/// What decides the choice of kernels on a device.
#[derive(Clone, Debug)]
pub struct Hardware {
    pub is_software: bool,
    pub limits: wgpu::Limits,
    pub features: wgpu::Features,
}

impl Hardware {
    pub fn new(device: &wgpu::Device, is_software: bool) -> Result<Self> {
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
        Ok(Self { is_software, limits, features: device.features() })
    }

    /// lavapipe checks the bounds of each word that it reads, so longer words are faster.
    pub fn reads_word_pairs(&self) -> bool {
        self.is_software && self.features.contains(wgpu::Features::SHADER_INT64)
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

    /// Keys are split until there are about this many workgroups.
    pub fn groups_to_fill(&self) -> u64 {
        if self.is_software { 16 } else { 1024 }
    }
}
