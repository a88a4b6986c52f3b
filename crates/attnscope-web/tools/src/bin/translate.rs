//! `translate FILE.wgsl STEM` writes what wgpu would hand to each platform's compiler:
//!
//! | file | for |
//! | --- | --- |
//! | `STEM.metal` | every shader |
//! | `STEM.spv`, `STEM.dxc.hlsl` | those without cooperative matrices |
//! | `STEM.fxc.hlsl` | those that need no optional feature |
//!
//! The options are those of wgpu's backends for a module without bounds checks, loop bounding or
//! zeroed workgroup memory, as `src/gpu/device/pipelines.rs` asks for.

use anyhow::{Context, Result, anyhow, bail};
use naga::back::{hlsl, msl, pipeline_constants, spv};
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{Module, ShaderStage};
use std::fs;

const ENTRY: (ShaderStage, &str) = (ShaderStage::Compute, "main");
const UNCHECKED: BoundsCheckPolicies = BoundsCheckPolicies {
    index: BoundsCheckPolicy::Unchecked,
    buffer: BoundsCheckPolicy::Unchecked,
    image_load: BoundsCheckPolicy::Unchecked,
    binding_array: BoundsCheckPolicy::Unchecked,
};

fn main() -> Result<()> {
    let [_, file, stem] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: translate FILE.wgsl STEM")
    };
    let wgsl = fs::read_to_string(file).with_context(|| file.clone())?;
    let module = naga::front::wgsl::parse_str(&wgsl)
        .map_err(|error| anyhow!(error.emit_to_string(&wgsl)))?;
    let validate = |capabilities| {
        Validator::new(ValidationFlags::all(), capabilities)
            .validate(&module)
            .map_err(|error| anyhow!(error.emit_to_string(&wgsl)))
    };
    let basic = Capabilities::SHADER_FLOAT16_IN_FLOAT32;
    let optional =
        Capabilities::SUBGROUP | Capabilities::SHADER_FLOAT16 | Capabilities::SHADER_INT64;
    let info = validate(basic | optional | Capabilities::COOPERATIVE_MATRIX)?;
    let (is_basic, is_portable) = (validate(basic).is_ok(), validate(basic | optional).is_ok());
    // This also drops what the entry point does not use.
    let (module, info) =
        pipeline_constants::process_overrides(&module, &info, Some(ENTRY), &Default::default())?;

    let write = |ending, bytes: &[u8]| fs::write(format!("{stem}.{ending}"), bytes);
    write("metal", to_msl(&module, &info).context("to MSL")?.as_bytes())?;
    if is_portable {
        write("spv", &to_spirv(&module, &info).context("to SPIR-V")?)?;
        write("dxc.hlsl", to_hlsl(&module, &info, hlsl::ShaderModel::V6_6)?.as_bytes())?;
    }
    if is_basic {
        write("fxc.hlsl", to_hlsl(&module, &info, hlsl::ShaderModel::V5_1)?.as_bytes())?;
    }
    Ok(())
}

fn to_msl(module: &Module, info: &ModuleInfo) -> Result<String> {
    let options = msl::Options {
        // The first with matrices.
        lang_version: (2, 3),
        bounds_check_policies: UNCHECKED,
        zero_initialize_workgroup_memory: false,
        force_loop_bounding: false,
        ..Default::default()
    };
    let (text, translated) = msl::write_string(module, info, &options, &Default::default())?;
    // An entry point that cannot be written is left out, and says so only here.
    translated.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;
    Ok(text)
}

fn to_spirv(module: &Module, info: &ModuleInfo) -> Result<Vec<u8>> {
    let options = spv::Options {
        // That of Vulkan 1.3.
        lang_version: (1, 6),
        flags: spv::WriterFlags::empty(),
        bounds_check_policies: UNCHECKED,
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        use_storage_input_output_16: false,
        ..Default::default()
    };
    let words = spv::write_vec(module, info, &options, None)?;
    Ok(words.into_iter().flat_map(u32::to_le_bytes).collect())
}

fn to_hlsl(module: &Module, info: &ModuleInfo, shader_model: hlsl::ShaderModel) -> Result<String> {
    let options = hlsl::Options {
        shader_model,
        // Where `num_workgroups` comes from. The segments are in register 0.
        special_constants_binding: Some(hlsl::BindTarget { register: 1, ..Default::default() }),
        zero_initialize_workgroup_memory: false,
        restrict_indexing: false,
        force_loop_bounding: false,
        ..Default::default()
    };
    let mut text = String::new();
    let translated = hlsl::Writer::new(&mut text, &options, &Default::default())
        .write(module, info, None)
        .context("to HLSL")?;
    translated.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;
    Ok(text)
}
