//! The names that other libraries give to attention's inputs.

use crate::front_end::Options;

/// Each input, and the other names that mean the same.
const ALIASES: [(&str, &[&str]); 7] = [
    ("q", &["query", "queries", "query_states"]),
    ("k", &["key", "keys", "key_states"]),
    ("v", &["value", "values", "value_states"]),
    ("bias", &["attn_bias", "attention_bias", "position_bias"]),
    ("alibi", &["alibi_slopes"]),
    ("sink", &["sinks", "s_aux", "learnable_sink"]),
    ("d_out", &["dout", "grad_out", "grad_output"]),
];
/// Masks that have nothing to do with attention have these in their names.
const OTHER_MASKS: [&str; 5] = ["loss", "label", "special_tokens", "mask_token", "masked_lm"];

/// The library's name for a tensor. Every attention mask is `mask` until it has been read.
pub fn standard_name(written: &str) -> String {
    let name = written.to_ascii_lowercase();
    let is_mask = name.ends_with("mask") || name.ends_with("masks");
    if is_mask && !OTHER_MASKS.iter().any(|word| name.contains(word)) {
        return "mask".into();
    }
    let known = ALIASES.iter().find(|(_, aliases)| aliases.contains(&name.as_str()));
    known.map_or(name, |&(standard, _)| standard.into())
}

/// What to do about a tensor that is not read, if it says how to attend and no flag says so too.
pub fn advice_on(name: &str, options: &Options) -> Option<String> {
    let flag = |flag, is_given: bool| (!is_given).then(|| format!("Give its value as {flag}"));
    match name {
        "causal" | "is_causal" => {
            options.lookahead().is_none().then(|| "Give --causal if it is true".into())
        }
        "scale" | "scaling" | "softmax_scale" | "sm_scale" => {
            flag("--scale", options.scale.is_some())
        }
        "softcap" | "logit_softcap" => flag("--softcap", options.softcap.is_some()),
        "window" | "window_size" | "sliding_window" => {
            flag("--window, which counts the query's own key", options.window.is_some())
        }
        "query_offset" => flag("--query-offset", options.query_offset.is_some()),
        "lookahead" => flag("--lookahead", options.lookahead().is_some()),
        "keep_first" => flag("--keep-first", options.keep_first.is_some()),
        "alibi_bias" | "rel_pos_bias" | "relative_position_bias" | "pos_bias" => {
            Some("Name it `bias` if it is added to the scores as it is".into())
        }
        _ if name.starts_with("cu_seqlens") => {
            Some("Name the starts of packed sequences `query_starts` and `key_starts`".into())
        }
        "block_table" | "block_tables" => {
            Some("Name it `page_table` if `k` and `v` are pools of pages".into())
        }
        _ if name.contains("mask") && !OTHER_MASKS.iter().any(|word| name.contains(word)) => Some(
            "Name it `mask` if true means visible, or `bias` if it is added to the scores".into(),
        ),
        _ if is_a_length(name) => {
            Some("Name it `key_lengths` or `query_lengths`, or save it as both".into())
        }
        _ => None,
    }
}

/// Not `seq_len` or `max_length`, which only repeat a shape.
fn is_a_length(name: &str) -> bool {
    let is_single = name.ends_with("_len") || name.ends_with("_length");
    name.contains("seqlens")
        || name.ends_with("_lens")
        || name.ends_with("lengths")
        || (is_single && name.starts_with(['k', 'q']))
}
