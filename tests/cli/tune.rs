//! `tune`, and the table that it saves.

use crate::sandbox::{Sandbox, assert_mentions};
use std::fs;

const TUNE: &str = "tune --kind decode --dtype f32 --head-dim 4";
const BENCH: &str = "bench --backend gpu --case decode --keys 64 --head-dim 4 --runs 1 --json";

#[test]
fn a_saved_table_is_used_on_its_own_adapter_and_driver_alone() {
    let sandbox = Sandbox::new();
    let default = sandbox.exits(0, BENCH).json_lines()[0]["kernel"].clone();
    assert_mentions(&sandbox.exits(0, TUNE).stdout, &["decode, groups of 4, D4", "Wrote "]);
    let path = fs::read_dir(sandbox.path("tuning")).unwrap().next().unwrap().unwrap().path();
    let saved = fs::read_to_string(&path).unwrap();
    assert!(saved.starts_with("attnscope.tuning = 1\nadapter = "), "{saved}");

    let kind = "attention, f32, up to 32 features, up to 4 rows = ";
    // Which kernels won is up to the clock.
    let heading: String = saved.lines().take(3).map(|line| format!("{line}\n")).collect();
    let bench_with = |table: &str| {
        fs::write(&path, table).unwrap();
        let printed = sandbox.exits(0, BENCH);
        (printed.json_lines()[0]["kernel"].clone(), printed.stderr)
    };
    let edited = format!("{heading}{kind}decode/2\n");
    assert_eq!(bench_with(&edited), ("decode/2".into(), String::new()));
    let from_notepad = format!("\u{feff}{}\r\n", edited.replace('\n', "\r\n"));
    assert_eq!(bench_with(&from_notepad).0, "decode/2");
    assert_eq!(bench_with(&edited.replace("decode/2", "since-removed")).0, default);

    for (table, cause) in [
        (edited.replace("driver = ", "driver = older "), "run `attnscope tune`"),
        (edited.replace("tuning = 1", "tuning = 2"), "version \"2\""),
        (format!("{edited}nonsense\n"), "no `=` on line 5"),
    ] {
        let (kernel, notes) = bench_with(&table);
        assert_eq!(kernel, default);
        assert_mentions(&notes, &["using the default kernels", cause]);
    }
    // What it cannot read, it does not overwrite.
    sandbox.refuses(TUNE, &["line 5", "delete"]);
}
