//! A storage buffer as a shader declares it, with the functions that read and write it.

use super::{Constant, Source, source};
use crate::spec::DType;

const READ: Source = source!("common/read");
const WRITE: Source = source!("common/write");

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Binding {
    pub name: &'static str,
    pub access: Access,
    pub dtype: DType,
    /// The length of a row that is read or written in quads, else 0.
    pub features: u32,
    /// Whether each quad's four elements are adjacent and aligned.
    pub wide: bool,
    pub words: Words,
    /// An input that shares a buffer with an output must be declared writable too.
    pub writable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    Read,
    /// A tensor of 32-bit words can be read as well.
    Write,
    /// The kernel uses atomic operations on `NAME_data`.
    Atomic,
}

/// What a tensor's storage is declared as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Words {
    /// 32-bit words, which need no device feature.
    Plain,
    Paired,
    NativeF16,
}

impl Binding {
    pub(super) fn declaration(&self, index: u32) -> String {
        let (name, element) = (self.name, self.element());
        let access = if self.writable { "read_write" } else { "read" };
        let loaded = if self.wide { element } else { "vec4f" };
        format!(
            "@group(0) @binding({index}) var<storage, {access}> {name}_data: array<{element}>;\n\
             alias {name}_Loaded = {loaded};\n"
        )
    }

    pub(super) fn accessors(&self) -> String {
        let files: &[Source] = match self.access {
            Access::Read => &[READ],
            Access::Write if self.dtype.size() == 4 => &[READ, WRITE],
            Access::Write => &[WRITE],
            Access::Atomic => &[],
        };
        files.iter().map(|file| file.text.replace('$', self.name)).collect()
    }

    pub(super) fn constants(&self) -> [(String, Constant); 10] {
        [
            ("FEATURES", Constant::Count(self.features)),
            ("WIDE", Constant::Flag(self.wide)),
            ("PAIRED", Constant::Flag(self.words == Words::Paired)),
            ("NATIVE", Constant::Flag(self.words == Words::NativeF16)),
            ("WORD", Constant::Flag(self.dtype.size() == 4)),
            ("F16", Constant::Flag(self.dtype == DType::F16)),
            ("BF16", Constant::Flag(self.dtype == DType::BF16)),
            ("BYTE", Constant::Flag(self.dtype.is_quantised())),
            ("FP8", Constant::Flag(self.dtype == DType::FP8)),
            ("BOOL", Constant::Flag(self.dtype == DType::Bool)),
        ]
        .map(|(suffix, value)| (format!("{}_{suffix}", self.name), value))
    }

    fn element(&self) -> &'static str {
        match (self.wide, self.dtype.size(), self.access) {
            (true, 4, _) if self.words == Words::Paired => "vec2<u64>",
            (true, ..) if self.words == Words::Paired => "u64",
            (true, ..) if self.words == Words::NativeF16 => "vec4h",
            (true, 4, _) => "vec4u",
            (true, 1, _) => "u32",
            (true, ..) => "vec2u",
            // Two threads may write the halves of one word.
            (false, _, Access::Atomic) | (false, ..4, Access::Write) => "atomic<u32>",
            (false, ..) => "u32",
        }
    }
}
