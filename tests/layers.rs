//! Imports run one way: a module names only those of its folder's modules that lie below its own.

use std::fs;
use std::path::{Path, PathBuf};

/// Each folder's modules, from the bottom up. Modules of one layer may not name each other.
const LAYERS: &[(&str, &[&str])] = &[
    (
        "",
        &[
            "stopping",
            "error functions",
            "spec",
            "paging",
            "backend",
            "reference cpu",
            "unpacking",
            "centring validate",
            "calls cache",
            // It tries a device's features with the calls and tolerances that users have.
            "gpu analysis",
            "blocking",
            "front_end",
            "files bench suite",
            "report",
            "cli",
        ],
    ),
    (
        "cpu",
        &[
            "simd threads",
            "memory",
            "tiling",
            "attention",
            "backward measures cache padding",
            "run",
        ],
    ),
    (
        "gpu",
        &[
            "hardware tensor shader",
            "dispatch",
            "kernels",
            "schedule device",
            "plan",
            "cache",
            "host open",
        ],
    ),
    (
        "gpu/kernels",
        &["common", "launcher", "inputs cache softmax backward measures", "attention", "catalogue"],
    ),
];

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

/// The first name of each path that starts with `start`, outside comments and tests.
fn named_in(source: &str, start: &str) -> Vec<String> {
    let code = source.lines().take_while(|line| !["mod tests {", "#[test]"].contains(line));
    let code = Vec::from_iter(code.filter(|line| !line.trim_start().starts_with("//")));
    let first_word = |text: &str| -> String {
        text.trim_start().chars().take_while(|&c| c.is_alphanumeric() || c == '_').collect()
    };
    let mut names = Vec::new();
    for path in code.join("\n").split(start).skip(1) {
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

/// The module that a name is, or that its folder's root file takes it from.
fn home_of<'a>(name: &str, modules: &[&'a str], root: &str) -> Option<&'a str> {
    let exports = |module: &str| {
        let start = format!("use {module}::");
        let lines = root.split(&start).skip(1).filter_map(|rest| rest.split(';').next());
        lines
            .flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && c != '_'))
            .any(|word| word == name)
    };
    let find =
        |is_home: &dyn Fn(&str) -> bool| modules.iter().copied().find(|module| is_home(module));
    find(&|module| module == name).or_else(|| find(&exports))
}

#[test]
fn paths_are_found_in_groups_and_in_code_but_not_in_comments() {
    let source = "use crate::{\n a::{x, y},\n b,\n};\n// crate::c\nfn f() { crate::d::g(1, z) }";
    assert_eq!(named_in(source, "crate::"), ["a", "b", "d"]);
    assert_eq!(home_of("Y", &["a", "b"], "pub use a::X;\npub use b::{Z, Y};"), Some("b"));
}

#[test]
fn a_module_names_only_the_layers_below_it() {
    let mut faults = Vec::new();
    for &(folder, layers) in LAYERS {
        let modules = Vec::from_iter(layers.iter().flat_map(|layer| layer.split(' ')));
        let layer_of =
            |module| layers.iter().position(|layer| layer.split(' ').any(|m| m == module));
        let (path, root) =
            (Path::new("src").join(folder), if folder.is_empty() { "lib" } else { "mod" });
        let (_, root_text) = sources(&path.join(root).with_extension("rs")).remove(0);
        let from_crate = format!("crate/{folder}/").replace("//", "/").replace('/', "::");

        for (file, source) in sources(&path) {
            let inside = file.strip_prefix(&path).unwrap().with_extension("");
            let parts = Vec::from_iter(inside.iter().map(|part| part.to_str().unwrap()));
            // The binary is a crate of its own, which can reach only public names.
            if [root, "bin"].contains(&parts[0]) || parts.contains(&"tests") {
                continue;
            }
            let own = *modules.iter().find(|&&module| module == parts[0]).unwrap_or_else(|| {
                panic!("{} is in no layer", file.display());
            });
            let from_super = "super::".repeat(parts.iter().filter(|&&part| part != "mod").count());
            for name in
                [&from_crate, &from_super].into_iter().flat_map(|start| named_in(&source, start))
            {
                let home = home_of(&name, &modules, &root_text).filter(|&home| home != own);
                if home.is_some_and(|home| layer_of(home) >= layer_of(own)) {
                    faults.push(format!("{} names `{name}`", file.display()));
                }
            }
        }
    }
    assert!(faults.is_empty(), "these imports do not run downwards:\n{}", faults.join("\n"));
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
