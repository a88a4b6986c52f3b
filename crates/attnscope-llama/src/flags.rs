//! The options that both commands take.

use crate::source::Source;
use crate::terminal;
use anyhow::Result;
use attnscope::{Backend, Gpu, Reference};
use clap::{Args, ValueEnum};
use std::num::NonZeroUsize;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// A name on the Hugging Face Hub, or a folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M")]
    pub model: String,
    /// Where attention runs
    #[arg(long, value_enum, default_value_t = Choice::Gpu, ignore_case = true)]
    backend: Choice,
    /// Feed the text or the prompt this many tokens at a time
    #[arg(long, value_name = "N", default_value = "256")]
    pub chunk: NonZeroUsize,
}

#[derive(Clone, Copy, ValueEnum)]
enum Choice {
    /// The WGSL kernels on any adapter, a software one included
    Gpu,
    /// The plain f64 code on the CPU
    Reference,
}

impl ModelFlags {
    pub fn source(&self) -> Result<Source> {
        Source::find(&self.model)
    }

    pub fn backend(&self) -> Result<Box<dyn Backend>> {
        let (backend, place): (Box<dyn Backend>, _) = match self.backend {
            Choice::Reference => (Box::new(Reference), "the CPU, with the reference".into()),
            Choice::Gpu => {
                let gpu = Gpu::new()?;
                let place = format!("{} [{}]", gpu.info().name, gpu.info().backend);
                (Box::new(gpu), place)
            }
        };
        terminal::remark("note", format_args!("attention runs on {place}"));
        Ok(backend)
    }
}
