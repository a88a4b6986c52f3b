//! Which models load, and which are refused.

use crate::tiny::Tiny;
use safetensors::Dtype;
use serde_json::json;

const SCORE: &str = "score expected.json --policy dense --compare expected.json --tolerance 1e-4";

#[test]
fn each_kind_of_model_matches_transformers() {
    for (name, dtype, shards) in [
        ("tied", Dtype::F32, 1),
        ("llama3", Dtype::BF16, 3),
        ("linear", Dtype::F16, 1),
        ("yarn", Dtype::F32, 1),
        ("mistral", Dtype::BF16, 1),
        ("qwen2", Dtype::F16, 2),
    ] {
        assert!(Tiny::stored(name, dtype, shards).run(SCORE).contains("within 1e-4"), "{name}");
    }
}

#[test]
fn a_config_that_cannot_run_is_refused_with_the_reason() {
    let tiny = Tiny::new("tied");
    for (field, value, reason) in [
        ("model_type", json!("gpt2"), "model_type is \"gpt2\""),
        ("hidden_act", json!("gelu"), "hidden_act is \"gelu\""),
        ("quantization_config", json!({}), "quantized"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("rope_scaling", json!({ "type": "dynamic" }), "rope_type is \"dynamic\""),
        ("rope_scaling", json!({ "type": "yarn", "factor": 2 }), "needs original_max_position"),
        ("rope_scaling", json!({ "type": "linear", "factor": -2 }), "factor -2"),
        ("rope_scaling", json!({ "rope_type": "linear" }), "needs a factor"),
        ("num_attention_heads", json!(0), "num_attention_heads is 0"),
        ("num_key_value_heads", json!(3), "4 heads cannot share 3"),
        ("intermediate_size", json!(41), "has shape [40, 24], but config.json implies [41, 24]"),
        ("num_hidden_layers", json!(3), "have no model.layers.2."),
        ("num_hidden_layers", json!(1), "have model.layers.1."),
        ("tie_word_embeddings", json!(false), "have no lm_head.weight"),
    ] {
        tiny.configure(field, value);
        tiny.refuses(SCORE, reason);
    }
    for policy in ["2+7", "2+3h+4"] {
        let arguments = format!("score expected.json --policy {policy}");
        Tiny::new("mistral").refuses(&arguments, "own sliding window of 8");
    }
}

#[test]
fn missing_and_broken_files_are_named() {
    Tiny::stored("tied", Dtype::I32, 1).refuses(SCORE, "is I32: expected F32");
    let tiny = Tiny::new("tied");
    tiny.refuses("score expected.json --model ./absent", "neither a folder nor a Hub name");
    tiny.refuses("score expected.json --model nobody/nothing", "nobody/nothing");
    tiny.write("model/model.safetensors", "cut short");
    tiny.refuses(SCORE, "cannot load");
    std::fs::remove_file(tiny.path("model/model.safetensors")).unwrap();
    tiny.refuses(SCORE, "has no model.safetensors");
    tiny.write("model/model.safetensors.index.json", json!({ "weight_map": { "a": "../a" } }));
    tiny.refuses(SCORE, "not the name of a file beside config.json");
}

#[cfg(feature = "hub")]
#[test]
fn a_name_is_found_in_the_hub_cache() {
    let tiny = Tiny::stored("tied", Dtype::F32, 2);
    let (repository, commit) = ("hub/models--someone--tiny", "a".repeat(40));
    for folder in ["refs", "snapshots"] {
        std::fs::create_dir_all(tiny.path(repository).join(folder)).unwrap();
    }
    tiny.write(&format!("{repository}/refs/main"), &commit);
    std::fs::rename(tiny.path("model"), tiny.path(repository).join("snapshots").join(commit))
        .unwrap();
    assert!(tiny.run(&format!("{SCORE} --model someone/tiny")).contains("within 1e-4"));
}
