//! Imports run one way: a module of `src/` names only modules of the layers below its own.

use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up. Modules of one layer may not name each other, and a module that is not
/// listed lies below all of these.
const LAYERS: &[&[&str]] = &[&["front_end"], &["files", "bench", "suite"], &["report"]];

fn layer_of(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

/// The Rust files at or under a path of the repository, with their text.
fn sources(path: &Path) -> Vec<(PathBuf, String)> {
    let full = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    if full.is_dir() {
        let names = fs::read_dir(full).unwrap().map(|entry| entry.unwrap().file_name());
        return names
            .filter(|name| name != "target")
            .flat_map(|name| sources(&path.join(name)))
            .collect();
    }
    let is_rust = path.extension().is_some_and(|ending| ending == "rs");
    Vec::from_iter(is_rust.then(|| (path.to_owned(), fs::read_to_string(full).unwrap())))
}

/// The first name of each path that starts at `crate::`, outside comments.
fn named_in(source: &str) -> Vec<String> {
    let code = Vec::from_iter(source.lines().filter(|line| !line.trim_start().starts_with("//")));
    let first_word = |text: &str| -> String {
        text.trim_start().chars().take_while(|&c| c.is_alphanumeric() || c == '_').collect()
    };
    let mut names = Vec::new();
    for path in code.join("\n").split("crate::").skip(1) {
        names.push(first_word(path));
        let mut depth = 0;
        for (at, c) in path.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (..=0, _) => break,
                (1, '{' | ',') => names.push(first_word(&path[at + 1..])),
                _ => {}
            }
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

#[test]
fn paths_are_found_in_groups_and_in_code_but_not_in_comments() {
    let source = "use crate::{\n a::{x, y},\n b,\n};\n// crate::c\nfn f() { crate::d::g(1, z) }";
    assert_eq!(named_in(source), ["a", "b", "d"]);
}

#[test]
fn a_module_names_only_the_layers_below_it() {
    let (mut modules, mut faults) = (Vec::new(), Vec::new());
    for (path, source) in sources(Path::new("src")) {
        let own = Path::new(path.iter().nth(1).unwrap()).file_stem().unwrap().to_str().unwrap();
        // The binary is a crate of its own, which can reach only public names.
        if ["lib", "bin"].contains(&own) {
            continue;
        }
        modules.push(own.to_owned());
        for name in named_in(&source) {
            if name != own && layer_of(&name).is_some() && layer_of(&name) >= layer_of(own) {
                faults.push(format!("{} names `crate::{name}`", path.display()));
            }
        }
    }
    assert!(faults.is_empty(), "these imports do not run downwards:\n{}", faults.join("\n"));
    for listed in LAYERS.concat() {
        assert!(modules.iter().any(|module| module == listed), "there is no module `{listed}`");
    }
}

#[test]
fn no_module_is_taken_from_another_folder() {
    for folder in ["benches", "crates", "examples", "src", "tests"] {
        for (path, source) in sources(Path::new(folder)) {
            let crosses =
                |line: &str| line.trim_start().starts_with("#[path") && line.contains('/');
            assert!(!source.lines().any(crosses), "{} has such a `#[path]`", path.display());
        }
    }
}
