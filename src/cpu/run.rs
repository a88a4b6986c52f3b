//! One call: a pass over tiles of rows, and then those over chunks of keys that it needs.

use super::call::Call;
use super::forward::attend;
use super::table::Table;
use super::terms::{self, Terms};
use super::tile::Tile;
use super::{columns, entropy, gradients, results, summary};
use crate::spec::Operation;
use crate::{Result, Stats};

/// The results, in the order that every backend gives them.
pub fn run(call: &Call<'_>) -> Result<Vec<Table>> {
    let (problem, wanted) = (call.problem, call.problem.stats());
    let mut tables = results::tables(problem, true, wanted & (wanted.per_row() | Stats::WEIGHTS))?;
    if problem.operation == Operation::RowEntropy {
        entropy::of_given_weights(call, &mut tables);
        return Ok(tables);
    }
    let results = tables.len();
    tables.extend(gradients::tables(problem, ["d_q", "d_scores"])?);
    if problem.has_second_pass() {
        tables.push(Table::floats(terms::NAME, &problem.result_shape(terms::WORDS))?);
    }

    call.tiles().run(&mut tables, |place, parts| {
        let tile = Tile::new(call, place);
        let sums = attend(&tile, call.splits());
        let endings = sums.endings(&tile);
        results::write_rows(&sums, &endings, parts);
        if let Some(weights) = parts.get("weights") {
            results::write_weights(&tile, &endings, weights);
        }
        if parts.get(terms::NAME).is_some() {
            let terms = match problem.backward {
                Some(_) => gradients::of_rows(&tile, place, &sums, &endings, parts),
                None => endings.iter().map(Terms::of_weights).collect(),
            };
            let part = parts.get(terms::NAME).expect("just seen");
            terms
                .iter()
                .enumerate()
                .for_each(|(row, terms)| part.write(row, bytemuck::cast_slice(&[*terms])));
        }
    });

    let terms = tables.pop_if(|table| table.name == terms::NAME);
    let terms: &[Terms] =
        terms.as_ref().map_or(&[], |table| bytemuck::cast_slice(table.as_floats()));
    let of_rows = tables.split_off(results);
    tables.extend(columns::key_statistics(call, terms)?);
    let summaries = summary::summarise(call, &tables)?;
    tables.extend(summaries.into_iter().chain(of_rows));
    tables.extend(gradients::of_keys(call, terms)?);
    tables.extend(gradients::of_broadcasts(problem, terms)?);
    Ok(tables)
}
