//! Assembles a shader: a prelude of constants and bindings, the common pieces, then the kernel.

#[cfg(not(target_family = "wasm"))]
pub mod spirv;
mod template;

use crate::DType;
use std::fmt::Write;

/// A file under `shaders/`.
#[derive(Clone, Copy, Debug, Eq)]
pub struct Source {
    pub name: &'static str,
    pub text: &'static str,
}

impl Source {
    pub fn has_matrices(self) -> bool {
        self.name.starts_with("matrix")
    }
}

impl PartialEq for Source {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl std::hash::Hash for Source {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

macro_rules! source {
    ($name:literal) => {
        $crate::gpu::shader::Source {
            name: $name,
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders/", $name, ".wgsl")),
        }
    };
}
pub(crate) use source;

/// Every shader has this.
const JOB: Source = source!("common/job");
/// A kernel names those that it needs, each in a line `#use NAME`.
const PIECES: [Source; 17] = [
    source!("common/state"),
    source!("common/row"),
    source!("common/logits"),
    source!("common/tiles"),
    source!("common/lanes"),
    source!("common/lane_sums"),
    source!("common/results"),
    source!("common/weigh"),
    source!("common/sums"),
    source!("common/pairs"),
    source!("common/terms"),
    source!("common/sides"),
    source!("common/multipliers"),
    source!("common/key_sums"),
    source!("common/ranges"),
    source!("common/matrices"),
    source!("common/matrix_sums"),
];
const READ: Source = source!("common/read");
const WRITE: Source = source!("common/write");

/// What a storage buffer is to a kernel. One that takes a single input has it as `Q`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Q,
    K,
    V,
    Mask,
    Bias,
    Out,
    Stats,
    Small,
}

impl Role {
    pub fn name(self) -> &'static str {
        ["q", "k", "v", "mask", "bias", "out", "stats", "small"][self as usize]
    }

    /// Binding 0 holds the segments.
    pub fn binding(self) -> u32 {
        self as u32 + 1
    }

    pub fn is_written(self) -> bool {
        matches!(self, Self::Out | Self::Stats)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Binding {
    pub role: Role,
    pub dtype: DType,
    /// The length of a row that is read or written in fours, else 0.
    pub features: u32,
    /// Whether each four are adjacent and aligned.
    pub wide: bool,
    pub words: Words,
    /// An input that shares a buffer with an output must be declared writable too.
    pub writable: bool,
}

/// What a tensor's storage is declared as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Words {
    /// 32-bit words, which need no device feature.
    Plain,
    Paired,
    NativeF16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Constant {
    Count(u32),
    Flag(bool),
}

pub type Constants = Vec<(&'static str, Constant)>;

/// All that decides a shader's text, and so the key of its pipeline.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shader {
    pub source: Source,
    pub constants: Constants,
    pub bindings: Vec<Binding>,
}

impl Shader {
    pub fn wgsl(&self) -> String {
        let mut constants: Vec<_> =
            self.constants.iter().map(|&(name, value)| (name.to_owned(), value)).collect();
        constants.extend(self.bindings.iter().flat_map(Binding::constants));
        let mut wgsl = self.prelude(&constants).expect("a String takes any write");

        let lookup = |name: &str| match constants.iter().find(|(known, _)| known == name) {
            Some((_, Constant::Count(count))) => *count,
            Some((_, Constant::Flag(flag))) => u32::from(*flag),
            None => panic!("{}.wgsl has no constant {name}", self.source.name),
        };
        let (uses, kernel): (Vec<_>, Vec<_>) =
            self.source.text.lines().partition(|line| line.starts_with("#use "));
        let pieces = PIECES.iter().filter(|piece| {
            uses.iter().any(|line| line["#use ".len()..] == piece.name["common/".len()..])
        });
        let common = [&JOB].into_iter().chain(pieces).map(|piece| piece.text.to_owned());
        let accessors = self.bindings.iter().filter_map(|binding| match binding.role {
            Role::Stats | Role::Small if !binding.wide => None,
            Role::Out if binding.dtype == DType::I32 => None,
            // A softmax in place reads its f32 output too.
            Role::Out if binding.dtype == DType::F32 => {
                Some(READ.text.replace('$', "out") + WRITE.text)
            }
            Role::Out => Some(WRITE.text.to_owned()),
            role => Some(READ.text.replace('$', role.name())),
        });
        for text in common.chain(accessors).chain([kernel.join("\n")]) {
            wgsl.push('\n');
            template::expand(&text, &lookup, &mut wgsl);
        }
        wgsl
    }

    fn prelude(&self, constants: &[(String, Constant)]) -> Result<String, std::fmt::Error> {
        let mut wgsl = String::new();
        let has_matrices = self.source.has_matrices();
        if has_matrices || self.bindings.iter().any(|binding| binding.words == Words::NativeF16) {
            writeln!(wgsl, "enable f16;")?;
        }
        if has_matrices {
            writeln!(wgsl, "enable wgpu_cooperative_matrix;")?;
        }
        for (name, value) in constants {
            match value {
                Constant::Count(count) => writeln!(wgsl, "const {name} = {count}u;")?,
                Constant::Flag(flag) => writeln!(wgsl, "const {name} = {flag};")?,
            }
        }
        for binding in &self.bindings {
            let (slot, name, element) =
                (binding.role.binding(), binding.role.name(), binding.element());
            let access = if binding.writable { "read_write" } else { "read" };
            writeln!(
                wgsl,
                "@group(0) @binding({slot}) var<storage, {access}> {name}_data: array<{element}>;"
            )?;
            let loaded = if binding.wide { element } else { "vec4f" };
            writeln!(wgsl, "alias {name}_Loaded = {loaded};")?;
        }
        Ok(wgsl)
    }
}

impl Binding {
    fn element(&self) -> &'static str {
        match (self.wide, self.dtype.size()) {
            (true, 4) if self.words == Words::Paired => "vec2<u64>",
            (true, _) if self.words == Words::Paired => "u64",
            (true, _) if self.words == Words::NativeF16 => "vec4h",
            (true, 4) => "vec4u",
            (true, _) => "vec2u",
            (false, _) if self.role == Role::Out && self.dtype != DType::F32 => "atomic<u32>",
            (false, _) => "u32",
        }
    }

    fn constants(&self) -> [(String, Constant); 8] {
        [
            ("FEATURES", Constant::Count(self.features)),
            ("WIDE", Constant::Flag(self.wide)),
            ("PAIRED", Constant::Flag(self.words == Words::Paired)),
            ("NATIVE", Constant::Flag(self.words == Words::NativeF16)),
            ("WORD", Constant::Flag(self.dtype.size() == 4)),
            ("F16", Constant::Flag(self.dtype == DType::F16)),
            ("BF16", Constant::Flag(self.dtype == DType::BF16)),
            ("BOOL", Constant::Flag(self.dtype == DType::Bool)),
        ]
        .map(|(suffix, value)| (format!("{}_{suffix}", self.role.name()), value))
    }
}
