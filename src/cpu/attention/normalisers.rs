//! The table in which the pass over tiles leaves each row's [`Normaliser`] for the per-key pass.

use super::row_state::{FinishedRow, Normaliser};
use crate::cpu::memory::Table;
use crate::cpu::tiling::Parts;
use crate::error::Result;
use crate::spec::Problem;

const NAME: &str = "normalisers";

pub fn table(problem: &Problem) -> Result<Table> {
    Table::of_each_row::<Normaliser>(NAME, problem)
}

/// Does nothing if the task has no part of such a table.
pub fn write(finished: &[FinishedRow], parts: &mut Parts<'_>) {
    if let Some(part) = parts.get(NAME) {
        part.write_each(finished.iter().map(FinishedRow::normaliser));
    }
}

/// Removes it, if it is the last of the tables.
pub fn take(tables: &mut Vec<Table>) -> Option<Table> {
    tables.pop_if(|table| table.name == NAME)
}
