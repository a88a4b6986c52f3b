//! Compiles shaders, and keeps the pipelines that were used last.

use super::Gpu;
use crate::error::Result;
use crate::gpu::shader::Shader;
use lru::LruCache;
use parking_lot::Mutex;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(256).unwrap();

#[derive(Clone, Debug)]
pub struct Pipeline {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

/// Filled in by the first thread that needs it, while any others wait.
type Entry = Arc<OnceLock<Result<Pipeline>>>;

pub struct Pipelines {
    entries: Mutex<LruCache<Shader, Entry>>,
    compiled: AtomicU64,
}

impl Default for Pipelines {
    fn default() -> Self {
        Self { entries: Mutex::new(LruCache::new(CAPACITY)), compiled: AtomicU64::new(0) }
    }
}

impl Pipelines {
    pub fn compiled(&self) -> u64 {
        self.compiled.load(Relaxed)
    }

    #[cfg(target_family = "wasm")]
    pub fn clear(&self) {
        self.entries.lock().clear();
    }
}

impl Gpu {
    pub(crate) fn pipeline(&self, shader: &Shader) -> Result<Pipeline> {
        let pipelines = &self.shared.pipelines;
        let entry = pipelines.entries.lock().get_or_insert_ref(shader, Entry::default).clone();
        // The lock is not held, so that calls on other shaders go on meanwhile.
        let compile_once = || {
            let compiled = self.catching(shader.source.name(), || compile(self, shader)).flatten();
            match compiled {
                Ok(_) => _ = pipelines.compiled.fetch_add(1, Relaxed),
                // The cause may pass, as a lack of memory does.
                Err(_) => drop(pipelines.entries.lock().pop(shader)),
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
    let (label, wgsl) = (Some(shader.source.name()), shader.wgsl());
    #[cfg(test)]
    let wgsl = crate::gpu::tests::rewritten(shader, wgsl);
    #[cfg(not(target_family = "wasm"))]
    if shader.has_matrices && gpu.info().backend == wgpu::Backend::Vulkan {
        let entry = wgpu::PassthroughShaderEntryPoint {
            name: "main".into(),
            // Only Metal reads this.
            workgroup_size: (1, 1, 1),
        };
        let descriptor = wgpu::ShaderModuleDescriptorPassthrough {
            label,
            entry_points: vec![entry].into(),
            spirv: Some(crate::gpu::shader::spirv::translate(shader, &wgsl)?.into()),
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
    let (device, label) = (gpu.device(), Some(shader.source.name()));
    // SAFETY: every loop counts to a constant or to a bound that the host set, and every index is
    // made of those, of thread ids and of strides that the host checked against the buffers. The
    // only values from memory that reach either are lengths, starts and pages, which are checked or
    // clamped first.
    let module = unsafe { unchecked_module(gpu, shader) }?;

    let entry = |binding, ty| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
        count: None,
    };
    let mut entries = vec![entry(0, wgpu::BufferBindingType::Uniform)];
    entries.extend(shader.bindings.iter().zip(1..).map(|(binding, index)| {
        entry(index, wgpu::BufferBindingType::Storage { read_only: !binding.writable })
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
    use crate::gpu::shader::{Constant, Params, ParamsLayout, Source, View};

    fn shader(path: &'static str, text: &'static str, variant: u32) -> Shader {
        let mut params = ParamsLayout::default();
        Params::default().add_view(&mut params, "unused", View::default());
        Shader {
            source: Source { path, text },
            constants: vec![("variant", Constant::Count(variant))],
            params,
            segments: 1,
            bindings: Vec::new(),
            generated: Vec::new(),
            has_matrices: false,
        }
    }

    const EMPTY: &str = "@compute @workgroup_size(1) fn main() {}";

    #[test]
    fn a_rejected_shader_is_an_error_each_time_and_harms_no_other() {
        let gpu = Gpu::new().unwrap();
        let too_wide = shader("too wide", "@compute @workgroup_size(16384) fn main() {}", 0);
        for rejected in [shader("malformed", "fn main( {", 0), too_wide] {
            for _ in 0..2 {
                let error = gpu.pipeline(&rejected).unwrap_err();
                let is_named = error.to_string().contains(rejected.source.name());
                assert!(matches!(error, Error::Device { .. }) && is_named, "{error}");
            }
        }
        gpu.pipeline(&shader("empty", EMPTY, 0)).unwrap();
    }

    #[test]
    fn shaders_of_one_name_with_other_text_are_other_pipelines() {
        let gpu = Gpu::new().unwrap();
        let with =
            |text: &str| Shader { generated: vec![text.into()], ..shader("empty", EMPTY, 0) };
        for text in ["const A = 1;", "const A = 2;", "const A = 1;"] {
            gpu.pipeline(&with(text)).unwrap();
        }
        assert_eq!(gpu.pipelines_compiled(), 2);
        gpu.pipeline(&shader("empty", EMPTY, 0)).unwrap();
        gpu.pipeline(&shader("empty", "fn main( {", 0)).unwrap_err();
    }

    #[test]
    fn the_cache_keeps_only_the_pipelines_last_used() {
        let gpu = Gpu::new().unwrap();
        let compiles = |variant: usize| {
            let before = gpu.pipelines_compiled();
            gpu.pipeline(&shader("empty", EMPTY, variant as u32)).unwrap();
            gpu.pipelines_compiled() > before
        };
        assert!((0..CAPACITY.get()).all(compiles));
        assert!(!compiles(0) && compiles(CAPACITY.get()));
        assert_eq!(gpu.shared.pipelines.entries.lock().len(), CAPACITY.get());
        assert!(!compiles(0) && compiles(1));
    }
}
