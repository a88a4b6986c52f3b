//! A batch gives the same tables and reports whichever side it is padded on.

use crate::report::data;
use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::{Tensor, assert_near};
use base64::prelude::{BASE64_STANDARD, Engine};
use safetensors::Dtype;

const HEADS: usize = 12;
/// Of the bundled layer.
const TOKENS: usize = 128;
const FEATURES: usize = 64;
const PADDED: usize = 160;

/// Holds GPT-2's layer as `left`, padded through `mask`, as `bias`, padded through a bias of
/// -1e9, and as `right`. Each sequence has the first `length` tokens.
fn padded_gpt2(lengths: [usize; 2]) -> Sandbox {
    let sandbox = Sandbox::with_copy_of("assets/gpt2_layer5.safetensors");
    let stored = sandbox.load("input.safetensors");
    let padded = |name: &'static str, is_left: bool| {
        let mut values = Vec::new();
        for length in lengths {
            for head in stored[name].values.chunks(TOKENS * FEATURES) {
                let (real, filler) =
                    (&head[..length * FEATURES], vec![3.0; (PADDED - length) * FEATURES]);
                values.extend(if is_left { [&filler[..], real] } else { [real, &filler] }.concat());
            }
        }
        (name, Tensor::f32(&[2, HEADS, PADDED, FEATURES], values))
    };
    let by_key = |dtype, hidden, visible| {
        let row = |length| [vec![hidden; PADDED - length], vec![visible; length]].concat();
        Tensor::new(dtype, &[2, 1, 1, PADDED], lengths.map(row).concat())
    };
    let [q, k] = ["q", "k"].map(|name| padded(name, true));
    sandbox
        .save("left.safetensors", &[q.clone(), k.clone(), ("mask", by_key(Dtype::BOOL, 0.0, 1.0))]);
    sandbox.save("bias.safetensors", &[q, k, ("bias", by_key(Dtype::F32, -1e9, 0.0))]);
    let [q, k] = ["q", "k"].map(|name| padded(name, false));
    let lengths = Tensor::new(Dtype::I64, &[2], lengths.map(|length| length as f64));
    sandbox.save(
        "right.safetensors",
        &[q, k, ("key_lengths", lengths.clone()), ("query_lengths", lengths)],
    );
    sandbox
}

#[test]
fn left_padded_gpt2_keeps_the_sink_that_pytorch_found() {
    let sandbox = padded_gpt2([TOKENS; 2]);
    let sink = sandbox.load("input.safetensors")["key_mass"].values[TOKENS] / TOKENS as f64;
    let printed = sandbox.on_cpu(1, "run left.safetensors --causal --stats prefix_mass");
    assert_near(printed.number("1", 0), sink, 1e-4);
    let printed = sandbox.on_cpu(1, "report left.safetensors --causal");
    let strongest = format!(" 1. layer 0, head 1: {sink:.3} on key 0");
    assert_mentions(&printed.stdout, &[&strongest, "12 of 12", "mask: causal, with `mask`"]);
}

#[test]
fn the_table_and_the_rows_that_miss_a_target_are_the_same() {
    let sandbox = padded_gpt2([TOKENS, 50]);
    let stats = "--stats entropy,argmax,key_mass,visible_queries,head_summary,width_by_position";
    // The first two rows of a head see too few keys for 1 nat.
    for (flags, phrase) in
        [(stats, "covers 178 queries"), ("--target-entropy 1", "48 of 2136 rows")]
    {
        let [right, left, bias] = ["right", "left", "bias"]
            .map(|side| sandbox.on_cpu(1, &format!("run {side}.safetensors --causal {flags}")));
        for found in [&left, &bias] {
            assert_mentions(&found.stdout, &[phrase]);
            for head in (0..HEADS).map(|head| head.to_string()) {
                for (found, expected) in found.row(&head).into_iter().zip(right.row(&head)) {
                    match (found.parse(), expected.parse()) {
                        (Ok(found), Ok(expected)) => assert_near(found, expected, 2e-4),
                        _ => assert_eq!(found, expected),
                    }
                }
            }
        }
    }
}

#[test]
fn the_report_is_the_same() {
    let sandbox = padded_gpt2([TOKENS, 50]);
    let [right, left, bias] = ["right", "left", "bias"].map(|side| {
        sandbox.on_cpu(1, &format!("report {side}.safetensors --causal"));
        data(&sandbox)["layers"][0]["heads"].take()
    });
    assert_eq!(right.as_array().unwrap().len(), HEADS);
    assert!(left == right && bias == right, "the heads' numbers or pictures differ");
}

#[test]
fn a_sink_shows_through_a_finite_causal_mask() {
    let keys = Vec::from_iter((0..256).map(|key| if key == 200 { 9.0 } else { 0.0 }));
    let bias = (0..256 * 256).map(|at| if at % 256 > at / 256 { -1e9 } else { 0.0 });
    let [q, k] = crate::report::layer(&[&keys]);
    let sandbox = Sandbox::new();
    sandbox.save("in.npz", &[q, k, ("bias", Tensor::f32(&[256, 256], Vec::from_iter(bias)))]);
    assert_mentions(&sandbox.on_cpu(1, "report in.npz").stdout, &["0.973 on key 200"]);
}

#[test]
fn tokens_follow_their_keys_and_only_hidden_cells_are_blank() {
    let [q, k] = crate::report::layer(&[&[0.0, 500.0, 0.0, 0.0]]);
    let mask = ("mask", Tensor::new(Dtype::BOOL, &[4], [0.0, 1.0, 1.0, 1.0]));
    let metadata = [("causal", "true"), ("tokens", r#"["pad", "a", "b", "c"]"#)];
    let sandbox = Sandbox::new();
    sandbox.save_capture("in.safetensors", &[q, k, mask], &metadata);
    let printed = sandbox.on_cpu(1, "report in.safetensors");
    assert_mentions(&printed.stdout, &[r#"1.000 on key 0 "a""#]);
    let page = data(&sandbox);
    assert_eq!(page["tokens"]["0"], "a");
    // 254 is a weight of 1, and 1 is the least: here exp(-500), which underflows.
    let cells = page["layers"][0]["heads"][0]["weights"].as_str().unwrap();
    let expected = [[254, 0, 0, 0], [254, 1, 0, 0], [254, 1, 1, 0], [0; 4]];
    assert_eq!(BASE64_STANDARD.decode(cells).unwrap(), expected.concat());
}
