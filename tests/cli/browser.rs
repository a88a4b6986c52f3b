//! Opens a page in headless Chromium, and asks it questions in JavaScript.

use crate::sandbox::Sandbox;
use serde_json::Value;
use std::fs;
use std::process::Command;
use std::sync::Mutex;

/// Runs `questions`, the body of an async function, once the page has loaded, and returns what it
/// returns. `probe.js` has its helpers. Fails on any error in the page.
#[track_caller]
pub fn ask(sandbox: &Sandbox, page: &str, fragment: &str, questions: &str) -> Value {
    ask_in(Window::Wide, sandbox, page, fragment, questions)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Window {
    Wide,
    Narrow,
    /// A frame that holds the page as text, far down another page.
    Notebook,
}

#[track_caller]
pub fn ask_in(
    window: Window,
    sandbox: &Sandbox,
    page: &str,
    fragment: &str,
    questions: &str,
) -> Value {
    let probe = format!(
        "<script>{}\nanswer(async () => {{ {questions} }});</script></head>",
        include_str!("probe.js")
    );
    let html = fs::read_to_string(sandbox.path(page)).unwrap();
    let copy = sandbox.path("probed.html");
    let mut html = html.replacen("</head>", &probe, 1);
    if window == Window::Notebook {
        let text = html.replace('&', "&amp;").replace('"', "&quot;").replace('<', "&lt;");
        let style = "margin: 1100px 0; width: 100%; height: 780px";
        html =
            format!(r#"<meta charset="utf-8"><iframe style="{style}" srcdoc="{text}"></iframe>"#);
    }
    fs::write(&copy, html).unwrap();
    let size = if window == Window::Narrow { "500,700" } else { "1328,1400" };

    // The first run may install the browser, which two cannot do at once.
    static TURN: Mutex<()> = Mutex::new(());
    let output = {
        let _turn = TURN.lock();
        Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/chromium"))
            .args(["--dump-dom", "--virtual-time-budget=10000", &format!("--window-size={size}")])
            .arg(format!("file://{}{fragment}", copy.display()))
            .output()
    };
    let output = output.expect("scripts/chromium starts");
    let [dom, log] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    let answer = dom.rsplit_once(r#"<script id="answer" type="application/json">"#);
    let (_, rest) = answer.unwrap_or_else(|| panic!("Chromium gave no answer:\n{log}"));
    let mut answer: Value = serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap();
    assert_eq!(answer["errors"], Value::Array(Vec::new()));
    answer["value"].take()
}
