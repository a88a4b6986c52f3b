//! `translate FILE.wgsl...` fails unless naga turns each file into MSL, HLSL and SPIR-V. DirectX has
//! no cooperative matrices, so a shader with those needs only the other two.

use anyhow::{Context, Result, anyhow, ensure};
use naga::Module;
use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use std::path::{Path, PathBuf};

fn main() -> Result<()> {
    let files: Vec<_> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    ensure!(!files.is_empty(), "usage: translate FILE.wgsl...");
    for file in &files {
        translate(file).with_context(|| file.display().to_string())?;
    }
    println!("naga translated {} shaders to MSL, HLSL and SPIR-V", files.len());
    Ok(())
}

fn translate(file: &Path) -> Result<()> {
    let wgsl = std::fs::read_to_string(file)?;
    let module = naga::front::wgsl::parse_str(&wgsl)
        .map_err(|error| anyhow!(error.emit_to_string(&wgsl)))?;
    ensure!(module.entry_points.len() == 1, "expected one entry point");
    let has_matrices = wgsl.contains("enable wgpu_cooperative_matrix;");
    let on_directx =
        if has_matrices { Capabilities::all() } else { hlsl::supported_capabilities() };
    let everywhere = msl::supported_capabilities() & spv::supported_capabilities() & on_directx;
    let info = Validator::new(ValidationFlags::all(), everywhere)
        .subgroup_stages(naga::valid::ShaderStages::COMPUTE)
        .subgroup_operations(naga::valid::SubgroupOperationSet::all())
        .validate(&module)
        .map_err(|error| anyhow!(error.emit_to_string(&wgsl)))?;
    to_msl(&module, &info).context("to MSL")?;
    if !has_matrices {
        to_hlsl(&module, &info).context("to HLSL")?;
    }
    let options = spv::Options { lang_version: (1, 3), ..Default::default() };
    spv::write_vec(&module, &info, &options, None).context("to SPIR-V")?;
    Ok(())
}

fn to_msl(module: &Module, info: &ModuleInfo) -> Result<()> {
    let options = msl::Options { lang_version: (2, 3), ..Default::default() };
    let (_, translated) = msl::write_string(module, info, &options, &Default::default())?;
    // An entry point that cannot be written is left out, and says so only here.
    translated.entry_point_names.into_iter().try_for_each(|name| Ok(name.map(drop)?))
}

fn to_hlsl(module: &Module, info: &ModuleInfo) -> Result<()> {
    // The first with f16.
    let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_2, ..Default::default() };
    let translated = hlsl::Writer::new(String::new(), &options, &Default::default())
        .write(module, info, None)?;
    translated.entry_point_names.into_iter().try_for_each(|name| Ok(name.map(drop)?))
}
