//! `bind MODULE.wasm FOLDER` does what `wasm-bindgen --target web` does, without that command's
//! long build.

use anyhow::{Result, bail};
use wasm_bindgen_cli_support::Bindgen;

fn main() -> Result<()> {
    let [_, module, folder] = &std::env::args_os().collect::<Vec<_>>()[..] else {
        bail!("usage: bind MODULE.wasm FOLDER");
    };
    Bindgen::new().input_path(module).web(true)?.omit_default_module_path(false).generate(folder)
}
