//! Translates a matrix kernel to SPIR-V that follows the Vulkan memory model.
//!
//! naga 30 declares that model in any module with cooperative matrices, but leaves each access to
//! workgroup memory private, so that barriers formally order nothing (wgpu's bug 8805). This marks
//! the accesses as shared, and has each barrier make them available and visible. It also gives
//! atomics the scope of a queue family, since that model allows a device's only with a further feature.

use super::Shader;
use crate::error::{Error, Result};
use naga::back::spv;
use naga::valid::{Capabilities, ValidationFlags, Validator};
use rspirv::binary::Assemble;
use rspirv::dr::{Builder, Instruction, Module, Operand};
use rspirv::spirv::{MemoryAccess, MemorySemantics, Op, Scope, StorageClass};
use std::collections::HashSet;

pub fn translate(shader: &Shader, wgsl: &str) -> Result<Vec<u32>> {
    let failed = |error: String| Error::device(format_args!("{}: {error}", shader.source.name()));
    let module =
        naga::front::wgsl::parse_str(wgsl).map_err(|error| failed(error.emit_to_string(wgsl)))?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::all())
        .validate(&module)
        .map_err(|error| failed(error.emit_to_string(wgsl)))?;
    let unchecked = naga::proc::BoundsCheckPolicy::Unchecked;
    let options = spv::Options {
        // Before 1.6, matrices need a pipeline flag that wgpu does not set.
        lang_version: (1, 6),
        flags: spv::WriterFlags::empty(),
        binding_map: same_bindings(shader),
        bounds_check_policies: naga::proc::BoundsCheckPolicies {
            index: unchecked,
            buffer: unchecked,
            ..Default::default()
        },
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        use_storage_input_output_16: false,
        ..Default::default()
    };
    let entry = spv::PipelineOptions {
        shader_stage: naga::ShaderStage::Compute,
        entry_point: "main".into(),
    };
    let words = spv::write_vec(&module, &info, &options, Some(&entry))
        .map_err(|error| failed(error.to_string()))?;
    let module = rspirv::dr::load_words(words).map_err(|error| failed(error.to_string()))?;
    Ok(under_the_memory_model(module).assemble())
}

/// wgpu numbers a layout's entries from 0 in the order of their bindings, as the shader does.
fn same_bindings(shader: &Shader) -> spv::BindingMap {
    let entry = |binding| {
        let to = spv::BindingInfo { descriptor_set: 0, binding, binding_array_size: None };
        (naga::ResourceBinding { group: 0, binding }, to)
    };
    (0..=shader.bindings.len() as u32).map(entry).collect()
}

/// The kernels' only barrier is `workgroupBarrier`.
fn under_the_memory_model(module: Module) -> Module {
    let in_workgroup = Operand::StorageClass(StorageClass::Workgroup);
    let types: HashSet<_> = (module.types_global_values.iter())
        .filter(|each| each.class.opcode == Op::TypePointer && each.operands[0] == in_workgroup)
        .map(|each| each.result_id)
        .collect();
    let pointers: HashSet<_> = (module.all_inst_iter())
        .filter(|each| types.contains(&each.result_type))
        .filter_map(|each| each.result_id)
        .collect();

    let mut builder = Builder::new_from_module(module);
    let word = builder.type_int(32, 0);
    let semantics = MemorySemantics::ACQUIRE_RELEASE
        | MemorySemantics::WORKGROUP_MEMORY
        | MemorySemantics::MAKE_AVAILABLE
        | MemorySemantics::MAKE_VISIBLE;
    let semantics = builder.constant_bit32(word, semantics.bits());
    let queue_family = builder.constant_bit32(word, Scope::QueueFamily as u32);
    let mut module = builder.module();

    for Instruction { class, operands, .. } in module.all_inst_iter_mut() {
        match class.opcode {
            Op::Load | Op::Store | Op::CooperativeMatrixLoadKHR | Op::CooperativeMatrixStoreKHR
                if pointers.contains(&operands[0].unwrap_id_ref()) =>
            {
                operands.push(Operand::MemoryAccess(MemoryAccess::NON_PRIVATE_POINTER));
            }
            Op::ControlBarrier => operands[2] = Operand::IdMemorySemantics(semantics),
            _ if class.opname.starts_with("Atomic") => operands[1] = Operand::IdScope(queue_family),
            _ => {}
        }
    }
    module
}
