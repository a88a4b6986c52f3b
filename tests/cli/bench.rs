//! `bench` on the kernels, with shapes small enough to take no time.

use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::assert_near;
use serde_json::json;

#[test]
fn json_describes_a_custom_shape_in_each_type() {
    let shape = "--heads 2 --kv-heads 1 --queries 4 --keys 4 --head-dim 8 --causal";
    let printed = Sandbox::new().on_gpu(&format!("bench {shape} --dtype f32,f16 --runs 3 --json"));
    let lines = printed.json_lines();
    assert_eq!(lines.len(), 2);
    for (line, (dtype, element_bytes)) in lines.iter().zip([("f32", 4.0), ("f16", 2.0)]) {
        let expected = json!({
            "case": "custom", "dtype": dtype, "stats": ["entropy"], "runs": 3, "causal": true,
            "ragged": false, "backend": "gpu", "threads": null, "submissions": 1,
            "heads": 2, "kv_heads": 1, "queries": 4, "keys": 4, "head_dim": 8, "value_dim": 8,
        });
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(&line[key], value, "{key}");
        }
        let number = |key: &str| line[key].as_f64().expect(key);
        let median = number("median_ms");
        assert!(0.0 < number("min_ms") && number("min_ms") <= median && median <= number("max_ms"));
        // Two heads of 10 visible pairs, each with two products of 8 multiplications and additions.
        assert_near(number("gflops") * median * 1e6, 640.0, 1e-3);
        // q and out have 64 elements each, k and v 32 each, and there are 8 entropies.
        assert_near(number("gb_per_s") * median * 1e6, 192.0 * element_bytes + 32.0, 1e-3);

        let tightest = line["device_ms"].as_f64().unwrap_or(median);
        assert!(line.get("device_ms").is_some() && 0.0 < tightest && tightest <= median, "{line}");
        for (share, peak, rate) in [
            ("share_of_copy", "copy_gb_per_s", "gb_per_s"),
            ("share_of_fma", "fma_gflops", "gflops"),
        ] {
            assert_near(
                number(share) * number(peak) * tightest / (number(rate) * median),
                1.0,
                1e-6,
            );
        }
    }
}

#[test]
fn the_table_has_times_and_rates() {
    let printed =
        Sandbox::new().on_gpu("bench --case softmax --queries 4 --keys 9 --stats none --runs 1");
    assert_mentions(&printed.stdout, &["backend gpu", " ms ", "GFLOP/s", "GB/s"]);
    assert_mentions(&printed.stdout, &["The device copies", "device ms", "of FMA", "of copy"]);
    assert_eq!(printed.row("softmax")[..5], ["B1", "H1", "4x9", "f32", "none"]);
}

#[test]
fn a_ragged_case_counts_the_work_of_its_own_lengths() {
    let shape = "--batch 5 --heads 1 --queries 1 --keys 40 --head-dim 8";
    let printed = Sandbox::new().on_gpu(&format!("bench --case ragged {shape} --runs 1 --json"));
    let line = &printed.json_lines()[0];
    assert_eq!((&line["ragged"], &line["causal"]), (&json!(true), &json!(true)));
    let flops = line["gflops"].as_f64().unwrap() * line["median_ms"].as_f64().unwrap() * 1e6;
    let pairs = (flops / 32.0).round();
    assert!(5.0 * 2.0 < pairs && pairs < 5.0 * 40.0, "{pairs} pairs");
}

#[test]
fn a_case_that_does_not_fit_is_skipped_and_the_rest_run() {
    // Terabytes of queries, and a softmax that has no head size.
    let flags = "--case decode-128k,softmax --queries 4 --keys 9 --head-dim 4000000000 \
        --kv-heads 1 --heads 512 --stats none --runs 1";
    let lines = Sandbox::new().on_gpu(&format!("bench {flags} --json")).json_lines();
    let reason = lines[0]["skipped"].as_str().unwrap();
    assert_mentions(reason, &["max_buffer_size"]);
    assert_eq!(
        lines[0],
        json!({"case": "decode-128k", "dtype": "f32", "stats": [], "skipped": reason})
    );
    assert!(lines[1]["median_ms"].is_number() && lines[1].get("skipped").is_none());
}

