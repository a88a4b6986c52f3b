//! The options that every command takes.

use crate::model::Config;
use crate::policy::Policy;
use crate::source::Source;
use crate::terminal;
use anyhow::Result;
use attnscope::{Backend, CacheConfig, CacheType, Cpu, Gpu, Reference};
use clap::{Args, ValueEnum};
use std::num::NonZeroUsize;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// A name on the Hugging Face Hub, or a folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M")]
    pub model: String,
    /// Where attention runs
    #[arg(long, value_enum, default_value_t = Choice::Auto, ignore_case = true)]
    backend: Choice,
    /// How keys and values are stored: f32, f16, bf16, q8 or q4
    #[arg(long, value_name = "TYPE", default_value_t = CacheType::F32)]
    pub cache_type: CacheType,
    /// Feed the text or the prompt this many tokens at a time
    #[arg(long, value_name = "N", default_value = "256")]
    pub chunk: NonZeroUsize,
}

#[derive(Clone, Copy, ValueEnum)]
enum Choice {
    /// A hardware GPU if there is one, else cpu
    Auto,
    /// The WGSL kernels on any adapter, a software one included
    Gpu,
    /// The same algorithm in SIMD code, on all cores or on RAYON_NUM_THREADS threads
    Cpu,
    /// Plain f64 code on the CPU, which is slow
    Reference,
}

impl ModelFlags {
    pub fn source(&self) -> Result<Source> {
        Source::find(&self.model)
    }

    /// One layer's cache.
    pub fn cache(&self, model: &Config, policy: Policy) -> Result<CacheConfig> {
        let cache = model.cache(policy)?.cache_type(self.cache_type);
        // A chunk that chooses heavy keys cannot go in parts.
        Ok(if policy.has_heavy_keys() { cache.tokens_at_once(self.chunk.get()) } else { cache })
    }

    pub fn backend(&self) -> Result<Box<dyn Backend>> {
        let (backend, place): Placed = match self.backend {
            Choice::Auto => Gpu::hardware().ok().flatten().map_or_else(on_cpu, on_gpu),
            Choice::Gpu => on_gpu(Gpu::new()?),
            Choice::Cpu => on_cpu(),
            Choice::Reference => (Box::new(Reference), "the CPU, with the reference".into()),
        };
        terminal::remark("note", format_args!("attention runs on {place}"));
        Ok(backend)
    }
}

/// A backend, and where it runs in words.
type Placed = (Box<dyn Backend>, String);

fn on_gpu(gpu: Gpu) -> Placed {
    let place = format!("{} [{}]", gpu.info().name, gpu.info().backend);
    (Box::new(gpu), place)
}

fn on_cpu() -> Placed {
    let (level, threads) = (Cpu::levels()[0], rayon::current_num_threads());
    let plural = if threads == 1 { "" } else { "s" };
    (Box::new(Cpu), format!("the CPU with {threads} thread{plural} [{level}]"))
}
