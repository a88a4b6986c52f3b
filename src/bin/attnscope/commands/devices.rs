//! `attnscope devices`.

use crate::backend::driver;
use crate::matrices::Matrices;
use crate::table::table;
use crate::terminal::{self, print};
use crate::workload::small_case;
use anyhow::{Result, ensure};
use attnscope::{Gpu, Kernel, wgpu};
use serde_json::{Map, Value, json};

/// List the adapters, best first, with their limits and the kernels that each can run
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  attnscope devices\n  WGPU_BACKEND=vulkan attnscope devices --json"
)]
pub struct Devices {
    /// Print one JSON object per adapter
    #[arg(long)]
    json: bool,
    /// Also list the kernels that use cooperative matrices, as is always done for a software driver
    #[arg(long)]
    matrices: bool,
}

impl Devices {
    pub fn execute(self) -> Result<()> {
        let adapters = Gpu::adapters();
        if adapters.is_empty() {
            // Its error says what was looked for, and how to get a driver.
            Gpu::new()?;
        }
        let matrices = if self.matrices { Matrices::Asked } else { Matrices::OnSoftware };
        let mut listed = 0;
        for adapter in adapters {
            match matrices.open(&adapter) {
                Ok(gpu) => {
                    print(if self.json {
                        as_json(&gpu)?.to_string()
                    } else {
                        as_text(&gpu, listed)?
                    })?;
                    listed += 1;
                }
                Err(error) => {
                    terminal::note(format!("{} is unusable: {error}", adapter.get_info().name))
                }
            }
        }
        ensure!(listed > 0, "no adapter is usable");
        Ok(())
    }
}

fn as_json(gpu: &Gpu) -> Result<Value> {
    let info = gpu.info();
    let limits = limits(gpu).into_iter().map(|(name, value)| (name.into(), value.into()));
    let defaults = default_kernels(gpu)?
        .into_iter()
        .map(|(case, kernel)| (case.into(), kernel.to_string().into()));
    Ok(json!({
        "name": info.name,
        "backend": info.backend.to_str(),
        "software": gpu.is_software(),
        "driver": driver(info),
        "features": features(gpu),
        "limits": limits.collect::<Map<_, _>>(),
        "kernels": gpu.kernels().iter().map(ToString::to_string).collect::<Vec<_>>(),
        "default_kernels": defaults.collect::<Map<_, _>>(),
    }))
}

fn as_text(gpu: &Gpu, index: usize) -> Result<String> {
    let info = gpu.info();
    let (gap, default) = if index == 0 { ("", " (the default)") } else { ("\n", "") };
    let kind = if gpu.is_software() { "software, on the CPU" } else { "hardware" };
    let features = Some(features(gpu).join(", ")).filter(|names| !names.is_empty());
    let limits = limits(gpu).map(|(name, value)| [name.into(), value.to_string()]);
    let kernels =
        gpu.kernels().into_iter().map(|kernel| [kernel.to_string(), kernel.summary().into()]);
    let defaults =
        default_kernels(gpu)?.into_iter().map(|(case, kernel)| [case.into(), kernel.to_string()]);
    Ok(format!(
        "{gap}{}{default}\nbackend: {}\ndriver: {} ({kind})\nfeatures: {}\n\n{}\n\n{}\n\n{}",
        info.name,
        info.backend,
        driver(info),
        features.as_deref().unwrap_or("none"),
        table(["limit", "value"], 1, limits),
        table(["kernel", "for"], 2, kernels),
        table(["bench case", "default kernel"], 2, defaults),
    ))
}

/// The kernel that each kind of benchmark case gets when none is forced.
fn default_kernels(gpu: &Gpu) -> Result<Vec<(&'static str, Kernel)>> {
    let default = |name| {
        let case = small_case(name);
        Ok((name, gpu.kernels_for(&case.options.attention(), &case.layouts())?[0]))
    };
    ["prefill", "decode", "softmax"].into_iter().map(default).collect()
}

/// The optional features that the device was opened with.
fn features(gpu: &Gpu) -> Vec<String> {
    gpu.device().features().iter_names().map(|(name, _)| name.to_lowercase()).collect()
}

/// The limits that bear on the kernels, under their names in [`wgpu::Limits`].
fn limits(gpu: &Gpu) -> [(&'static str, u64); 6] {
    let limits: wgpu::Limits = gpu.device().limits();
    [
        ("max_buffer_size", limits.max_buffer_size),
        ("max_storage_buffer_binding_size", limits.max_storage_buffer_binding_size),
        (
            "max_storage_buffers_per_shader_stage",
            limits.max_storage_buffers_per_shader_stage.into(),
        ),
        ("max_compute_workgroup_storage_size", limits.max_compute_workgroup_storage_size.into()),
        (
            "max_compute_invocations_per_workgroup",
            limits.max_compute_invocations_per_workgroup.into(),
        ),
        (
            "max_compute_workgroups_per_dimension",
            limits.max_compute_workgroups_per_dimension.into(),
        ),
    ]
}
