//! Trains a tiny GPT to copy the token three places back, with the collapse monitor on.
//!
//!     cargo run -p attnscope-burn --profile quick --example copy_task -- --help

mod flags;
mod model;
mod plot;
mod report;
mod task;
mod train;

use anyhow::{Context, Result};
use attnscope_burn::attnscope::{Gpu, wgpu::Backend};
use clap::Parser;
use flags::Flags;
use std::fs;

fn main() -> Result<()> {
    let flags = Flags::parse();
    // Before training, so that a bad path costs no run.
    fs::create_dir_all(&flags.out).with_context(|| {
        format!("cannot make the directory {:?}; choose another --out", flags.out)
    })?;

    let device = attnscope_burn::device()?;
    introduce(&attnscope_burn::gpu(&device)?);
    let run = train::train(&flags, &device)?;
    let accuracy = train::held_out_accuracy(&run.model, &device)?;

    report::print(&run, accuracy);
    report::write_files(&run, &flags.out)
}

fn introduce(gpu: &Gpu) {
    let info = gpu.info();
    eprintln!("Training on {}, through {}.", info.name, info.backend);
    eprintln!("The first step compiles kernels, and on a first run Burn also tunes them.");
    // Burn falls back to it where there is no Vulkan driver.
    if gpu.is_software() && info.backend == Backend::Gl {
        eprintln!("Software OpenGL is very slow at this. Run it under scripts/with-driver.");
    }
}
