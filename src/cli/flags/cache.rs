//! The flags that say what a stream's cache stores, and where it comes from and goes.

use super::one_of;
use crate::CacheType::{self, BF16, F16, F32, Q4, Q8};
use crate::cli::{interrupt, terminal};
use crate::files::{self, InputFiles, OutFile};
use crate::front_end::CacheOptions;
use anyhow::Result;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(next_help_heading = "Cache")]
pub struct CacheFlags {
    /// Store keys and values in this type. q8 and q4 have a scale for each 32 features, and take 8.5
    /// and 5 bits a number [default: as they arrive]
    #[arg(long, value_name = "TYPE", ignore_case = true,
        value_parser = one_of(vec![F32, F16, BF16, Q8, Q4], CacheType::to_string))]
    cache_type: Option<CacheType>,
    /// Beside --window, also keep the N older tokens that have drawn the most weight. A chunk then
    /// attends to all that was held before it, so results depend on --chunk
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    keep_heavy: Option<usize>,
    /// Write the cache at the end, as a .safetensors file. It may be the file of --resume. It
    /// appears only once it is complete, and never replaces a file of inputs
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Start from a cache that --save wrote, on any backend. Its type, window, kept tokens and
    /// rotary embedding come with it, and a flag that contradicts them is an error
    #[arg(long, value_name = "FILE")]
    resume: Option<PathBuf>,
    /// Rotate q and k by their slots in the cache, with this base of the frequencies, such as 10000.
    /// They must arrive unrotated, but a capture holds them after the model's rotation
    /// [default: no rotation]
    #[arg(long, value_name = "THETA", allow_hyphen_values = true)]
    rope_theta: Option<f64>,
    /// Rotate only the first R features; it needs --rope-theta [default: all]
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    rope_features: Option<usize>,
    /// Pair feature 2i with 2i + 1, in place of feature i with i + R/2; it needs --rope-theta
    #[arg(long)]
    rope_adjacent: bool,
}

impl CacheFlags {
    /// Reads the file of `--resume`, if there is one.
    pub fn options(&self) -> Result<CacheOptions> {
        let load = |path| terminal::while_busy("reading the cache", || files::load_cache(path));
        Ok(CacheOptions {
            cache_type: self.cache_type,
            keep_heavy: self.keep_heavy,
            rope_theta: self.rope_theta,
            rope_features: self.rope_features,
            rope_adjacent: self.rope_adjacent,
            resumed: self.resume.as_ref().map(load).transpose()?.unwrap_or_default(),
            saves: self.save.is_some(),
        })
    }

    /// The `--save` file, if there is one.
    pub fn save_file(&self, inputs: &InputFiles, out: Option<&OutFile>) -> Result<Option<OutFile>> {
        let Some(path) = &self.save else { return Ok(None) };
        let file = interrupt::deferred(|| OutFile::for_cache(path, inputs.paths()))?;
        out.map_or(Ok(()), |out| file.check_apart_from(out))?;
        Ok(Some(file))
    }
}
