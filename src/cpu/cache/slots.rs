//! One sequence's cached keys and values: its kept tokens, and then a ring for its window.

use crate::cpu::memory::Table;
use crate::error::Result;
use crate::spec::{CacheConfig, Layout};
use std::ops::Range;

pub struct Slots {
    /// Keys, rotated by their place in the stream, and values: `[1, kv_heads, slots, features]`.
    pub tables: [Table; 2],
    /// How many tokens have arrived.
    pub tokens: u64,
    kept: u64,
    window: u64,
}

impl Slots {
    pub fn new(config: &CacheConfig) -> Result<Self> {
        let window = config.window.map_or(u64::MAX / 2, |window| window as u64);
        Ok(Self { tables: tables(config, 1, 0)?, tokens: 0, kept: config.kept() as u64, window })
    }

    /// How many tokens are gone once there have been so many.
    pub fn evicted(&self, tokens: u64) -> u64 {
        tokens.saturating_sub(self.kept + self.window)
    }

    /// Doubles until it has room for so many more. What it holds stays as it was.
    pub fn reserve(&mut self, config: &CacheConfig, arrivals: usize) -> Result<()> {
        let (slots, most) = (self.tables[0].shape()[2], self.kept + self.window);
        let needed = most.min(self.tokens + arrivals as u64);
        if needed > slots as u64 {
            let mut grown = tables(config, 1, needed.max(most.min(2 * slots as u64)) as usize)?;
            grown
                .iter_mut()
                .zip(&self.tables)
                .for_each(|(to, from)| copy(from, 0, 0..slots, to, 0));
            self.tables = grown;
        }
        Ok(())
    }

    /// Divides tokens into runs that lie side by side, each with its first slot. None is partly kept.
    pub fn runs(&self, tokens: Range<u64>) -> impl Iterator<Item = (Range<u64>, usize)> + use<> {
        let Self { kept, window, .. } = *self;
        let mut next = tokens.start;
        std::iter::from_fn(move || {
            let slot = next.checked_sub(kept).map_or(next, |later| kept + later % window);
            let run =
                next..tokens.end.min(if next < kept { kept } else { next + kept + window - slot });
            next = run.end;
            (!run.is_empty()).then_some((run, slot as usize))
        })
    }

    /// The runs of tokens from `first` on that it would hold once there have been `tokens`.
    pub fn held(
        &self,
        first: u64,
        tokens: u64,
    ) -> impl Iterator<Item = (Range<u64>, usize)> + use<> {
        let window_start = first.max(self.kept + self.evicted(tokens));
        self.runs(first..tokens.min(self.kept)).chain(self.runs(window_start..tokens))
    }

    /// Takes the first `arrivals` rows of one sequence of `chunk`. It must have room.
    pub fn append(&mut self, chunk: &[Table; 2], batch: usize, arrivals: usize) {
        for (run, slot) in self.held(self.tokens, self.tokens + arrivals as u64) {
            let rows = (run.start - self.tokens) as usize..(run.end - self.tokens) as usize;
            self.tables
                .iter_mut()
                .zip(chunk)
                .for_each(|(to, from)| copy(from, batch, rows.clone(), to, slot));
        }
        self.tokens += arrivals as u64;
    }
}

/// For keys and for values.
pub fn tables(config: &CacheConfig, batch: usize, rows: usize) -> Result<[Table; 2]> {
    let table = |name, features| {
        Table::zeros(name, Layout::new(config.dtype, &[batch, config.kv_heads, rows, features]))
    };
    Ok([table("k", config.head_dim)?, table("v", config.value_dim)?])
}

/// Copies rows of each head of one sequence.
fn copy(from: &Table, batch: usize, rows: Range<usize>, to: &mut Table, first: usize) {
    let (&[_, heads, from_rows, _], to_rows) = (from.shape(), to.shape()[2]) else {
        unreachable!("four axes")
    };
    let row_bytes = to.bytes().len() / (heads * to_rows);
    for head in 0..heads {
        let source = &from.bytes()[((batch * heads + head) * from_rows + rows.start) * row_bytes..]
            [..rows.len() * row_bytes];
        to.bytes_mut()[(head * to_rows + first) * row_bytes..][..source.len()]
            .copy_from_slice(source);
    }
}
