use crate::tiny::{Tiny, finish};
use serde_json::{Value, json};

/// It ends in the middle of a word, which most prompts complete: `w1` becomes `w17`.
const SYSTEM: &str = "w3 w9 w27 w4 w4 w12 w30 w8 w2 w21 w1";
/// Each request's words, the step at which it arrives, and its new tokens.
const REQUESTS: [(usize, u64, usize); 8] = [
    (3, 0, 14),
    (9, 0, 6),
    (0, 0, 20),
    (17, 2, 9),
    (5, 5, 1),
    (1, 3, 16),
    (12, 9, 12),
    (7, 400, 5),
];

fn prompt(index: usize) -> String {
    let words = (0..REQUESTS[index].0).map(|word| format!(" w{}", (5 * index + 7 * word) % 32));
    if index == 2 { String::new() } else { index.to_string() + &String::from_iter(words) }
}

fn write_requests(tiny: &Tiny) {
    let request = |(index, &(_, arrives, tokens))| json!({ "prompt": prompt(index), "arrives": arrives, "tokens": tokens });
    let requests = Vec::from_iter(REQUESTS.iter().enumerate().map(request));
    tiny.write("requests.json", json!({ "system": SYSTEM, "requests": requests }));
}

/// The answers in the order of their requests, and the notes.
#[track_caller]
fn serve(tiny: &Tiny, options: &str, status: i32) -> (Vec<Value>, String) {
    let (lines, notes) =
        finish(&mut tiny.command(&format!("serve requests.json {options}")), status);
    let mut answers = Vec::from_iter(lines.lines().map(|line| line.parse::<Value>().unwrap()));
    answers.sort_by_key(|answer| answer["request"].as_u64());
    (answers, notes)
}

/// The ids and the text that `generate` gives each request.
fn alone(tiny: &Tiny, options: &str) -> Vec<[Value; 2]> {
    let generate = |(index, (_, _, tokens)): (usize, &(_, _, usize))| {
        let mut command =
            tiny.command(&format!("generate --format json --tokens {tokens} {options}"));
        let (lines, _) = finish(command.arg(format!("{SYSTEM}{}", prompt(index))), 0);
        let tokens = Vec::from_iter(lines.lines().map(|line| line.parse::<Value>().unwrap()));
        let text = String::from_iter(tokens.iter().map(|token| token["text"].as_str().unwrap()));
        [tokens.iter().map(|token| token["id"].clone()).collect(), text.into()]
    };
    REQUESTS.iter().enumerate().map(generate).collect()
}

fn tokens(answers: &[Value]) -> Vec<[Value; 2]> {
    answers.iter().map(|answer| [answer["ids"].clone(), answer["text"].clone()]).collect()
}

fn numbers(answers: &[Value], name: &str) -> Vec<u64> {
    answers.iter().map(|answer| answer[name].as_u64().unwrap()).collect()
}

#[test]
fn requests_join_when_they_arrive_and_get_the_tokens_that_they_would_alone() {
    let tiny = Tiny::new("qwen2");
    write_requests(&tiny);
    let expected = alone(&tiny, "--policy dense --temperature 0");
    for backend in ["cpu", "gpu"] {
        let (answers, notes) = serve(&tiny, &format!("--temperature 0 --backend {backend}"), 0);
        assert_eq!(tokens(&answers), expected, "{backend}");
        assert_eq!(numbers(&answers, "joined"), REQUESTS.map(|(_, arrives, _)| arrives));
        assert_eq!(numbers(&answers, "left"), REQUESTS.map(|(_, at, count)| at + count as u64 - 1));
        let summary = "shared tokens: 10; steps: 26; with both prompts and single tokens: 4; \
                       most requests in a step: 6";
        assert!(notes.contains(summary), "{notes}");
    }
    let options = "--temperature 0 --backend cpu --batch 2 --chunk 3 --compare";
    let (answers, notes) = serve(&tiny, options, 0);
    assert_eq!(tokens(&answers), expected);
    assert!(notes.contains("in a step: 2") && notes.contains("8 of 8 requests get"), "{notes}");
}

