//! The statistics that do not have one value a row, in files and in tables.

use crate::sandbox::Sandbox;
use crate::tensors::{Tensor, assert_near};
use safetensors::Dtype;

const STATS: &str = "--stats visible_keys,key_mass,visible_queries,head_summary,width_by_position";

#[test]
fn even_causal_attention_has_its_counts_masses_and_widths() {
    let sandbox = Sandbox::with_qkv(&[]);
    let printed = sandbox.on_gpu(&format!("run qkv.safetensors --causal {STATS} --out out.npz"));
    let results = sandbox.load("out.npz");
    results["visible_keys"].assert_is(&[3], &[1.0, 2.0, 3.0], 0.0);
    results["visible_queries"].assert_is(&[3], &[3.0, 2.0, 1.0], 0.0);
    results["key_mass"].assert_is(&[3], &[11.0 / 6.0, 5.0 / 6.0, 1.0 / 3.0], 3e-5);
    results["width_by_position"].assert_is(&[1, 3], &[1.0, 2.0, 3.0], 1e-4);
    let summary = [3.0, 6f64.ln() / 3.0, 0.0, 1.0, 2.0, 0.0, 0.0, 11.0 / 18.0];
    results["head_summary"].assert_is(&[1, 8], &summary, 1e-4);

    // From mean visible_keys to the last width, before the largest `out`.
    assert_eq!(printed.row("0")[6..12], ["2.0000", "0", "0.6111", "2.0000", "1.0000", "3.0000"]);
}

#[test]
fn the_table_leaves_padding_out() {
    let sandbox = Sandbox::new();
    let scores = Tensor::f32(&[2, 1, 3, 2], [0.0, 3f64.ln()].repeat(6));
    let lengths = Tensor::new(Dtype::I64, &[2], [2.0, 1.0]);
    sandbox.save("in.npz", &[("scores", scores), ("query_lengths", lengths)]);
    let printed =
        sandbox.on_gpu("softmax in.npz --stats key_mass,visible_queries,width_by_position");
    // The width of weights 1/4 and 3/4 is 4 / 3^(3/4).
    assert_eq!(printed.row("0")[4..8], ["1", "0.7500", "1.5000", "1.7548"]);
}

#[test]
fn a_typed_row_shows_them_key_by_key() {
    let printed = Sandbox::new().on_gpu(&format!("softmax --values 0,0,-inf {STATS}"));
    assert_eq!(printed.row("key"), ["score", "weight", "key_mass", "visible_queries"]);
    assert_eq!(printed.row("1")[1..4], ["0.5000", "0.5000", "1"]);
    assert_eq!(printed.row("2")[1..], ["0.0000", "0.0000", "0"]);
    assert_eq!(printed.row("visible_keys"), ["2"]);
    assert_near(printed.number("entropy_share", 0), 1.0, 1e-4);
    assert_near(printed.number("width_by_position", 0), 2.0, 1e-4);
}
