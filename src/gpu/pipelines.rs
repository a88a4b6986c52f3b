//! Compiles shaders, and keeps the pipelines that were used last.

use super::Gpu;
use super::shader::Shader;
use crate::Result;
use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

const CAPACITY: usize = 256;

#[derive(Clone, Debug)]
pub struct Pipeline {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

#[derive(Default)]
pub struct Pipelines(Mutex<Cache>);

#[derive(Default)]
struct Cache {
    /// Each with the time of its last use.
    entries: HashMap<Shader, (Pipeline, u64)>,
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
    fn get(&mut self, shader: &Shader) -> Option<Pipeline> {
        self.clock += 1;
        let (pipeline, last_use) = self.entries.get_mut(shader)?;
        *last_use = self.clock;
        Some(pipeline.clone())
    }

    fn insert(&mut self, shader: Shader, pipeline: Pipeline) {
        if self.entries.len() >= CAPACITY {
            let oldest = self.entries.values().map(|&(_, last_use)| last_use).min();
            self.entries.retain(|_, &mut (_, last_use)| Some(last_use) != oldest);
        }
        self.compiled += 1;
        self.entries.insert(shader, (pipeline, self.clock));
    }
}

impl Gpu {
    pub(super) fn pipeline(&self, shader: &Shader) -> Result<Pipeline> {
        if let Some(pipeline) = self.shared.pipelines.lock().get(shader) {
            return Ok(pipeline);
        }
        // The lock is not held, so that other threads' calls go on meanwhile.
        let pipeline = self.catching(shader.source.name, || compile(self.device(), shader))?;
        self.shared.pipelines.lock().insert(shader.clone(), pipeline.clone());
        Ok(pipeline)
    }
}

fn compile(device: &wgpu::Device, shader: &Shader) -> Pipeline {
    let label = Some(shader.source.name);
    let source = wgpu::ShaderSource::Wgsl(shader.wgsl().into());
    let checks = wgpu::ShaderRuntimeChecks {
        bounds_checks: false,
        force_loop_bounding: false,
        ..Default::default()
    };
    // SAFETY: every loop counts to a constant or to a bound that the host set, and every index is
    // made of those, of thread ids and of strides that the host checked against the buffers. The
    // only values from memory that reach either are lengths, which are clamped first.
    let module = unsafe {
        device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label, source }, checks)
    };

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
    Pipeline { pipeline, layout }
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
