//! What a device offers.

use crate::error::{Error, Result};
use crate::spec::DType;
use wgpu::{AdapterInfo, Backend, DeviceType, Features};

/// What decides the choice of kernels on a device.
#[derive(Clone, Debug)]
pub struct Hardware {
    pub is_software: bool,
    /// Whether shaders go through FXC, DirectX 12's older compiler, which is slow on large ones.
    pub has_fxc: bool,
    pub limits: wgpu::Limits,
    /// The multiply-adds of the fewest workgroups that fill the device. Keys are split to stay under
    /// it. That changes the last bits of results, so it goes by the kind of device and not by timing.
    pub most_work_when_full: u64,
    /// Those that the portable kernels may use.
    pub features: Features,
    pub widest_subgroup: usize,
    /// Whether a shader can ask the driver how many subgroups it has, and which one it is in. On
    /// DirectX naga works those out, by taking all subgroups to be full.
    pub numbers_subgroups: bool,
    pub matrices: Vec<MatrixType>,
}

/// Square cooperative matrices that are multiplied into f32 sums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MatrixType {
    pub size: usize,
    pub element: DType,
}

impl Hardware {
    pub fn new(
        info: &AdapterInfo,
        limits: wgpu::Limits,
        features: Features,
        matrices: Vec<MatrixType>,
    ) -> Result<Self> {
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
        // Half a second at 550, 140 and 70 GFLOP/s. A browser does not say what its GPU is.
        let most_work_when_full = match info.device_type {
            DeviceType::DiscreteGpu => 1 << 37,
            DeviceType::IntegratedGpu => 1 << 35,
            _ => 1 << 34,
        };
        // wgpu gives 64 for every Metal device.
        let is_apple = info.backend == Backend::Metal && info.name.starts_with("Apple");
        Ok(Self {
            is_software: is_software(info),
            // wgpu does not say which compiler it uses, but offers subgroups only with DXC.
            has_fxc: info.backend == Backend::Dx12 && !features.contains(Features::SUBGROUP),
            most_work_when_full,
            limits,
            features,
            widest_subgroup: if is_apple { 32 } else { info.subgroup_max_size as usize },
            numbers_subgroups: info.backend != Backend::Dx12,
            matrices,
        })
    }

    /// Those of its features that some portable kernel would use.
    pub fn optional_features(&self) -> Features {
        let words = if self.is_software && self.features.contains(Features::SHADER_INT64) {
            Features::SHADER_INT64
        } else {
            Features::SHADER_F16
        };
        self.features & (words | Features::SUBGROUP)
    }

    /// The workgroup memory that a kernel may use.
    pub fn workgroup_bytes(&self) -> usize {
        self.limits.max_compute_workgroup_storage_size as usize
    }

    pub fn most_threads(&self) -> usize {
        let limits = &self.limits;
        limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x)
            as usize
    }

    /// The threads to allow for each strip of a matrix kernel, so that none lacks a subgroup.
    pub fn matrix_subgroup(&self, size: usize) -> usize {
        if self.stands_in_for_amd(size) { 64 } else { self.widest_subgroup }
    }

    /// The bytes of workgroup memory that a matrix kernel may use.
    pub fn matrix_memory(&self, size: usize) -> usize {
        let own = self.workgroup_bytes();
        if self.stands_in_for_amd(size) { 2 * own } else { own }
    }

    /// lavapipe runs 16 x 16 matrices only to check them, so it gets the very shaders that Mesa's AMD
    /// driver does. It advertises 32 KiB of workgroup memory, and allocates what a shader asks for.
    fn stands_in_for_amd(&self, size: usize) -> bool {
        self.is_software && size == 16
    }

    /// Whether subgroups are likely to be full, and so to help, in a workgroup of `threads`.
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

    /// A dispatch with fewer workgroups than this may leave part of the device idle.
    pub fn full_groups(&self) -> u64 {
        self.groups_to_fill() / 2
    }

    /// Splitting keys to fill the device stops here, where merging would cost more than it gains.
    pub fn fewest_keys_in_a_split(&self) -> usize {
        if self.is_software { 256 } else { 64 }
    }

    /// Of each of the two scratch buffers. The first holds the sums of a full device's workgroups.
    pub fn scratch_bytes(&self) -> [u64; 2] {
        let caps = if self.is_software { [24 << 20, 8 << 20] } else { [64 << 20, 32 << 20] };
        caps.map(|cap: u64| cap.min(self.binding_bytes()))
    }
}

/// A virtual machine may pass llvmpipe on under another device type.
pub fn is_software(info: &wgpu::AdapterInfo) -> bool {
    info.device_type == DeviceType::Cpu || info.name.to_lowercase().contains("llvmpipe")
}
