//! Assembles a shader: its constants, parameters and bindings, the common pieces, then the kernel.

mod binding;
mod params;
mod source;
#[cfg(not(target_family = "wasm"))]
pub mod spirv;
mod template;

pub use binding::{Access, Binding, Words};
pub use params::{Params, ParamsLayout, View};
pub use source::Source;
pub(crate) use source::source;

use crate::spec::Stats;
use std::fmt::Write;
use std::sync::Arc;

/// A value that is fixed when a shader is compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Constant {
    Count(u32),
    Flag(bool),
    /// The bits of a finite f32.
    Number(u32),
    /// For `#each` to go through.
    Statistics(Stats),
    /// For that too.
    Names(&'static [&'static str]),
}

/// All that decides a shader's text, and so the key of its pipeline.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shader {
    pub source: Source,
    /// WGSL has their names in capitals.
    pub constants: Vec<(&'static str, Constant)>,
    pub params: ParamsLayout,
    /// How many segments a dispatch may have.
    pub segments: usize,
    /// They are numbered from 1, since binding 0 holds the segments.
    pub bindings: Vec<Binding>,
    /// WGSL that Rust wrote.
    pub generated: Vec<Arc<str>>,
    pub has_matrices: bool,
}

impl Shader {
    pub fn wgsl(&self) -> String {
        let own = self.constants.iter().map(|&(name, value)| (name.to_uppercase(), value));
        let constants: Vec<_> = own
            .chain([("BATCHED".into(), Constant::Flag(self.segments > 1))])
            .chain(self.bindings.iter().flat_map(Binding::constants))
            .collect();
        let mut wgsl = self.prelude(&constants).expect("a String takes any write");

        let lookup = |name: &str| match constants.iter().find(|(known, _)| known == name) {
            Some(&(_, value)) => value,
            None => panic!("{}.wgsl is given no constant {name}", self.source.name()),
        };
        let accessors = self.bindings.iter().map(Binding::accessors);
        let files = self.source.with_pieces().into_iter().map(|file| file.text.to_owned());
        for text in accessors.chain(files) {
            wgsl.push('\n');
            template::expand(&text, &lookup, &mut wgsl);
        }
        wgsl
    }

    fn prelude(&self, constants: &[(String, Constant)]) -> Result<String, std::fmt::Error> {
        let mut wgsl = String::new();
        let reads_f16 = self.bindings.iter().any(|binding| binding.words == Words::NativeF16);
        if self.has_matrices || reads_f16 {
            writeln!(wgsl, "enable f16;")?;
        }
        if self.has_matrices {
            writeln!(wgsl, "enable wgpu_cooperative_matrix;")?;
        }
        for (name, value) in constants {
            match *value {
                Constant::Count(count) => writeln!(wgsl, "const {name} = {count}u;")?,
                Constant::Flag(flag) => writeln!(wgsl, "const {name} = {flag};")?,
                Constant::Number(bits) => {
                    writeln!(wgsl, "const {name} = {:e}f;", f32::from_bits(bits))?;
                }
                Constant::Statistics(_) | Constant::Names(_) => {}
            }
        }
        wgsl.extend(self.generated.iter().map(|text| &**text));
        wgsl += &self.params.declaration(self.segments);
        wgsl.extend(
            self.bindings.iter().zip(1..).map(|(binding, index)| binding.declaration(index)),
        );
        Ok(wgsl)
    }
}
