use crate::tiny::{Tiny, finish};
use serde_json::{Value, json};

const POLICIES: [&str; 3] = ["dense", "0+8", "2+6"];

fn losses(file: &Value, policy: &str) -> Vec<f64> {
    serde_json::from_value(file["results"][policy]["nll"].clone()).unwrap()
}

fn largest_difference(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f64::total_cmp).unwrap()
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
fn heavy_keys_score_as_masks_in_transformers_do() {
    let tiny = Tiny::new("one_layer");
    let score = "score expected.json --policy 1+4h+3 --backend cpu --compare expected.json";
    assert!(tiny.run(&format!("{score} --chunk 1 --tolerance 1e-4")).contains("within 1e-4"));
    // One chunk sees all of itself, however long it is.
    tiny.write("long.json", json!(Vec::from_iter((0..600).map(|token| token * token % 31))));
    let options = "--policy dense,1+4h+3 --chunk 600 --backend cpu --json out.json";
    tiny.run(&format!("score long.json {options}"));
    let written: Value = serde_json::from_str(&tiny.read("out.json")).unwrap();
    assert!(largest_difference(&losses(&written, "dense"), &losses(&written, "1+4h+3")) < 1e-4);
}

#[test]
fn a_smaller_cache_type_takes_fewer_bytes_and_strays_further() {
    let tiny = Tiny::new("tied");
    let mut of_larger = 0.0;
    // Two layers of two heads. Each has 32 numbers, and a quantised one the scales of two blocks.
    for (cache_type, bytes, most) in
        [("f32", 512, 1e-4), ("f16", 256, 2e-2), ("q8", 144, 0.3), ("q4", 96, 3.0)]
    {
        let options = format!("--policy dense --backend cpu --cache-type {cache_type}");
        let table = tiny.run(&format!("score expected.json {options} --json out.json"));
        let last_row = Vec::from_iter(table.lines().last().unwrap().split_whitespace());
        assert_eq!(last_row, ["bytes/token", &bytes.to_string()]);
        let written: Value = serde_json::from_str(&tiny.read("out.json")).unwrap();
        assert_eq!(written["cache_type"], cache_type);
        assert_eq!(written["results"]["dense"]["bytes_per_token"], bytes);
        let found = largest_difference(&losses(&written, "dense"), &losses(&tiny.case, "dense"));
        assert!(2.0 * of_larger < found && found < most, "{cache_type}: {found}");
        of_larger = found;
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
    assert_eq!((rows.len(), &rows[0][1..]), (6, &POLICIES[..]));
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
        ("two.json --policy 4+4+4", "FIRST+HEAVYh+WINDOW"),
        ("two.json --cache-type q5", "q8 or q4"),
        ("two.json --policy dense,dense", "dense twice"),
        ("two.json --plot absent/p.svg", "no such folder"),
        ("two.json --json ./two.json", "another argument names it"),
        ("two.json --compare expected.json", "about other tokens"),
        ("expected.json --compare expected.json", "no losses for 0+128"),
    ] {
        tiny.refuses(&format!("score {arguments}"), reason);
    }
}
