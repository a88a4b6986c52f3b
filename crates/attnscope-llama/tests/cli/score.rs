use crate::tiny::{Tiny, finish};
use serde_json::{Value, json};

const POLICIES: [&str; 3] = ["dense", "0+8", "2+6"];

fn losses(file: &Value, policy: &str) -> Vec<f64> {
    serde_json::from_value(file["results"][policy]["nll"].clone()).unwrap()
}

fn perplexity(nll: &[f64]) -> f64 {
    (nll.iter().sum::<f64>() / nll.len() as f64).exp()
}

#[test]
fn a_text_scores_as_in_transformers_under_each_policy_in_any_chunks() {
    let tiny = Tiny::new("one_layer");
    tiny.write("text.txt", format!("\u{feff}{}\r\n", tiny.words(40)));
    for options in
        ["--chunk 1", "--chunk 64", "--chunk 19 --backend gpu", "--chunk 19 --backend cpu"]
    {
        tiny.run(&format!("score text.txt --policy dense,0+8,2+6 --json out.json {options}"));
        let written: Value = serde_json::from_str(&tiny.read("out.json")).unwrap();
        assert_eq!(written["token_ids"], tiny.case["token_ids"]);
        for policy in POLICIES {
            let (found, expected) = (losses(&written, policy), losses(&tiny.case, policy));
            assert_eq!(found.len(), 39);
            let close = found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4);
            assert!(close, "{policy} {options}: {found:?}");
        }
    }
}

#[test]
fn with_no_adapter_auto_takes_the_cpu_and_gpu_is_refused() {
    let tiny = Tiny::new("one_layer");
    tiny.write("text.txt", tiny.words(8));
    for (backend, status, phrase) in
        [("auto", 0, "runs on the CPU with 3 threads"), ("gpu", 2, "no GPU adapter")]
    {
        let mut command = tiny.command(&format!("score text.txt --backend {backend}"));
        command.env("WGPU_ADAPTER_NAME", "no such adapter").env("RAYON_NUM_THREADS", "3");
        let (_, stderr) = finish(&mut command, status);
        assert!(stderr.contains(phrase), "{stderr}");
    }
}

#[test]
fn the_table_and_the_plot_give_perplexity_by_position() {
    let tiny = Tiny::new("one_layer");
    let name = if cfg!(windows) { "&model" } else { "<b>&model" };
    std::fs::rename(tiny.path("model"), tiny.path(name)).unwrap();
    let table = tiny.run(&format!(
        "score expected.json --policy dense,0+8,2+6 --span 16 --plot p.svg --model {name}"
    ));
    let rows: Vec<Vec<_>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!((rows.len(), &rows[0][1..]), (5, &POLICIES[..]));
    let spans = [("1-16", 0..16), ("17-32", 16..32), ("33-39", 32..39), ("all", 0..39)];
    for (row, (label, span)) in rows[1..].iter().zip(spans) {
        assert_eq!((row[0], row.len()), (label, 4));
        for (cell, policy) in row[1..].iter().zip(POLICIES) {
            let expected = perplexity(&losses(&tiny.case, policy)[span.clone()]);
            assert!((cell.parse::<f64>().unwrap() / expected - 1.0).abs() < 1e-4, "{table}");
        }
    }

    let svg = tiny.read("p.svg");
    let svg = roxmltree::Document::parse(&svg).unwrap();
    let texts: Vec<_> = svg.descendants().filter_map(|node| node.text()).map(str::trim).collect();
    let legend = format!("first 2 + window 6: {:.2}", perplexity(&losses(&tiny.case, "2+6")));
    for text in
        [name, &legend, "perplexity (log scale)", "position in the text, in spans of 16 tokens"]
    {
        assert!(texts.contains(&text), "{text} is not among {texts:?}");
    }
    assert_eq!(svg.descendants().filter(|node| node.has_tag_name("circle")).count(), 9);
}

#[test]
fn one_wrong_loss_fails_a_comparison() {
    let tiny = Tiny::new("one_layer");
    let mut wrong = tiny.case.clone();
    wrong["results"]["2+6"]["nll"][20] = json!(losses(&wrong, "2+6")[20] + 3e-3);
    tiny.write("wrong.json", wrong);
    let arguments = "score expected.json --policy 2+6,dense --compare wrong.json";
    let (stdout, _) = finish(&mut tiny.command(arguments), 1);
    assert!(stdout.contains("2+6: largest difference 3.0e-3 at token 21, FAILED"), "{stdout}");
    tiny.run(&format!("{arguments} --max-tokens 21"));
}

#[test]
fn bad_input_is_refused_before_any_work() {
    let tiny = Tiny::new("one_layer");
    for (name, text) in [
        ("empty.txt", ""),
        ("far.json", "[1, 32]"),
        ("odd.json", "[1, -2]"),
        ("two.json", "[3, 3]"),
    ] {
        tiny.write(name, text);
    }
    for (arguments, reason) in [
        ("absent.txt", "cannot read absent.txt"),
        ("empty.txt", "needs 2 tokens"),
        ("far.json", "token id 32"),
        ("odd.json", "expected a list of token ids"),
        ("two.json --policy 4+0", "FIRST+WINDOW"),
        ("two.json --policy dense,dense", "dense twice"),
        ("two.json --plot absent/p.svg", "no such folder"),
        ("two.json --json ./two.json", "another argument names it"),
        ("two.json --compare expected.json", "about other tokens"),
        ("expected.json --compare expected.json", "no losses for 0+128"),
    ] {
        tiny.refuses(&format!("score {arguments}"), reason);
    }
}
