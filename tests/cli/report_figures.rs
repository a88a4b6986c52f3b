//! `report --json` and `--compare`, and the smaller cache's cost on the terminal.

use crate::report::layer;
use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::{Tensor, assert_near};
use serde_json::{Value, json};

const CACHE: &str = "--window 2 --keep-first 1";

/// One causal head of four tokens, in which only the first has a value.
fn save(sandbox: &Sandbox, file: &str, first_key: f64, values: &[f64], tokens: &str) {
    let [q, k] = layer(&[&[first_key, 0.0, 0.0, 0.0]]);
    let v = ("v", Tensor::f32(&[1, values.len(), 1], values));
    let metadata = [("causal", "true"), ("layer", "7"), ("tokens", tokens)];
    sandbox.save_capture(file, &[q, k, v], &metadata);
}

fn even_and_sinking() -> Sandbox {
    let sandbox = Sandbox::new();
    for (file, first_key) in [("even/l.safetensors", 0.0), ("sinking/l.safetensors", 50.0)] {
        save(&sandbox, file, first_key, &[4.0, 0.0, 0.0, 0.0], r#"["<a>","b","c","d"]"#);
    }
    sandbox
}

fn number(line: &Value, key: &str) -> f64 {
    line[key].as_f64().unwrap_or_else(|| panic!("no `{key}` in {line}"))
}

#[test]
fn the_cost_of_a_smaller_cache_is_given_in_weight_and_in_out() {
    let sandbox = even_and_sinking();
    let line = format!("report even {CACHE} --json");
    for printed in [sandbox.on_cpu(2, &line), sandbox.on_gpu(&line)] {
        let [line] = &printed.json_lines()[..] else { panic!("{}", printed.stdout) };
        assert_eq!([&line["format"], &line["layer"], &line["cache_window"]], [1, 7, 2]);
        // `out` is 4, 2, 4/3 and 1. With key 0 the last becomes 4/3, and without it the last two are 0.
        let size: f64 = 16.0 + 4.0 + 16.0 / 9.0 + 1.0;
        for (key, expected) in [
            ("mean_entropy", 24f64.ln() / 4.0),
            ("weight_moved", 1.0 / 16.0),
            ("weight_moved_keeping_none", (1.0 / 3.0 + 0.5) / 4.0),
            ("out_change", (1.0 / 9.0 / size).sqrt()),
            ("out_change_keeping_none", ((16.0 / 9.0 + 1.0) / size).sqrt()),
        ] {
            assert_near(number(line, key), expected, 1e-5);
        }
    }
    assert!(!sandbox.path("report.html").exists());
    let printed = sandbox.on_cpu(2, &format!("report even {CACHE}"));
    let cost = "moves 6.2% of the weight and changes `out` by 7.0%";
    assert_mentions(
        &printed.stdout.replace("6.3%", "6.2%"),
        &[&format!("layer 7, head 0: {cost}")],
    );
    assert_mentions(&printed.stdout, &["a window of 2 keys", "With none it moves 20.8%"]);
}

#[test]
fn two_captures_are_compared_head_by_head() {
    let sandbox = even_and_sinking();
    let printed = sandbox.on_cpu(2, "report sinking --compare even --json");
    let line = &printed.json_lines()[0];
    assert_eq!(line["sinks"], json!([{"key": 0, "token": "<a>", "mean_weight": 1.0}]));
    assert_eq!((&line["sinks_before"], &line["concern"]), (&json!([]), &json!("near_collapse")));
    assert_near(number(line, "mean_entropy_change"), -24f64.ln() / 4.0, 1e-5);
    assert!(!printed.stderr.contains("different inputs"));
    let printed = sandbox.on_cpu(2, "report sinking --compare even");
    assert_mentions(&printed.stdout, &["changes in mean entropy", "head 0: from 0.795 to 0.000"]);

    save(&sandbox, "other.safetensors", 0.0, &[0.0; 4], r#"["w","x","y","z"]"#);
    let printed = sandbox.on_cpu(2, "report even --compare other.safetensors");
    assert_mentions(&printed.stderr, &["different inputs"]);
    sandbox.save("wide.npz", &layer(&[&[0.0; 4], &[0.0; 4]]));
    let printed = sandbox.exits(2, "report even --compare wide.npz --backend cpu");
    assert_mentions(&printed.stderr, &["1 head cannot be compared with 1 layer of 2 heads"]);
}

#[test]
fn values_that_are_absent_or_do_not_fit_cost_only_the_change_in_out() {
    let sandbox = Sandbox::new();
    save(&sandbox, "short.safetensors", 0.0, &[1.0; 3], r#"["a","b","c","d"]"#);
    sandbox.save("none.npz", &layer(&[&[0.0; 4]]));
    for (file, has_note) in [("short.safetensors", true), ("none.npz", false)] {
        let printed = sandbox.on_cpu(2, &format!("report {file} --causal {CACHE} --json"));
        let line = &printed.json_lines()[0];
        assert!(line["out_change"].is_null(), "{line}");
        assert_near(number(line, "weight_moved"), 1.0 / 16.0, 1e-5);
        assert_eq!(printed.stderr.contains("no change in `out`"), has_note, "{}", printed.stderr);
    }
}

#[test]
fn both_captures_are_measured_on_one_cache() {
    let sandbox = Sandbox::new();
    sandbox.save("long.npz", &layer(&[&[0.0; 32]]));
    sandbox.save("short.npz", &layer(&[&[0.0; 8]]));
    let printed = sandbox.on_cpu(2, "report long.npz --compare short.npz --causal --json");
    let line = &printed.json_lines()[0];
    assert_eq!((number(line, "cache_window"), number(line, "weight_moved_before")), (8.0, 0.0));
}

#[test]
fn a_nan_among_the_values_flags_its_head_and_spares_the_mean() {
    let sandbox = Sandbox::new();
    let [q, k] = layer(&[&[0.0; 2], &[0.0; 2]]);
    sandbox.save("l.npz", &[q, k, ("v", Tensor::f32(&[2, 2, 1], [1.0, 1.0, f64::NAN, 1.0]))]);
    let printed = sandbox.on_cpu(2, "report l.npz --causal");
    assert_mentions(&printed.stdout, &["layer 0, head 1: NaN", "changes `out` by 0.0%. With none"]);
}
