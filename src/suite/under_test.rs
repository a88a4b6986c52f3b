//! What is checked: the kernels of an adapter, the CPU's SIMD levels, or both.

use crate::{Backend, Gpu, Kernel, SimdLevel};

/// The kernels and SIMD levels to check.
pub struct UnderTest {
    /// The GPU whose kernels to check, if any.
    pub gpu: Option<Gpu>,
    /// The one kernel to check, if not all.
    pub kernel: Option<Kernel>,
    /// The levels of the CPU backend to check.
    pub levels: Vec<SimdLevel>,
}

impl UnderTest {
    /// A backend, with its name, for each kernel that `choose` picks and then for each level.
    pub fn backends<E>(
        &self,
        choose: impl FnOnce(&Gpu) -> Result<Vec<Kernel>, E>,
    ) -> Result<Vec<NamedBackend>, E> {
        let mut all: Vec<NamedBackend> = Vec::new();
        if let Some(gpu) = &self.gpu {
            for kernel in choose(gpu)? {
                all.push((kernel.to_string(), Box::new(gpu.with_kernel(kernel))));
            }
        }
        for &level in &self.levels {
            all.push((level.to_string(), Box::new(level)));
        }
        Ok(all)
    }
}

type NamedBackend = (String, Box<dyn Backend>);
