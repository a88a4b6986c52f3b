//! `attnscope devices`.

use crate::bench::Case;
use crate::cli::flags::MatrixFlags;
use crate::cli::table::table;
use crate::cli::terminal::{self, print};
use crate::cli::tuning;
use crate::front_end::text::driver;
use crate::{Cpu, DType, Gpu, PassedOver, wgpu};
use anyhow::Result;
use serde_json::{Map, Value, json};

/// Benchmark cases that stand for the kinds of call.
const CASES: [&str; 3] = ["prefill", "decode", "softmax"];

/// List the adapters, best first, and the CPU backend, with the kernels that each can run
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  attnscope devices\n  WGPU_BACKEND=vulkan attnscope devices --json"
)]
pub struct Devices {
    /// Print one JSON object per line: one for each adapter, and a last one for the CPU backend
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    matrices: MatrixFlags,
}

impl Devices {
    pub fn execute(self) -> Result<()> {
        let adapters = Gpu::adapters();
        // The error says what was looked for, and how to get a driver.
        if let Some(Err(error)) = adapters.is_empty().then(Gpu::new) {
            terminal::note(error);
        }
        let usable = adapters.iter().filter_map(|adapter| {
            let checked =
                self.matrices.open(adapter).and_then(|gpu| gpu.check_kernels().map(|_| gpu));
            let note = |error: &_| {
                terminal::note(format!("{} is unusable: {error}", adapter.get_info().name))
            };
            checked.map(tuning::apply_saved).inspect_err(note).ok()
        });
        let mut auto = None;
        for (index, gpu) in usable.enumerate() {
            let is_auto = auto.is_none() && !gpu.is_software();
            if is_auto {
                auto = Some(gpu.info().name.clone());
            }
            print(if self.json {
                as_json(&gpu, is_auto)?.to_string()
            } else {
                as_text(&gpu, index == 0)?
            })?;
        }
        if self.json {
            return print(cpu_as_json(auto.is_none()));
        }
        let auto = auto.unwrap_or_else(|| "the CPU backend, as there is no hardware GPU".into());
        print(format!("{}\n\n--backend auto picks {auto}.", cpu_as_text()))
    }
}

fn as_json(gpu: &Gpu, is_auto: bool) -> Result<Value> {
    let info = gpu.info();
    let limits = limits(gpu).into_iter().map(|(name, value)| (name.into(), value.into()));
    let defaults = |dtype| -> Result<Map<_, _>> {
        let entry = |case: &str| Ok((case.into(), default_kernel(gpu, case, dtype)?.into()));
        CASES.into_iter().map(entry).collect()
    };
    let passed_over = |failure: PassedOver| json!({"name": failure.name, "reason": failure.reason});
    Ok(json!({
        "name": info.name,
        "backend": "gpu",
        "api": info.backend.to_str(),
        "software": gpu.is_software(),
        "driver": driver(info),
        "features": features(gpu),
        "limits": limits.collect::<Map<_, _>>(),
        "kernels": gpu.kernels().iter().map(ToString::to_string).collect::<Vec<_>>(),
        "default_kernels": defaults(DType::F32)?,
        "default_kernels_f16": defaults(DType::F16)?,
        "passed_over": gpu.passed_over().into_iter().map(passed_over).collect::<Vec<_>>(),
        "threads": null,
        "auto": is_auto,
    }))
}

fn cpu_as_json(is_auto: bool) -> Value {
    let levels = level_names();
    let defaults: Map<_, _> =
        CASES.into_iter().map(|case| (case.into(), levels[0].clone().into())).collect();
    json!({
        "name": "CPU",
        "backend": "cpu",
        "api": null,
        "software": null,
        "driver": null,
        "features": [],
        "limits": {},
        "kernels": levels,
        "default_kernels": defaults,
        "default_kernels_f16": defaults,
        "passed_over": [],
        "threads": rayon::current_num_threads(),
        "auto": is_auto,
    })
}

fn cpu_as_text() -> String {
    format!(
        "CPU\nbackend: cpu\nSIMD levels: {} (fastest first; --simd picks one)\n\
         threads: {} (RAYON_NUM_THREADS sets them)",
        level_names().join(", "),
        rayon::current_num_threads()
    )
}

fn level_names() -> Vec<String> {
    Cpu::levels().iter().map(ToString::to_string).collect()
}

fn as_text(gpu: &Gpu, is_first: bool) -> Result<String> {
    let info = gpu.info();
    let default = if is_first { " (the default adapter)" } else { "" };
    let kind = if gpu.is_software() { "software, on the CPU" } else { "hardware" };
    let features = Some(features(gpu).join(", ")).filter(|names| !names.is_empty());
    let limits = limits(gpu).map(|(name, value)| [name.into(), value.to_string()]);
    let kernels =
        gpu.kernels().into_iter().map(|kernel| [kernel.to_string(), kernel.summary().into()]);
    let of_case = |case: &str| {
        let kernel = |dtype| default_kernel(gpu, case, dtype);
        Ok([case.into(), kernel(DType::F32)?, kernel(DType::F16)?])
    };
    let defaults = CASES.into_iter().map(of_case).collect::<Result<Vec<_>>>()?;
    let passed_over: String = gpu.passed_over().iter().map(|line| format!("\n{line}\n")).collect();
    Ok(format!(
        "{}{default}\nbackend: gpu, on {}\ndriver: {} ({kind})\nfeatures: {}\n\n{}\n\n{}\n\n{}\n{passed_over}",
        info.name,
        info.backend,
        driver(info),
        features.as_deref().unwrap_or("none"),
        table(["limit", "value"], 1, limits),
        table(["kernel", "for"], 2, kernels),
        table(["bench case", "default kernel", "in f16"], 3, defaults),
    ))
}

/// The kernel that a benchmark case gets when none is forced.
fn default_kernel(gpu: &Gpu, name: &str, dtype: DType) -> Result<String> {
    let case = Case { dtype, ..Case::named(name)? };
    Ok(gpu.kernels_for(&case.options.attention(), &case.layouts())?[0].to_string())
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