#[test]
fn a_full_pool_makes_requests_wait_and_changes_no_token() {
    let tiny = Tiny::new("qwen2");
    write_requests(&tiny);
    for options in ["--policy dense --temperature 0", "--policy 2+14 --temperature 2 --seed 5"] {
        let pool = "--capacity 48 --page-size 4 --chunk 8 --backend cpu";
        let (answers, _) = serve(&tiny, &format!("{options} {pool}"), 0);
        assert_eq!(tokens(&answers), alone(&tiny, options), "{options}");
        assert!(numbers(&answers, "joined")[3] > REQUESTS[3].1 + 4, "{answers:?}");
        assert!(numbers(&answers, "pauses").iter().any(|&pauses| pauses > 0), "{answers:?}");
    }
}

#[test]
fn a_request_that_can_never_fit_is_cut_short_and_the_others_are_answered() {
    let tiny = Tiny::new("qwen2");
    write_requests(&tiny);
    let expected = alone(&tiny, "--policy dense --temperature 0");
    // Only request 3 feeds more than 34 tokens: 28 of its prompt, and 8 of its 9 new ones.
    let (answers, notes) = serve(&tiny, "--temperature 0 --capacity 34 --page-size 1", 2);
    assert!(notes.contains("--capacity is too small for the requests [3]"), "{notes}");
    for (index, (answer, [ids, _])) in answers.iter().zip(&expected).enumerate() {
        let ids = ids.as_array().unwrap();
        let (end, ids) = if index == 3 { ("capacity", &ids[..7]) } else { ("length", &ids[..]) };
        assert_eq!((&answer["end"], &answer["ids"]), (&json!(end), &json!(ids)));
    }
    assert_eq!(answers.len(), 8);
}

#[test]
fn tokens_match_transformers_past_the_window_and_stop_at_the_end_token() {
    let tiny = Tiny::new("one_layer");
    let ids =
        Vec::from_iter(tiny.case["greedy"].as_array().unwrap().iter().map(|step| &step["id"]));
    let requests =
        json!([{ "prompt": " w1" }, { "prompt": format!(" w1 w{}", ids[0]), "arrives": 3 }]);
    tiny.write("requests.json", json!({ "system": tiny.words(4), "requests": requests }));
    tiny.configure("eos_token_id", ids[14].clone());
    let options = "--policy 2+6 --temperature 0 --tokens 29 --page-size 3 --backend cpu";
    for (stop, end, last) in [("", "length", [29, 30]), (" --stop-at-end", "end_token", [14, 14])] {
        let (answers, _) = serve(&tiny, &format!("{options}{stop}"), 0);
        for (first, last) in last.into_iter().enumerate() {
            let answer = &answers[first];
            assert_eq!((&answer["end"], &answer["ids"]), (&json!(end), &json!(ids[first..last])));
        }
    }
}

#[test]
fn bad_requests_are_refused_before_any_answer() {
    let tiny = Tiny::new("qwen2");
    write_requests(&tiny);
    tiny.refuses("serve requests.json --policy 1+2h+3", "requests would affect each other");
    tiny.refuses("serve requests.json --capacity 4 --page-size 4", "system prompt's 10 tokens");
    for (requests, reason) in [
        (json!([]), "has no requests"),
        (json!([{ "prompt": "w1" }, { "prompt": " " }]), "request 1 has no tokens"),
        (json!([{ "prompt": "w1", "arives": 2 }]), "unknown field `arives`"),
        (json!([{ "prompt": "w1", "tokens": 0 }]), "expected a nonzero"),
    ] {
        tiny.write("requests.json", json!({ "requests": requests }));
        tiny.refuses("serve requests.json", reason);
    }
}
