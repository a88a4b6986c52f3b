//! Compiles shaders, and keeps the pipelines that were used last.

use super::Gpu;
use super::shader::Shader;
use crate::Result;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

const CAPACITY: usize = 256;

#[derive(Clone, Debug)]
pub struct Pipeline {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

/// Filled in by the first thread that needs it, while any others wait.
type Entry = Arc<OnceLock<Result<Pipeline>>>;

#[derive(Default)]
pub struct Pipelines(Mutex<Cache>);

#[derive(Default)]
struct Cache {
    /// Each with the time of its last use.
    entries: HashMap<Shader, (Entry, u64)>,
    clock: u64,
    compiled: u64,
}

impl Pipelines {
    pub fn compiled(&self) -> u64 {
        self.lock().compiled
    }

    #[cfg(target_family = "wasm")]
    pub fn clear(&self) {
        self.lock().entries.clear();
    }

    fn lock(&self) -> MutexGuard<'_, Cache> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Cache {
    fn entry(&mut self, shader: &Shader) -> Entry {
        self.clock += 1;
        if let Some((entry, last_use)) = self.entries.get_mut(shader) {
            *last_use = self.clock;
            return entry.clone();
        }
        if self.entries.len() >= CAPACITY {
            let oldest = self.entries.values().map(|&(_, last_use)| last_use).min();
            self.entries.retain(|_, &mut (_, last_use)| Some(last_use) != oldest);
        }
        let entry = Entry::default();
        self.entries.insert(shader.clone(), (entry.clone(), self.clock));
        entry
    }
}

impl Gpu {
    pub(super) fn pipeline(&self, shader: &Shader) -> Result<Pipeline> {
        let pipelines = &self.shared.pipelines;
        let entry = pipelines.lock().entry(shader);
        // The lock is not held, so that calls on other shaders go on meanwhile.
        let compile_once = || {
            let compiled = self.catching(shader.source.name, || compile(self, shader)).flatten();
            match compiled {
                Ok(_) => pipelines.lock().compiled += 1,
                // The cause may pass, as a lack of memory does.
                Err(_) => drop(pipelines.lock().entries.remove(shader)),
            }
            compiled
        };
        entry.get_or_init(compile_once).clone()
    }
}

/// # Safety
///
/// Nothing checks that the shader stays within its buffers, or that its loops end.
unsafe fn unchecked_module(gpu: &Gpu, shader: &Shader) -> Result<wgpu::ShaderModule> {
    let (label, wgsl) = (Some(shader.source.name), shader.wgsl());
    #[cfg(test)]
    let wgsl = super::trials::tests::with_planted_fault(wgsl);
    #[cfg(test)]
    let wgsl = super::reversed_threads::rewrite(shader, wgsl);
    #[cfg(not(target_family = "wasm"))]
    if shader.source.has_matrices() && gpu.info().backend == wgpu::Backend::Vulkan {
        let entry = wgpu::PassthroughShaderEntryPoint {
            name: "main".into(),
            // Only Metal reads this.
            workgroup_size: (1, 1, 1),
        };
        let descriptor = wgpu::ShaderModuleDescriptorPassthrough {
            label,
            entry_points: vec![entry].into(),
            spirv: Some(super::shader::spirv::translate(shader, &wgsl)?.into()),
            ..Default::default()
        };
        // SAFETY: naga validated the module, and its bindings are those of the layout in `compile`.
        return Ok(unsafe { gpu.device().create_shader_module_passthrough(descriptor) });
    }
    let checks = wgpu::ShaderRuntimeChecks {
        bounds_checks: false,
        force_loop_bounding: false,
        ..Default::default()
    };
    let descriptor =
        wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(wgsl.into()) };
    // SAFETY: the caller vouches for what these checks would.
    Ok(unsafe { gpu.device().create_shader_module_trusted(descriptor, checks) })
}

fn compile(gpu: &Gpu, shader: &Shader) -> Result<Pipeline> {
    let (device, label) = (gpu.device(), Some(shader.source.name));
    // SAFETY: every loop counts to a constant or to a bound that the host set, and every index is
    // made of those, of thread ids and of strides that the host checked against the buffers. The
    // only values from memory that reach either are lengths, which are clamped first.
    let module = unsafe { unchecked_module(gpu, shader) }?;

    let entry = |binding, ty| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
        count: None,
    };
    let mut entries = vec![entry(0, wgpu::BufferBindingType::Uniform)];
    entries.extend(shader.bindings.iter().map(|binding| {
        entry(
            binding.role.binding(),
            wgpu::BufferBindingType::Storage { read_only: !binding.writable },
        )
    }));
    let layout = device
        .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
    let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        label,
        bind_group_layouts: &[Some(&layout)],
        immediate_size: 0,
    });
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&pipeline_layout),
        module: &module,
        entry_point: Some("main"),
        // Kernels write workgroup memory before they read it, and zeroing it can be slow.
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: None,
    });
    Ok(Pipeline { pipeline, layout })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;
    use crate::gpu::shader::Constant::{Count, Flag};
    use crate::gpu::shader::Source;

    fn shader(name: &'static str, text: &'static str, variant: u32) -> Shader {
        let constants =
            vec![("SEGMENTS", Count(1)), ("BATCHED", Flag(false)), ("VARIANT", Count(variant))];
        Shader { source: Source { name, text }, constants, bindings: Vec::new() }
    }

    const EMPTY: &str = "@compute @workgroup_size(1) fn main() {}";

    #[test]
    fn a_rejected_shader_is_an_error_each_time_and_harms_no_other() {
        let gpu = Gpu::new().unwrap();
        let too_wide = shader("too wide", "@compute @workgroup_size(16384) fn main() {}", 0);
        for rejected in [shader("malformed", "fn main( {", 0), too_wide] {
            for _ in 0..2 {
                let error = gpu.pipeline(&rejected).unwrap_err();
                let is_named = error.to_string().contains(rejected.source.name);
                assert!(matches!(error, Error::Device { .. }) && is_named, "{error}");
            }
        }
        gpu.pipeline(&shader("empty", EMPTY, 0)).unwrap();
    }

    #[test]
    fn the_cache_keeps_only_the_pipelines_last_used() {
        let gpu = Gpu::new().unwrap();
        let compiles = |variant: usize| {
            let before = gpu.pipelines_compiled();
            gpu.pipeline(&shader("empty", EMPTY, variant as u32)).unwrap();
            gpu.pipelines_compiled() > before
        };
        assert!((0..CAPACITY).all(compiles));
        assert!(!compiles(0) && compiles(CAPACITY));
        assert_eq!(gpu.shared.pipelines.lock().entries.len(), CAPACITY);
        assert!(!compiles(0) && compiles(1));
    }
}
