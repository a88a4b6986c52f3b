//! Holds the results of a step to those of the plain lists.

use super::list::{List, Row};
use super::policy::{GROUP, KV_HEADS, Policy};
use super::step::{HEADS, PREFIX, SINKS, Step};
use crate::support::runs::assert_close;
use attnscope::Output;
use attnscope::ndarray::{Array3, Array4, ArrayD, Axis};

pub fn check(label: &str, output: &Output, policy: &Policy, step: &Step, lists: &[List]) {
    let (batch, _, queries, features) = step.q.dim();
    let has_masks = step.mask_and_bias.is_some();
    let rows = Array3::from_shape_fn((batch, HEADS, queries), |(batch, head, row)| {
        let owner = step.arrivals.iter().find(|arrival| {
            arrival.batch == batch
                && (arrival.first_row..arrival.first_row + arrival.rows).contains(&row)
        });
        match owner {
            Some(arrival) => {
                lists[arrival.sequence].attend(policy, step, arrival, head, row - arrival.first_row)
            }
            None => {
                Row { sink_mass: f64::from(has_masks && SINKS[head].is_finite()), ..Row::default() }
            }
        }
    });
    let compare = |name: &str, mut exact: ArrayD<f64>, bound: f64| {
        if step.is_packed {
            exact = exact.remove_axis(Axis(0));
        }
        assert_close(&format!("`{name}` of {label}"), &output.get(name).unwrap(), &exact, bound);
    };
    let out =
        Array4::from_shape_fn((batch, HEADS, queries, features), |(batch, head, row, feature)| {
            rows[[batch, head, row]].out.get(feature).copied().unwrap_or(0.0)
        });
    compare("visible_keys", rows.map(|row| row.weights.len() as f64).into_dyn(), 0.0);
    compare("out", out.into_dyn(), 1e-5);
    compare(
        "argmax",
        rows.map(|row| row.argmax.map_or(-1.0, |place| place as f64)).into_dyn(),
        0.0,
    );
    compare("entropy", rows.map(entropy).into_dyn(), 3e-5);
    compare("sink_mass", rows.map(|row| row.sink_mass).into_dyn(), 3e-5);
    compare(
        "prefix_mass",
        rows.map(|row| mean(row, |place| f64::from(place < PREFIX))).into_dyn(),
        3e-5,
    );
    if policy.window.is_some() {
        let distance = |row: &Row| mean(row, |place| row.place.abs_diff(place) as f64);
        compare("mean_distance", rows.map(distance).into_dyn(), 3e-5);
    }
    if has_masks {
        check_per_key(label, output, policy, step, lists, &rows);
        check_summaries(label, output, &rows);
    }
}

fn mean(row: &Row, of_place: impl Fn(usize) -> f64) -> f64 {
    row.weights.iter().map(|&(place, weight)| weight * of_place(place)).sum()
}

fn entropy(row: &Row) -> f64 {
    let weights = row.weights.iter().map(|&(_, weight)| weight).chain([row.sink_mass]);
    weights.filter(|&p| p > 0.0).map(|p| -p * p.ln()).sum()
}

fn check_per_key(
    label: &str,
    output: &Output,
    policy: &Policy,
    step: &Step,
    lists: &[List],
    rows: &Array3<Row>,
) {
    // A cache on a device has a row for each sequence that it can hold.
    let &[sequences, _, columns] = output.get("key_tokens").unwrap().shape() else {
        panic!("`key_tokens` of {label} is not of rank 3");
    };
    let mut places = Array3::from_elem((sequences, KV_HEADS, columns), -1.0);
    let mut mass = Array3::zeros((sequences, HEADS, columns));
    let mut viewers = mass.clone();
    for (index, arrival) in step.arrivals.iter().enumerate() {
        for head in 0..HEADS {
            let own = lists[arrival.sequence].columns(policy, head / GROUP, arrival.tokens.len());
            assert!(own.len() <= columns, "{label}: {columns} columns for {own:?}");
            for (column, &place) in own.iter().enumerate() {
                places[[index, head / GROUP, column]] = place as f64;
                let queries = arrival.first_row..arrival.first_row + arrival.rows;
                let seen = queries.flat_map(|row| &rows[[arrival.batch, head, row]].weights);
                for (_, weight) in seen.filter(|seen| seen.0 == place) {
                    mass[[index, head, column]] += weight;
                    viewers[[index, head, column]] += 1.0;
                }
            }
        }
    }
    for (name, exact, bound) in
        [("key_tokens", places, 0.0), ("visible_queries", viewers, 0.0), ("key_mass", mass, 3e-5)]
    {
        let found = output.get(name).unwrap();
        assert_eq!(found.shape(), exact.shape(), "`{name}` of {label}");
        if columns > 0 {
            assert_close(&format!("`{name}` of {label}"), &found, &exact.into_dyn(), bound);
        }
    }
}

fn check_summaries(label: &str, output: &Output, rows: &Array3<Row>) {
    for (summary, rows) in output.head_summaries().unwrap().iter().zip(rows.axis_iter(Axis(1))) {
        let entropies: Vec<_> =
            rows.iter().filter(|row| !row.weights.is_empty()).map(entropy).collect();
        let mean = entropies.iter().sum::<f64>() / entropies.len().max(1) as f64;
        let is_close = (f64::from(summary.mean_entropy) - mean).abs() <= 3e-5 * mean.max(1.0);
        assert!(summary.queries == entropies.len() && is_close, "{label}: {summary:?}, not {mean}");
    }
}
