//! NaN and infinity: harmless in what is hidden, and never hidden in what is seen.

use super::{edit, neutral_options, with_neutral_tensors};
use crate::support::Owned;
use crate::support::gradients::with_gradients;
use crate::support::inputs::Shape;
use crate::support::runs::run_everywhere;
use attnscope::ndarray::Dimension;
use attnscope::{Expected, Mask};

const QUERIES: usize = 70;
const KEYS: usize = 131;

/// Attention and the softmax, in two heads, with a sink that takes some weight.
fn two_heads(kv_heads: usize) -> [Owned; 2] {
    let shape = Shape::new(QUERIES, KEYS).heads(2, kv_heads);
    [shape.qkv(), shape.scores()]
        .map(|main| with_gradients(with_neutral_tensors(shape, main).sink(vec![0.5f32, -1.0])))
}

/// A way to leave some queries with no key, and some keys with no query.
struct Hiding {
    mask: Mask,
    add: fn(&Hiding, Owned) -> Owned,
    is_empty: fn(usize) -> bool,
    is_hidden: fn(usize) -> bool,
}

impl Hiding {
    /// Whether an element of an input, or of its gradient, belongs to such a query or key.
    fn covers(&self, name: &str, at: &[usize]) -> bool {
        match name.trim_start_matches("d_") {
            "q" | "out" | "entropy" | "lse" | "temperature" => (self.is_empty)(at[2]),
            "k" | "v" => (self.is_hidden)(at[2]),
            "scores" | "weights" | "mask" => (self.is_empty)(at[2]) || (self.is_hidden)(at[3]),
            "bias" => (self.is_empty)(at[1]) || (self.is_hidden)(at[2]),
            other => panic!("`{other}` has no queries or keys"),
        }
    }

    fn filled(&self, mut inputs: Owned, names: &[&str], value: f32) -> Owned {
        for name in names {
            edit(&mut inputs, name, |all| {
                let covered =
                    all.indexed_iter_mut().filter(|(at, _)| self.covers(name, at.slice()));
                covered.for_each(|(_, x)| *x = value);
            });
        }
        inputs
    }
}

fn ways_to_hide() -> [Hiding; 5] {
    let scattered = |add| Hiding {
        mask: Mask::none(),
        add,
        is_empty: |query| [0, 33, 64].contains(&query),
        is_hidden: |key| [0, 31, 130].contains(&key) || (64..128).contains(&key),
    };
    [
        scattered(|hiding, inputs| hiding.filled(inputs, &["mask"], 0.0)),
        scattered(|hiding, inputs| hiding.filled(inputs, &["bias"], -1e38)),
        Hiding {
            mask: Mask::none(),
            add: |_, inputs| inputs.query_lengths(vec![33]).key_lengths(vec![66]),
            is_empty: |query| query >= 33,
            is_hidden: |key| key >= 66,
        },
        Hiding {
            mask: Mask::causal().query_offset(-5),
            add: |_, inputs| inputs,
            is_empty: |query| query < 5,
            is_hidden: |key| key >= QUERIES - 5,
        },
        Hiding {
            mask: Mask::none().window(10).query_offset(100),
            add: |_, inputs| inputs,
            is_empty: |query| query >= 40,
            is_hidden: |key| key <= 90,
        },
    ]
}

#[test]
fn hidden_keys_padding_and_empty_rows_get_exactly_zero_whatever_they_hold() {
    let holders = ["q", "k", "v", "scores", "d_out", "d_weights", "d_entropy", "d_lse"];
    for hiding in ways_to_hide() {
        let attn = neutral_options().mask(hiding.mask);
        for inputs in two_heads(1) {
            let clean = hiding.filled((hiding.add)(&hiding, inputs), &holders, 0.0);
            let expected = Expected::strict(&attn, &clean).unwrap();
            for poison in [f32::NAN, f32::INFINITY] {
                let runs = run_everywhere(&attn, &hiding.filled(clean.clone(), &holders, poison));
                runs.pass(&expected);
                for (label, output) in &runs.0 {
                    let gradients = ["d_q", "d_k", "d_v", "d_scores", "d_temperature"];
                    for (name, found) in output.iter().filter(|(name, _)| gradients.contains(name))
                    {
                        for (at, &x) in found.to_f32().indexed_iter() {
                            let is_right = x == 0.0 || !hiding.covers(name, at.slice());
                            assert!(is_right, "`{name}` of {label}: {x} at {at:?}");
                        }
                    }
                }
            }
        }
    }
}

/// Query `i` sees keys `i - 2` to `i`. Each bad value is in the first head, at the edge of a tile.
#[test]
fn a_bad_row_is_nan_and_spoils_only_what_it_touches() {
    const AT: usize = 63;
    let attn = neutral_options().mask(Mask::causal().query_offset(0).window(3));
    let sees = |query: usize, key: usize| key <= query && query < key + 3;
    let (nan, either) = (&[f32::NAN][..], &[f32::NAN, f32::NEG_INFINITY][..]);
    for clean in two_heads(2) {
        let exact = Expected::strict(&attn, &clean).unwrap();
        for (name, at, poisons, bad_rows) in [
            ("q", &[0, 0, AT, 3][..], nan, AT..=AT),
            ("k", &[0, 0, AT, 3], nan, AT..=AT + 2),
            ("v", &[0, 0, AT, 3], either, AT..=AT + 2),
            ("scores", &[0, 0, AT, AT], nan, AT..=AT),
            ("bias", &[0, AT, AT], nan, AT..=AT),
            ("d_out", &[0, 0, AT, 3], either, AT..=AT),
            ("d_weights", &[0, 0, AT, AT], either, AT..=AT),
            ("d_entropy", &[0, 0, AT], either, AT..=AT),
            ("d_lse", &[0, 0, AT], either, AT..=AT),
        ] {
            let is_spoilt = |gradient: &str, at: &[usize]| match gradient {
                "d_sink" => at[0] == 0,
                _ if at[1] != 0 => false,
                "d_k" | "d_v" => bad_rows.clone().any(|query| sees(query, at[2])),
                "d_scores" => bad_rows.contains(&at[2]) && sees(at[2], at[3]),
                _ => bad_rows.contains(&at[2]),
            };
            for &poison in poisons.iter().filter(|_| clean.get(name).is_some()) {
                let mut inputs = clean.clone();
                edit(&mut inputs, name, |values| values[at] = poison);
                let mut runs = run_everywhere(&attn, &inputs);
                for (label, _) in &mut runs.0 {
                    *label = format!("{poison} in `{name}`, {label}");
                }
                for gradient in ["d_q", "d_k", "d_v", "d_scores", "d_sink", "d_temperature"] {
                    let Some(exact) = exact.get(gradient) else { continue };
                    runs.each_is(gradient, |at| match is_spoilt(gradient, at) {
                        true => f64::NAN,
                        false => exact[at],
                    });
                }
            }
        }
    }
}

#[test]
fn a_scale_over_a_temperature_may_overflow_where_no_logit_does() {
    let inputs = attnscope::Inputs::from_scores(vec![0.0f32, -0.25]).d_weights(vec![1.0f32, 2.0]);
    let attn = attnscope::Attention::new().scale(8.0).temperature(1.2e-38);
    run_everywhere(&attn, &inputs).all_are("d_scores", 0.0);
}
