//! A shader that `attnscope bench --wgsl` wrote.

use anyhow::{Context, Result, anyhow};
use naga::back::spv;
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use naga::{AddressSpace, Expression, Literal, Module};

pub struct Shader {
    /// Its file under `shaders/`, without the extension.
    pub kernel: String,
    pub dtype: String,
    module: Module,
}

pub struct Binding {
    pub slot: u32,
    pub is_uniform: bool,
}

impl Shader {
    /// `stem` is `CASE-DTYPE-INDEX-SHADER`.
    pub fn parse(stem: &str, wgsl: &str) -> Result<Self> {
        let [kernel, _, dtype, _] = stem.rsplitn(4, '-').collect::<Vec<_>>()[..] else {
            return Err(anyhow!("its name is not CASE-DTYPE-INDEX-SHADER.wgsl"));
        };
        let module = naga::front::wgsl::parse_str(wgsl)
            .map_err(|error| anyhow!(error.emit_to_string(wgsl)))?;
        Ok(Self { kernel: kernel.into(), dtype: dtype.into(), module })
    }

    /// A count, or a flag as 0 or 1.
    pub fn constant(&self, name: &str) -> Result<u32> {
        let mut constants = self.module.constants.iter().map(|(_, constant)| constant);
        let constant = constants.find(|constant| constant.name.as_deref() == Some(name));
        let value = constant.and_then(|found| match self.module.global_expressions[found.init] {
            Expression::Literal(Literal::U32(count)) => Some(count),
            Expression::Literal(Literal::Bool(flag)) => Some(flag.into()),
            _ => None,
        });
        value.with_context(|| format!("it has no constant {name}"))
    }

    pub fn has_flag(&self, name: &str) -> bool {
        self.constant(name).is_ok_and(|flag| flag != 0)
    }

    /// Of Q and K, if it reads them.
    pub fn head_dim(&self) -> Option<u32> {
        self.constant("k_FEATURES").ok().filter(|&features| features > 0)
    }

    pub fn bindings(&self) -> impl Iterator<Item = Binding> {
        self.module.global_variables.iter().filter_map(|(_, global)| {
            let slot = global.binding.as_ref()?.binding;
            Some(Binding { slot, is_uniform: global.space == AddressSpace::Uniform })
        })
    }

    /// As the library has it translated: with no bounds checks, loop bounds or zeroed memory.
    pub fn to_spirv(&self) -> Result<Vec<u32>> {
        let mut validator = Validator::new(ValidationFlags::all(), Capabilities::all());
        let info = validator.validate(&self.module)?;
        let unchecked = BoundsCheckPolicy::Unchecked;
        let options = spv::Options {
            lang_version: (1, 6),
            force_loop_bounding: false,
            zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
            bounds_check_policies: BoundsCheckPolicies {
                index: unchecked,
                buffer: unchecked,
                ..Default::default()
            },
            ..Default::default()
        };
        Ok(spv::write_vec(&self.module, &info, &options, None)?)
    }
}
