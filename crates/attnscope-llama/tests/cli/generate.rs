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
fn speculation_changes_neither_tokens_nor_statistics() {
    let tiny = Tiny::new("tied");
    for options in [
        "--policy dense --temperature 0",
        "--policy 2+6 --temperature 0 --cache-type q8",
        "--policy 0+5 --temperature 1 --top-k 2 --seed 3",
    ] {
        let [(plain, _), (speculated, notes)] = [0, 5].map(|guesses| {
            let flags = format!("--tokens 150 --format json --backend cpu --speculate {guesses}");
            finish(tiny.command(&format!("generate {options} {flags}")).arg(tiny.words(20)), 0)
        });
        assert_eq!((plain.lines().count(), speculated.lines().count()), (150, 150));
        for lines in plain.lines().zip(speculated.lines()) {
            let [a, b] = [lines.0, lines.1].map(|line| line.parse::<Value>().unwrap());
            assert_eq!((&a["id"], &a["position"]), (&b["id"], &b["position"]), "{options}");
            let difference = a["entropy"].as_f64().unwrap() - b["entropy"].as_f64().unwrap();
            assert!(difference.abs() < 1e-3, "{options}: {a} is not {b}");
        }
        let counts = notes.lines().last().unwrap().split(' ').filter_map(|word| word.parse().ok());
        let [accepted, guessed]: [u32; 2] = Vec::from_iter(counts).try_into().unwrap();
        assert!(0 < accepted && accepted < guessed, "{options}: {notes}");
    }
}

#[test]
fn heavy_keys_matter_once_they_must_be_chosen() {
    let tiny = Tiny::new("tied");
    let [dense, roomy, tight] = ["dense", "1+40h+3", "1+2h+3"].map(|policy| {
        let flags = "--temperature 0 --tokens 30 --format json --backend cpu";
        let lines = tiny.run(&format!("generate w1 --policy {policy} {flags}"));
        let entropy = |line: &str| line.parse::<Value>().unwrap()["entropy"].as_f64().unwrap();
        Vec::from_iter(lines.lines().map(entropy))
    });
    let alike =
        |other: &[f64]| dense.iter().zip(other).take_while(|(a, b)| (*a - *b).abs() < 1e-4).count();
    assert_eq!((alike(&roomy), alike(&tight)), (30, 6));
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
    tiny.refuses("generate w1 --policy 1+2h+3 --speculate 2", "a policy with heavy keys cannot");
    assert!(finish(tiny.command("generate").arg(""), 2).1.contains("the prompt has no tokens"));
}