#[test]
fn unknown_cases_and_impossible_shapes_are_refused() {
    Sandbox::new().refuses("bench --case prefil", &["prefill"]);
    for backend in ["gpu", "cpu"] {
        let line = format!("bench --heads 3 --kv-heads 2 --queries 1 --keys 1 --backend {backend}");
        Sandbox::new().refuses(&line, &["divides"]);
    }
}

#[test]
fn per_key_statistics_and_summaries_are_checked_and_timed() {
    let stats = ["entropy", "key_mass", "visible_queries", "head_summary", "width_by_position"];
    // The second is too large for the reference, so its totals are checked.
    for shape in ["--batch 2 --queries 9 --keys 12", "--queries 2100 --keys 2100"] {
        let flags = "--heads 2 --kv-heads 1 --head-dim 16 --causal --window 5 --runs 1 --json";
        let line = format!("bench {shape} {flags} --stats {}", stats.join(","));
        let line = &Sandbox::new().on_gpu(&line).json_lines()[0];
        assert_eq!(line["stats"], json!(stats));
        assert!(line["median_ms"].as_f64().unwrap() > 0.0);
    }
}

#[test]
fn each_token_of_a_stream_step_sees_a_full_cache() {
    let shape = "--heads 2 --kv-heads 1 --queries 3 --keys 40 --head-dim 16";
    let printed = Sandbox::new().on_gpu(&format!("bench --case stream {shape} --runs 2 --json"));
    let line = &printed.json_lines()[0];
    let expected = json!({"operation": "stream", "keys": 40, "keep_first": 4, "window": 36});
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&line[key], value, "{key}");
    }
    let flops = line["gflops"].as_f64().unwrap() * line["median_ms"].as_f64().unwrap() * 1e6;
    assert_near(flops, 2.0 * 3.0 * 40.0 * 64.0, 1e-3);
    Sandbox::new().refuses("bench --case stream --stats key_mass", &["key_mass cannot"]);
}

#[test]
fn a_backward_case_counts_five_products_and_the_gradients_that_it_moves() {
    let shape = "--heads 2 --kv-heads 1 --queries 4 --keys 4 --head-dim 8";
    let flags = "--case causal-backward --stats entropy,lse,argmax --runs 1 --json";
    let printed = Sandbox::new().on_gpu(&format!("bench {shape} {flags}"));
    assert_mentions(&printed.stderr, &["only entropy and lse"]);
    let line = &printed.json_lines()[0];
    let expected = json!({"operation": "backward", "causal": true, "stats": ["entropy", "lse"]});
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&line[key], value, "{key}");
    }
    let total =
        |rate: &str| line[rate].as_f64().unwrap() * line["median_ms"].as_f64().unwrap() * 1e6;
    assert_near(total("gflops"), 20.0 * 5.0 * 16.0, 1e-3);
    // q, d_out and d_q have 64 elements each, k, v, d_k and d_v 32 each, and 8 rows have 2 more.
    assert_near(total("gb_per_s"), 4.0 * (192.0 + 128.0 + 16.0), 1e-3);
}

#[test]
fn the_table_sets_backward_against_its_own_forward_case() {
    // Too large for the reference, so sums of the gradients are checked.
    let shape = "--heads 2 --kv-heads 1 --queries 1500 --keys 1500 --head-dim 8 --runs 1";
    let line = format!("bench --case prefill,prefill-backward,causal-backward {shape}");
    let printed = Sandbox::new().on_gpu(&line);
    let sentences: Vec<_> =
        printed.stdout.lines().filter(|line| line.contains(" takes ")).collect();
    let [sentence] = sentences[..] else { panic!("{}", printed.stdout) };
    assert_mentions(sentence, &["prefill-backward takes ", " times as long as prefill, in f32."]);
    let ratio: f64 = sentence.split(' ').nth(2).unwrap().parse().unwrap();
    let expected = printed.number("prefill-backward", 7) / printed.number("prefill", 7);
    // The table rounds its times.
    assert_near(ratio, expected, 0.005 + 0.05 * expected);
}
