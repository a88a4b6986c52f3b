//! Cuts a call's per-key results into those of each head of each sequence.

use super::viewers::Viewers;
use crate::error::{Error, Result};
use crate::spec::Output;
use ndarray::{ArrayView1, ArrayViewD, s};
use std::ops::Range;

pub struct Head {
    pub mass: Vec<f32>,
    pub viewers: Viewers,
}

/// None if there is no head or no key. `key_starts` overrides what the output knows.
pub fn sequences(output: &Output, key_starts: Option<&[usize]>) -> Result<Vec<Vec<Head>>> {
    let (mass, viewers) = (output.key_mass()?, output.visible_queries()?);
    if mass.is_empty() {
        return Ok(Vec::new());
    }
    let mut lengths = mass.shape().iter().rev().copied();
    let (columns, heads) = (lengths.next().unwrap_or(1), lengths.next().unwrap_or(1));
    let visible_keys = output.visible_keys().ok().filter(|keys| keys.ndim() > 0);
    let (mass, viewers) = (lanes(&mass), lanes(&viewers));
    let visible_keys = visible_keys.as_ref().map_or(Vec::new(), lanes);

    // Each sequence's keys, and its queries if they are known.
    let spans: Vec<(Range<usize>, Option<Range<usize>>)> = match (key_starts, &output.left_padding)
    {
        (Some(starts), _) => {
            let fits = starts.is_sorted() && starts.last().is_some_and(|&end| end <= columns);
            if !fits || mass.len() != heads {
                let expected = format!("rising starts within the {columns} keys of a packed call");
                return Err(Error::argument("key_starts", format!("{starts:?}"), expected));
            }
            starts.windows(2).map(|pair| (pair[0]..pair[1], None)).collect()
        }
        (_, Some(spans)) => {
            spans.iter().map(|span| (span.keys.clone(), Some(span.queries.clone()))).collect()
        }
        _ => {
            let is_alike = visible_keys.len() == mass.len();
            let queries = is_alike.then(|| 0..visible_keys[0].len());
            vec![(0..columns, queries); mass.len() / heads]
        }
    };

    let of_sequence =
        |(sequence, (keys, queries)): (usize, (Range<usize>, Option<Range<usize>>))| {
            let head = |head: usize| {
                // Packed sequences share the lanes of a single one.
                let lane = |lanes: usize| (sequence * heads + head) % lanes;
                let mass = mass[lane(mass.len())].slice(s![keys.clone()]).to_vec();
                let rows = match queries.clone().filter(|_| !visible_keys.is_empty()) {
                    Some(queries) => {
                        let own = visible_keys[lane(visible_keys.len())].slice(s![queries]);
                        own.iter().filter(|&&keys| keys != 0.0).count()
                    }
                    // A row that sees a key gives out a weight of 1, less what a sink logit takes.
                    None => mass.iter().fold(0.5, |sum, &x| sum + f64::from(x)) as usize,
                };
                let viewers =
                    Viewers::new(viewers[lane(viewers.len())].slice(s![keys.clone()]), rows);
                Head { mass, viewers }
            };
            (0..heads).map(head).collect()
        };
    Ok(spans.into_iter().enumerate().map(of_sequence).collect())
}

fn lanes<'a>(array: &'a ArrayViewD<'_, f32>) -> Vec<ArrayView1<'a, f32>> {
    array.rows().into_iter().collect()
}
