//! Reading the report's page without a mouse.

use crate::browser::{Window, ask, ask_in};
use crate::report::layer;
use crate::sandbox::Sandbox;
use crate::tensors::Tensor;
use serde_json::json;

/// Head 0 is uniform, and head 1 is NaN.
fn with_a_nan_head() -> Sandbox {
    let sandbox = Sandbox::new();
    let metadata = [("causal", "true"), ("tokens", r#"["The"," cat"," saw"," the"," other"]"#)];
    sandbox.save_capture("l.safetensors", &layer(&[&[0.0; 5], &[f64::NAN; 5]]), &metadata);
    sandbox.on_cpu(2, "report l.safetensors");
    sandbox
}

#[test]
fn taps_and_keys_show_values_and_choose() {
    let questions = r##"
        const tapped = tap("#heatmap", 0.3, 0.7);
        const moved = press("#heatmap svg", "ArrowLeft", "Shift+ArrowDown");
        press("#heatmap svg", "ArrowUp", "ArrowUp", "ArrowUp", "Enter");
        const query = text("#top-query");
        const [escaped, curve] = [press("#heatmap svg", "Escape"), press("#width svg", "End")];
        const onMap = press("#entropy-map svg", "ArrowRight");
        await choosing(() => press("#entropy-map svg", "Enter"));
        const ofNan = [text("#chosen"), tap("#heatmap", 0.1, 0.9)[2], tap("#key-mass", 0.1)[1]];
        return { tapped, moved, query, escaped, curve, onMap, ofNan, stops: all("svg[tabindex]").length };
    "##;
    let last = r#"query 4 " other""#;
    let expected = json!({
        "tapped": [r#"query 3 " the""#, r#"key 1 " cat""#, "weight: 0.25"],
        "moved": [last, r#"key 0 "The""#, "weight: 0.2"],
        "query": r#"query 1 " cat" reads:"#,
        "escaped": null,
        "curve": [last, "effective width: 5", "visible keys: 5"],
        "onMap": ["layer 0, head 1", "mean entropy (nats): no number", "NaN in its results"],
        "ofNan": ["Layer 0, head 1", "weight: no number", "key mass: no number"],
        "stops": 6,
    });
    assert_eq!(ask(&with_a_nan_head(), "report.html", "#layer=0&head=0", questions), expected);
}

/// Types into the search box, and gives what it says and the lit rows, of so many.
const SEARCH: &str = r##"
    const find = (token) => {
        all("#search")[0].value = token;
        all("#search")[0].dispatchEvent(new Event("input"));
    };
    const found = (rows) => {
        const frame = all("#heatmap .frame")[0].getBBox();
        const row = (light) => Math.round(((light.getBBox().y - frame.y) / frame.height) * rows);
        return [text("#found"), all(".match:not(.current)").map(row), all(".current").map(row)];
    };
"##;

#[test]
fn a_token_that_is_searched_for_lights_up_its_rows_in_every_head() {
    let questions = r##"
        const steps = [() => find("the"), () => press("#search", "Enter"), () => find("oth"), () => find("dog")];
        const answers = steps.map((step) => (step(), found(5)));
        find("cat");
        await choosing(() => all("#entropy-map .cell")[0].dispatchEvent(new MouseEvent("click")));
        return [...answers, found(5), text("#top-query")];
    "##;
    let expected = json!([
        [r#"1 of 2: query 0 "The". Enter goes to the next."#, [0, 3], [0]],
        [r#"2 of 2: query 3 " the". Enter goes to the next."#, [0, 3], [3]],
        [r#"1 of 1: query 4 " other"."#, [4], [4]],
        ["No query has this token.", [], []],
        [r#"1 of 1: query 1 " cat"."#, [1], [1]],
        r#"query 1 " cat" reads:"#,
    ]);
    assert_eq!(ask(&with_a_nan_head(), "report.html", "", &[SEARCH, questions].concat()), expected);
}

#[test]
fn a_token_inside_a_pooled_cell_of_several_sequences_is_found_and_read() {
    let sandbox = Sandbox::new();
    let zeros = || Tensor::f32(&[2, 1, 2560, 1], vec![0.0; 5120]);
    let tokens = json!(Vec::from_iter((0..2560).map(|index| format!("t{index}")))).to_string();
    sandbox.save_capture(
        "l.safetensors",
        &[("q", zeros()), ("k", zeros())],
        &[("tokens", &tokens)],
    );
    sandbox.on_cpu(2, "report l.safetensors");
    let questions = r##"find("t1003"); return [found(512), press("#heatmap svg", "ArrowRight")];"##;
    let expected = json!([
        [r#"1 of 1: query 1003 "t1003". Tokens are those of the first sequence."#, [200], [200]],
        [r#"queries 1000 to 1004, from "t1000""#, r#"keys 5 to 9, from "t5""#, "weight: 0.002"],
    ]);
    assert_eq!(ask(&sandbox, "report.html", "", &[SEARCH, questions].concat()), expected);
}

#[test]
fn a_chosen_head_comes_into_view_where_it_is_out_of_sight() {
    let questions = r##"
        const isInView = () => {
            const { top, bottom } = all("#heatmap")[0].getBoundingClientRect();
            const middle = (top + bottom) / 2;
            const outside = middle + (frameElement?.getBoundingClientRect().top ?? 0);
            return top > 0 && middle < innerHeight && outside < parent.innerHeight;
        };
        const answers = [isInView()];
        for (const action of [() => press("#sink-map svg", "Home", "Enter"), () => all("#concerns a")[0].click()]) {
            scrollTo(0, 0);
            await (frameElement ? action() : choosing(action));
            answers.push([text("#chosen"), isInView(), scrollY > 0]);
        }
        return answers;
    "##;
    let sandbox = with_a_nan_head();
    for window in [Window::Wide, Window::Narrow, Window::Notebook] {
        let scrolls = window != Window::Wide;
        let expected = json!([
            !scrolls,
            ["Layer 0, head 0", true, scrolls],
            ["Layer 0, head 1", true, scrolls]
        ]);
        assert_eq!(ask_in(window, &sandbox, "report.html", "", questions), expected, "{window:?}");
    }
}

#[test]
fn a_found_row_comes_into_view() {
    let questions = r##"
        find("other");
        const { top, bottom } = all(".current")[0].getBoundingClientRect();
        return top >= 0 && Math.floor(bottom) <= innerHeight;
    "##;
    let questions = [SEARCH, questions].concat();
    assert_eq!(ask_in(Window::Narrow, &with_a_nan_head(), "report.html", "", &questions), true);
}
