//! Prints what a GPU's compiler makes of the shaders in some folders, and checks the targets.
//! `scripts/shader-stats` runs it on Mesa's AMD driver, which can compile for a chip that is absent.

mod assembly;
mod driver;
mod shader;
mod tile;

use anyhow::{Context, Result, ensure};
use assembly::Body;
use driver::{Compiled, Driver};
use shader::Shader;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};
use tile::Cost;

const HEADINGS: [&str; 10] = [
    "shader",
    "type",
    "D",
    "tile",
    "registers",
    "spills",
    "workgroup memory, KiB",
    "full waits a tile",
    "vector instructions a product",
    "workgroup-memory instructions a product",
];

/// Sorted by its fields in order, so that equal rows from several cases print once.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Row {
    name: String,
    head_dim: Option<u32>,
    cells: [String; HEADINGS.len()],
    misses: Vec<String>,
}

fn main() -> ExitCode {
    match run() {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("shader-stats: {error:#}");
            ExitCode::from(2)
        }
    }
}

/// Whether every target is met.
fn run() -> Result<bool> {
    let mut files = Vec::new();
    for folder in env::args_os().skip(1).map(PathBuf::from) {
        find_shaders(&folder, &mut files).with_context(|| folder.display().to_string())?;
    }
    let driver = Driver::open().context("cannot open Mesa's AMD driver")?;
    let mut rows = BTreeSet::new();
    for file in &files {
        rows.extend(measure(&driver, file).with_context(|| file.display().to_string())?);
    }
    ensure!(!rows.is_empty(), "found no shader of a kernel");

    println!("| {} |\n|{}", HEADINGS.join(" | "), " --- |".repeat(HEADINGS.len()));
    for row in &rows {
        println!("| {} |", row.cells.join(" | "));
    }
    for Row { name, head_dim, cells: [_, dtype, ..], misses } in &rows {
        let at = head_dim.map(|dim| format!(" at D = {dim}")).unwrap_or_default();
        for miss in misses {
            eprintln!("missed: {name} in {dtype}{at} has {miss}");
        }
    }
    Ok(rows.iter().all(|row| row.misses.is_empty()))
}

fn find_shaders(folder: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            find_shaders(&path, files)?;
        } else if path.extension().is_some_and(|extension| extension == "wgsl") {
            files.push(path);
        }
    }
    Ok(())
}

/// None for a software driver's shader, and for a small one with no tiles unless it spills.
fn measure(driver: &Driver, file: &Path) -> Result<Option<Row>> {
    let stem = file.file_stem().unwrap_or_default().to_string_lossy();
    let shader = Shader::parse(&stem, &fs::read_to_string(file)?)?;
    if shader.kernel.ends_with("rows") || shader.has_flag("q_PAIRED") {
        eprintln!("left out {}, which only a software driver gets", file.display());
        return Ok(None);
    }
    let compiled = driver.compile(&shader)?;
    let cost = Cost::of(&shader, &Body::parse(&compiled.assembly))?;
    Ok((cost.is_some() || compiled.spills > 0).then(|| row(&shader, &compiled, cost.as_ref())))
}

fn row(shader: &Shader, compiled: &Compiled, cost: Option<&Cost>) -> Row {
    let mut misses = cost.map(|cost| cost.misses(shader)).unwrap_or_default();
    if compiled.spills > 0 {
        misses.push(format!("{} spills", compiled.spills));
    }
    let (name, head_dim) = (name_of(shader), shader.head_dim());
    let per_product = cost.and_then(|cost| cost.per_product.as_ref());
    let cells = [
        Some(name.clone()),
        Some(shader.dtype.clone()),
        head_dim.map(|dim| dim.to_string()),
        tile_of(shader),
        Some(compiled.registers.to_string()),
        Some(compiled.spills.to_string()),
        Some(format!("{:.1}", compiled.workgroup_bytes as f64 / 1024.0)),
        cost.map(|cost| cost.full_waits.to_string()),
        per_product.map(|counts| format!("{:.1}", counts.vector)),
        per_product.map(|counts| format!("{:.1}", counts.workgroup_memory)),
    ];
    Row { name, head_dim, cells: cells.map(Option::unwrap_or_default), misses }
}

/// With the gradients that a backward pass sums.
fn name_of(shader: &Shader) -> String {
    let sums = match (shader.kernel.as_str(), shader.has_flag("DKV_PASS")) {
        ("backward_tiles" | "matrix_backward", false) => " for `d_q`",
        ("backward_tiles", true) => " for `d_k`, `d_v`",
        ("matrix_backward", true) if shader.has_flag("SUMS_VALUE_VECTORS") => " for `d_v`",
        ("matrix_backward", true) => " for `d_k`",
        _ => "",
    };
    format!("`{}`{sums}", shader.kernel)
}

/// A workgroup's outer items by the inner ones that it takes at once, or for a softmax its most keys.
fn tile_of(shader: &Shader) -> Option<String> {
    let get = |name| shader.constant(name).ok();
    Some(match shader.kernel.as_str() {
        "softmax" => (get("THREADS")? * get("HELD_QUADS")? * 4).to_string(),
        "key_stats" => format!("{} x {}", 4 * get("KEY_LANES")?, get("TILE_QUERIES")?),
        _ => format!("{} x {}", get("TILE_ROWS")?, get("TILE_KEYS")?),
    })
}
