//! Which keys the positional rules show, against ranges worked out by hand. With equal scores the
//! entropy counts the keys that a row sees, so one key too many shows.

use crate::scenario::Scenario;
use attnscope::{Attention, Mask};
use std::ops::Range;

const QUERIES: usize = 140;
const KEYS: usize = 600;
/// The position of query 0 unless a test sets it.
const OFFSET: i64 = (KEYS - QUERIES) as i64;

/// Row `i` sees the first `kept` keys and those in `band(i)`.
#[track_caller]
fn assert_sees(scenario: Scenario, mask: Mask, kept: i64, band: impl Fn(i64) -> Range<i64>) {
    let seen_by = |row: usize| -> Vec<usize> {
        let band = band(row as i64);
        (0..KEYS).filter(|&key| (key as i64) < kept || band.contains(&(key as i64))).collect()
    };
    let seen: Vec<_> = (0..QUERIES).map(seen_by).collect();
    let count = |row: usize| seen[row].len().max(1) as f64;
    let sum = |row: usize| seen[row].iter().map(|key| key + 1).sum::<usize>() as f64;
    scenario
        .run(&Attention::new().mask(mask))
        .each_is("out", |at| sum(at[0]) / count(at[0]))
        .each_is("entropy", |at| count(at[0]).ln())
        .each_is("argmax", |at| seen[at[0]].first().map_or(-1.0, |&key| key as f64))
        .each_is("weights", |at| {
            f64::from(seen[at[0]].binary_search(&at[1]).is_ok()) / count(at[0])
        });
}

fn counting() -> Scenario {
    Scenario::counting(QUERIES, KEYS)
}

#[test]
fn causal_shows_keys_up_to_the_position() {
    assert_sees(counting(), Mask::causal(), 0, |i| 0..i + OFFSET + 1);
    assert_sees(counting(), Mask::causal().query_offset(0), 0, |i| 0..i + 1);
}

#[test]
fn a_negative_offset_leaves_the_first_rows_empty() {
    assert_sees(counting(), Mask::causal().query_offset(-130), 0, |i| 0..i - 129);
}

#[test]
fn lookahead_and_window_make_a_band() {
    let band = Mask::none().lookahead(5).window(129);
    assert_sees(counting(), band, 0, |i| i + OFFSET - 128..i + OFFSET + 6);
}

#[test]
fn a_window_alone_hides_no_later_key() {
    assert_sees(counting(), Mask::none().window(1), 0, |i| i + OFFSET..i64::MAX);
}

#[test]
fn keep_first_survives_the_window() {
    for kept in [1, 4, 130] {
        let mask = Mask::causal().window(20).keep_first(kept as usize);
        assert_sees(counting(), mask, kept, |i| i + OFFSET - 19..i + OFFSET + 1);
    }
}

#[test]
fn keep_first_does_not_override_causal() {
    let mask = Mask::causal().window(2).keep_first(200).query_offset(0);
    assert_sees(counting(), mask, 0, |i| 0..i + 1);
}

#[test]
fn counts_past_any_length_do_not_wrap() {
    let widest = Mask::none().lookahead(usize::MAX).window(usize::MAX);
    assert_sees(counting(), widest, 0, |_| 0..i64::MAX);
    assert_sees(counting(), Mask::none().window(1).keep_first(usize::MAX), 0, |_| 0..i64::MAX);
    let farthest = (1 << 30) - 1;
    assert_sees(counting(), widest.query_offset(farthest), 0, |_| 0..i64::MAX);
    assert_sees(counting(), widest.query_offset(-farthest), 0, |_| 0..i64::MAX);
}

#[test]
fn the_default_offset_follows_the_lengths() {
    let short_keys = counting().with(|inputs| inputs.key_lengths(vec![100]));
    assert_sees(short_keys, Mask::causal(), 0, |i| 0..i - 39);
    let short_queries = counting().with(|inputs| inputs.query_lengths(vec![50]));
    assert_sees(short_queries, Mask::causal(), 0, |i| 0..if i < 50 { i + 551 } else { 0 });
}

#[test]
fn the_prefix_may_be_empty_or_longer_than_the_row() {
    for (prefix, mass) in [(0, 0.0), (150, 0.25), (450, 0.75), (601, 1.0), (usize::MAX, 1.0)] {
        let runs = Scenario::new(2, KEYS, 1.0).run(&Attention::new().prefix(prefix));
        runs.all_are("prefix_mass", mass);
    }
}
