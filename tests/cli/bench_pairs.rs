//! `bench --serving` and `--variants`, with shapes small enough to take no time.

use crate::sandbox::{Sandbox, assert_mentions};
use serde_json::{Value, json};

const SHAPE: &str = "--batch 3 --heads 4 --kv-heads 2 --keys 81 --head-dim 32 --runs 1";

#[test]
fn every_pair_is_checked_and_gives_its_ratios() {
    let command = format!("bench --serving {SHAPE} --json");
    let sandbox = Sandbox::new();
    for printed in [sandbox.on_cpu(2, &command), sandbox.on_gpu(&command)] {
        let lines = printed.json_lines();
        let sizes = |x: &Value| json!([x["pair"], x["subject"]["bytes"], x["baseline"]["bytes"]]);
        // A page has 16 keys and values of 2 heads. Three copies have 6 pages each, and three forks
        // share 5 and have 1 each.
        let bytes = |pages: u64, of_32_numbers: u64| pages * 16 * 2 * 2 * of_32_numbers;
        let expected = [
            json!(["pages", null, null]),
            json!(["idle-slots", null, null]),
            json!(["shared-prefix", bytes(8, 64), bytes(18, 64)]),
            json!(["q8", bytes(18, 34), bytes(18, 64)]),
            json!(["q4", bytes(18, 20), bytes(18, 64)]),
        ];
        assert_eq!(Vec::from_iter(lines.iter().map(sizes)), expected);
        for line in &lines {
            let time = |side: &str| line[side]["median_ms"].as_f64().unwrap();
            let ratio = line["ratio"].as_f64().unwrap();
            assert!((ratio * time("baseline") / time("subject") - 1.0).abs() < 1e-6, "{line}");
        }
    }

    // The prefix ends inside a page, which each fork has to copy.
    let table = sandbox.on_cpu(2, &format!("bench --serving shared-prefix {SHAPE} --queries 5"));
    assert_mentions(&table.stdout, &["B3 H4/2 5x81 D32", "forks / copies", "memory A / B"]);
    sandbox.refuses("bench --serving --window 4", &["--serving", "--window"]);
    sandbox.refuses("bench --serving --case decode", &["--serving", "--case"]);
}

#[test]
fn every_variant_is_checked_and_gives_its_ratio() {
    let shape = "--batch 2 --heads 2 --kv-heads 1 --queries 70 --keys 70 --head-dim 8 --runs 1";
    let (sandbox, command) = (Sandbox::new(), format!("bench --variants {shape} --json"));
    for printed in [sandbox.on_cpu(2, &command), sandbox.on_gpu(&command)] {
        let lines = printed.json_lines();
        assert!(lines.iter().all(|line| line["ratio"].as_f64().unwrap() > 0.0));
        let labels = lines.iter().map(|line| line["subject"]["label"].as_str().unwrap());
        assert!(labels.eq(["function", "function", "2 documents", "20 documents", "with", "with"]));
    }
    sandbox.refuses("bench --case causal --dropout 0.1 --backend cpu", &["--variants"]);
}
