use crate::tiny::{Tiny, finish};
use serde_json::Value;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

fn greedy(tiny: &Tiny, options: &str) -> String {
    let arguments = format!("generate --policy 2+6 --temperature 0 --tokens 30 {options}");
    finish(tiny.command(&arguments).arg(tiny.words(5)), 0).0
}

fn steps(tiny: &Tiny) -> &[Value] {
    tiny.case["greedy"].as_array().unwrap()
}

fn text(tiny: &Tiny, steps: &[Value]) -> String {
    steps.iter().fold(tiny.words(5), |text, step| format!("{text} w{}", step["id"]))
}

#[test]
fn tokens_and_statistics_match_transformers_past_the_window() {
    let tiny = Tiny::new("one_layer");
    let lines = greedy(&tiny, "--format json --backend gpu");
    assert_eq!(lines.lines().count(), 30);
    for ((line, expected), position) in lines.lines().zip(steps(&tiny)).zip(5..) {
        let found: Value = serde_json::from_str(line).unwrap();
        assert_eq!((&found["id"], &found["position"]), (&expected["id"], &position.into()));
        assert_eq!(found["text"], format!(" w{}", expected["id"]));
        for name in ["entropy", "prefix_mass"] {
            let difference = found[name].as_f64().unwrap() - expected[name].as_f64().unwrap();
            assert!(difference.abs() < 1e-4, "{found} is not {expected}");
        }
    }
}

#[test]
fn the_margin_has_each_lines_means() {
    let tiny = Tiny::new("one_layer");
    let (mut words, mut done) = (Vec::new(), 0);
    let lines = greedy(&tiny, "--chunk 3");
    for line in lines.lines().skip(1) {
        let (left, margin) = line.split_once('│').unwrap();
        let margin: Vec<f64> =
            margin.split_whitespace().map(|cell| cell.parse().unwrap()).collect();
        words.extend(left.split_whitespace());
        let new = &steps(&tiny)[done..words.len() - 5];
        done += new.len();
        assert_eq!((left.len(), margin[0] as usize), (55, words.len() - 1));
        for (shown, name) in margin[1..].iter().zip(["entropy", "prefix_mass"]) {
            let sum: f64 = new.iter().map(|step| step[name].as_f64().unwrap()).sum();
            assert!((shown - sum / new.len() as f64).abs() < 0.006, "{lines}");
        }
    }
    assert_eq!(words.join(" "), text(&tiny, steps(&tiny)));
}

#[test]
fn the_end_token_stops_it_only_on_request() {
    let tiny = Tiny::new("one_layer");
    let steps = steps(&tiny);
    tiny.configure("eos_token_id", steps[4]["id"].clone());
    assert_eq!(greedy(&tiny, "--format text"), text(&tiny, steps) + "\n");
    assert_eq!(greedy(&tiny, "--format text --stop-at-end"), text(&tiny, &steps[..4]) + "\n");
}

#[test]
fn the_printed_seed_repeats_a_run() {
    let tiny = Tiny::new("tied");
    let arguments = "generate w1 --tokens 40 --temperature 2";
    let (first, notes) = finish(&mut tiny.command(arguments), 0);
    let seed = notes.lines().find_map(|line| line.split_once("--seed ")).unwrap().1;
    assert_eq!(tiny.run(&format!("{arguments} --seed {seed}")), first);
    assert_ne!(tiny.run(&format!("{arguments} --seed 1{seed}")), first);
}

#[test]
fn it_runs_until_the_reader_leaves_and_then_ends_quietly() {
    let tiny = Tiny::new("tied");
    let mut command = tiny.command("generate w1 --policy 2+6 --seed 1 --format json");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines().take(200).count();
    let output = child.wait_with_output().unwrap();
    assert_eq!((lines, output.status.code()), (200, Some(0)));
    assert!(
        String::from_utf8(output.stderr).unwrap().lines().all(|line| line.starts_with("note: "))
    );
}

#[test]
fn bad_options_are_refused() {
    let tiny = Tiny::new("tied");
    tiny.refuses("generate w1 --temperature -1", "--temperature is -1");
    tiny.refuses("generate w1 --temperature nan", "--temperature is NaN");
    assert!(finish(tiny.command("generate").arg(""), 2).1.contains("the prompt has no tokens"));
}
