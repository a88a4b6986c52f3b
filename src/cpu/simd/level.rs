//! The instruction sets that the CPU backend is compiled for, and which ones a machine has.

use super::{Arithmetic, Vectors};
use crate::error::{Error, Result};
use fearless_simd::{Fallback, Level};
use std::sync::LazyLock;
use std::{fmt, str::FromStr};

/// The [`Cpu`](crate::Cpu) backend on one instruction set, from
/// [`Cpu::levels`](crate::Cpu::levels). It is a backend too.
///
/// It prints as its name, such as `avx512`, `avx2`, `neon` or `scalar`, and parses from that on a
/// machine that has it. Levels differ from each other in the last bits of their results.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SimdLevel(usize);

type Named = (&'static str, Box<dyn Arithmetic>);

static LEVELS: LazyLock<Vec<Named>> = LazyLock::new(|| {
    let mut levels = vector_levels(Level::new());
    levels.push(("scalar", Box::new(Vectors::<_, false>(Fallback::new()))));
    levels
});

#[allow(unused, reason = "some targets have no level to look for")]
fn vector_levels(best: Level) -> Vec<Named> {
    let mut levels = Vec::new();
    macro_rules! offer {
        ($name:literal, $token:ident, $many_registers:literal) => {
            levels.extend(
                best.$token().map(|simd| -> Named {
                    ($name, Box::new(Vectors::<_, $many_registers>(simd)))
                }),
            )
        };
    }
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    {
        offer!("avx512", as_avx512, true);
        offer!("avx2", as_avx2, false);
    }
    #[cfg(target_arch = "aarch64")]
    offer!("neon", as_neon, true);
    #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
    offer!("simd128", as_wasm_simd128, false);
    levels
}

impl SimdLevel {
    pub(crate) const BEST: Self = Self(0);

    /// Those that this machine has, fastest first.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..LEVELS.len()).map(Self)
    }

    /// Keeps one thread's multiply-add units busy for so many turns, and returns how many it did.
    #[cfg(feature = "bench")]
    pub(crate) fn idle_multiply_adds(self, turns: usize) -> usize {
        self.arithmetic().idle_multiply_adds(turns)
    }

    pub(crate) fn arithmetic(self) -> &'static dyn Arithmetic {
        &*LEVELS[self.0].1
    }
}

impl fmt::Display for SimdLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(LEVELS[self.0].0)
    }
}

impl fmt::Debug for SimdLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SimdLevel({self})")
    }
}

impl FromStr for SimdLevel {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let names: Vec<_> = LEVELS.iter().map(|(name, _)| *name).collect();
        names.iter().position(|name| name.eq_ignore_ascii_case(text)).map(Self).ok_or_else(|| {
            Error::argument(
                "simd",
                format!("{text:?}"),
                format!("one that this machine has: {}", names.join(", ")),
            )
        })
    }
}
