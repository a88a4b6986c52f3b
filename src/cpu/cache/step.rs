//! One step. Each part of its chunk is appended, and then attends to its sequences' pages.

use super::newcomers::Newcomers;
use super::sharing::Shared;
use super::tiles::Tiles;
use super::{Cache, per_key};
use crate::cpu::attention::{Normaliser, normalisers, results, summary};
use crate::cpu::memory::Table;
use crate::cpu::tiling::{Call, Grid, Span, splits_among};
use crate::error::Result;
use crate::paging::Change;
use crate::spec::{Arrival, DType, Inputs, Layout, Problem, Request, Stats, Step};
use std::slice;

/// A step's results, and what its passes hand to each other.
struct Tables {
    /// `out`, the per-row statistics and the top keys, and then the normalisers if `per_key` has any table.
    per_row: Vec<Table>,
    per_key: Vec<Table>,
    columns: usize,
    key_tokens: Option<Table>,
    summaries: Vec<Table>,
}

impl Cache {
    /// The results, in the order that every backend gives them.
    pub(super) fn step(&mut self, request: &Request<'_>, step: &Step) -> Result<Vec<Table>> {
        // The columns of a cache's mask and bias are not those of a plain call's.
        let unmasked = Request {
            problem: self.config.for_stored(&request.problem),
            inputs: Inputs { mask: None, bias: None, ..request.view().inputs },
        };
        let call = &Call::new(self.level.arithmetic(), &unmasked);
        let evicts_by_weight = self.config.keep_heavy.is_some() && step.chunk.appends;

        // Nothing fails once these have their memory, so an error leaves the cache as it was.
        let mut tables = self.tables(call.problem, step, evicts_by_weight)?;
        self.reserve_for(&Change::of_step(step, &self.config))?;

        let mut parts = step.chunk.parts(&self.config);
        // A chunk with no rows still lists its keys.
        if parts.is_empty() {
            parts.push(0..0);
        }
        for part in parts {
            let newcomers = |arrival: &Arrival| {
                let extent = self.table.extent(arrival.sequence);
                Newcomers::new(&self.config, (step, &request.inputs), arrival, &part, extent)
            };
            let (all, tokens) =
                (Vec::from_iter(step.arrivals.iter().map(newcomers)), step.tokens_in(&part));
            let copies = self.table.begin_part(&tokens);
            copies.iter().for_each(|copy| self.pool.copy_page(copy));
            self.append(call, &all);

            let stores = self.pool.stores();
            tables.fill(&Tiles::new(self, call, &all, &stores, request));
            if evicts_by_weight {
                self.keep_heaviest(&all, &tables.per_key[0], call.problem.heads);
            }
            self.table.end_part(&tokens, &copies, step.chunk.appends);
        }
        Ok(tables.finish(call, step))
    }

    fn tables(&self, problem: &Problem, step: &Step, evicts_by_weight: bool) -> Result<Tables> {
        let (wanted, columns) = (problem.stats(), self.table.key_columns(step));
        let of_keys = |name, dtype, heads| {
            Table::zeros(name, Layout::new(dtype, &step.per_key_shape(heads, columns)))
        };
        let mut per_key = wanted.per_key();
        let key_tokens =
            (!per_key.is_empty()).then(|| of_keys("key_tokens", DType::I32, problem.kv_heads));
        if evicts_by_weight {
            per_key |= Stats::KEY_MASS;
        }
        let mut per_row = results::tables(problem, true, wanted.per_row() | (wanted & Stats::TOP))?;
        if !per_key.is_empty() {
            per_row.push(normalisers::table(problem)?);
        }
        let per_key = per_key.names().map(|name| of_keys(name, DType::F32, problem.heads));
        Ok(Tables {
            per_row,
            per_key: per_key.collect::<Result<_>>()?,
            columns,
            key_tokens: key_tokens.transpose()?,
            summaries: summary::tables(problem)?,
        })
    }
}

impl Tables {
    /// With one part's results.
    fn fill(&mut self, tiles: &Tiles<'_>) {
        let (call, shared) = (tiles.call, Shared::attend(tiles));
        let spans = tiles.all.iter().enumerate().map(|(index, own)| own.span(index));
        let work = call.work_over(tiles.all.iter().map(|own| own.keys()).max().unwrap_or(0));
        let grid = Grid { spans: Some(spans.collect()), work, ..call.tiles() };
        let splits = splits_among(grid.tasks());
        grid.run(&mut self.per_row, |region, parts| {
            let (sequence, rows) = (region.sequence, tiles.rows(region));
            let keys = tiles.all[sequence].keys();
            let own_keys = shared.end(sequence).min(keys)..keys;
            let mut total = tiles.attend(slice::from_ref(region), own_keys, splits);
            shared.merge_into(
                &mut total,
                sequence,
                region.heads.start / call.problem.group(),
                &rows,
            );
            let finished = total.finish(&rows);
            results::write_rows(&total, &finished, parts);
            total.top.write(&finished, &rows, parts);
            normalisers::write(&finished, parts);
        });
        if !self.per_key.is_empty() {
            let all_rows: &[Normaliser] = self.per_row.last().expect("the normalisers").rows();
            per_key::compute(tiles, all_rows, self.columns, &mut self.per_key);
        }
        if let Some(table) = &mut self.key_tokens {
            per_key::write_key_tokens(tiles, self.columns, table);
        }
    }

    fn finish(self, call: &Call<'_>, step: &Step) -> Vec<Table> {
        let Self { per_row: mut tables, per_key, key_tokens, mut summaries, .. } = self;
        normalisers::take(&mut tables);
        // `out` comes first, and is 0 already.
        Grid { spans: Some(padding_of(step)), ..call.tiles() }
            .run(&mut tables[1..], |region, parts| results::write_padding(call, region, parts));
        summary::summarise(call, &tables, &mut summaries);
        let is_wanted = |table: &Table| call.problem.stats().names().any(|name| name == table.name);
        let top =
            tables.split_off(tables.len() - (call.problem.stats() & Stats::TOP).iter().count());
        tables.extend(per_key.into_iter().filter(is_wanted).chain(key_tokens).chain(summaries));
        tables.extend(top);
        tables
    }
}

/// The rows that belong to no sequence.
fn padding_of(step: &Step) -> Vec<Span> {
    let after = |batch, end| Span { sequence: batch, batch, rows: end..step.chunk.problem.queries };
    if step.is_packed {
        return vec![after(0, step.arrivals.last().map_or(0, |last| last.rows.end))];
    }
    step.arrivals.iter().map(|arrival| after(arrival.batch, arrival.rows.end)).collect()
}
