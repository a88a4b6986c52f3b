//! Which pages of a pool each sequence has. The shaders in `shaders/cache/` keep the same books.

use super::Extent;
use crate::error::{Error, Result, try_filled};
use crate::spec::{CacheConfig, Step};

/// Anything that changes what a cache holds.
#[derive(Clone, Debug)]
pub enum Change {
    /// For each part, of which there is at least one, each sequence with the tokens that the part brings to it.
    Step {
        parts: Vec<Vec<(usize, usize)>>,
        appends: bool,
    },
    Fork {
        from: usize,
        to: usize,
    },
    Truncate {
        sequence: usize,
        tokens: u64,
    },
    /// The sequence gives up its pages, and gets new ones for this extent.
    Resume {
        sequence: usize,
        extent: Extent,
    },
}

/// The first `slots` of one page must be copied to another.
#[derive(Clone, Copy, Debug)]
pub struct PageCopy {
    pub from: u32,
    pub to: u32,
    pub slots: usize,
}

#[derive(Clone, Debug, Default)]
struct Sequence {
    extent: Extent,
    pages: Vec<u32>,
}

/// It hands out any number of pages, numbered from 0. [`check`](Self::check) holds it to a capacity.
#[derive(Clone, Debug)]
pub struct PageTable {
    config: CacheConfig,
    sequences: Vec<Sequence>,
    /// How many sequences have each page.
    owners: Vec<u32>,
    free: Vec<u32>,
}

impl Change {
    pub fn of_step(step: &Step, config: &CacheConfig) -> Self {
        let mut parts = step.chunk.parts(config);
        parts.extend(parts.is_empty().then_some(0..0));
        let parts = parts.iter().map(|part| step.tokens_in(part)).collect();
        Self::Step { parts, appends: step.chunk.appends }
    }

    /// The same step, with no more tokens for each sequence than its length, if it has one.
    pub fn without_padding(&self, lengths: &[u32]) -> Self {
        let mut change = self.clone();
        if let Self::Step { parts, .. } = &mut change {
            let mut left = lengths.to_vec();
            for (sequence, tokens) in parts.iter_mut().flatten() {
                let Some(left) = left.get_mut(*sequence) else { continue };
                *tokens = (*left as usize).min(*tokens);
                *left -= *tokens as u32;
            }
        }
        change
    }
}

impl PageTable {
    pub fn new(config: &CacheConfig) -> Result<Self> {
        let sequences = try_filled("batch", config.batch, Sequence::default())?;
        Ok(Self { config: config.clone(), sequences, owners: Vec::new(), free: Vec::new() })
    }

    pub fn extent(&self, sequence: usize) -> Extent {
        self.sequences[sequence].extent
    }

    /// In the order of the sequence's slots.
    pub fn pages_of(&self, sequence: usize) -> &[u32] {
        &self.sequences[sequence].pages
    }

    pub fn pages_in_use(&self) -> usize {
        self.owners.len() - self.free.len()
    }

    /// The tokens that the free pages of a stated capacity could hold, if so many are kept `spare`.
    pub fn free_tokens(&self, spare: usize) -> Option<usize> {
        let free = self.config.capacity_pages()?.saturating_sub(self.pages_in_use() + spare);
        Some(free * self.config.page_size)
    }

    /// How many columns a step's per-key statistics need.
    pub fn key_columns(&self, step: &Step) -> usize {
        let seen = |(sequence, tokens)| self.extent(sequence).held() + tokens;
        let rows = 0..step.chunk.problem.queries;
        let longest = || step.tokens_in(&rows).into_iter().map(seen).max().unwrap_or(0);
        self.config.most_seen(step.most_tokens()).unwrap_or_else(longest)
    }

    /// Fails if the change is impossible, or would not fit the capacity beside `spare` pages.
    pub fn check(&self, change: &Change, spare: usize) -> Result<()> {
        match *change {
            Change::Step { .. } => {}
            Change::Fork { from, to } => {
                [from, to].into_iter().try_for_each(|one| self.config.check_sequence(one))?;
            }
            Change::Truncate { sequence, tokens } => self.check_truncation(sequence, tokens)?,
            Change::Resume { sequence, .. } => self.config.check_sequence(sequence)?,
        }
        let Some(pages) = self.config.capacity_pages() else { return Ok(()) };
        let peak = self.peak(change);
        let needed = if peak > 0 { peak + spare } else { 0 };
        let [needed, allowed] =
            [needed, pages].map(|pages| pages as u64 * self.config.page_size as u64);
        Error::check_limit("the cache's pool, in tokens,", needed, "capacity", allowed)
    }

    fn check_truncation(&self, sequence: usize, tokens: u64) -> Result<()> {
        self.config.check_sequence(sequence)?;
        let (config, extent) = (&self.config, self.extent(sequence));
        let expected = if tokens > extent.tokens {
            format!("at most the {} that sequence {sequence} has had", extent.tokens)
        } else if config.keep_heavy.is_some() && ![0, extent.tokens].contains(&tokens) {
            "0 with `keep_heavy`, whose choices cannot be taken back".into()
        } else if extent.truncated(config, tokens).is_none() {
            let shortest = extent.shortest(config);
            format!(
                "at least {shortest}, since older tokens fell out of the window and its `margin`"
            )
        } else {
            return Ok(());
        };
        Err(Error::argument("tokens", tokens, expected))
    }

    /// The most pages in use while the change is made, or 0 if it takes none.
    pub fn peak(&self, change: &Change) -> usize {
        let during = |table: &Self, part: &[(usize, usize)]| {
            let taken = part.iter().map(|&(sequence, tokens)| table.taken_by(sequence, tokens));
            table.pages_in_use() + taken.sum::<usize>()
        };
        match change {
            Change::Step { parts, .. } if parts.len() == 1 => during(self, &parts[0]),
            Change::Step { parts, appends } => {
                let mut table = self.clone();
                let peaks = parts.iter().map(|part| {
                    let peak = during(&table, part);
                    table.take_part(part, *appends);
                    peak
                });
                peaks.max().unwrap_or(0)
            }
            Change::Fork { .. } if self.config.keep_heavy.is_none() => 0,
            Change::Truncate { .. } => 0,
            Change::Fork { .. } | Change::Resume { .. } => {
                let mut table = self.clone();
                table.apply(change);
                table.pages_in_use()
            }
        }
    }

    /// It takes any change of sequences that exist, since a device's host may only guess their extents.
    pub fn apply(&mut self, change: &Change) {
        match *change {
            Change::Step { ref parts, appends } => {
                parts.iter().for_each(|part| self.take_part(part, appends));
            }
            Change::Fork { from, to } => _ = self.fork(from, to),
            Change::Truncate { sequence, tokens } => {
                let extent = self.extent(sequence);
                let tokens = tokens.min(extent.tokens);
                let anew = || Extent::default().after(&self.config, tokens as usize);
                self.resize(sequence, extent.truncated(&self.config, tokens).unwrap_or_else(anew));
            }
            Change::Resume { sequence, extent } => {
                self.resize(sequence, Extent::default());
                self.resize(sequence, extent);
            }
        }
    }

    /// Gives each sequence pages for so many more tokens. A last page that is shared and partly
    /// filled is replaced by a copy. Extents do not change until [`end_part`](Self::end_part).
    pub fn begin_part(&mut self, part: &[(usize, usize)]) -> Vec<PageCopy> {
        let mut copies = Vec::new();
        for &(sequence, tokens) in part {
            let slots = self.extent(sequence).slots(&self.config);
            if self.copies_last_page(sequence, tokens) {
                let to = self.take_page();
                let last = self.sequences[sequence].pages.last_mut().expect("partly filled");
                let from = std::mem::replace(last, to);
                copies.push(PageCopy { from, to, slots: slots % self.config.page_size });
            }
            self.set_page_count(sequence, (slots + tokens).div_ceil(self.config.page_size));
        }
        copies
    }

    /// Keeps the part's tokens if it `appends`, and frees the pages that are no longer needed.
    pub fn end_part(&mut self, part: &[(usize, usize)], copies: &[PageCopy], appends: bool) {
        copies.iter().for_each(|copy| self.release(copy.from));
        for &(sequence, tokens) in part {
            let (config, before) = (&self.config, self.extent(sequence));
            let after = if appends { before.after(config, tokens) } else { before };
            let passed =
                (after.dropped(config) - before.dropped(config)) as usize / config.page_size;
            let (first, pages) = (config.fixed_pages(), after.pages(config));
            if passed > 0 {
                let dropped =
                    Vec::from_iter(self.sequences[sequence].pages.drain(first..first + passed));
                dropped.into_iter().for_each(|page| self.release(page));
            }
            self.set_page_count(sequence, pages);
            self.sequences[sequence].extent = after;
        }
    }

    /// Under `keep_heavy` every step writes to every page, so they are copied at once.
    pub fn fork(&mut self, from: usize, to: usize) -> Vec<PageCopy> {
        if from == to {
            return Vec::new();
        }
        self.resize(to, Extent::default());
        let source = self.sequences[from].clone();
        if self.config.keep_heavy.is_none() {
            source.pages.iter().for_each(|&page| self.owners[page as usize] += 1);
            self.sequences[to] = source;
            return Vec::new();
        }
        self.resize(to, source.extent);
        let copy = |(&from, &to)| PageCopy { from, to, slots: self.config.page_size };
        source.pages.iter().zip(self.pages_of(to)).map(copy).collect()
    }

    /// Keeps those of the sequence's pages that have the same tokens in the new extent.
    pub fn resize(&mut self, sequence: usize, extent: Extent) {
        let config = &self.config;
        let pages = extent.pages(config);
        if extent.dropped(config) != self.extent(sequence).dropped(config) {
            self.set_page_count(sequence, pages.min(config.fixed_pages()));
        }
        self.set_page_count(sequence, pages);
        self.sequences[sequence].extent = extent;
    }

    fn take_part(&mut self, part: &[(usize, usize)], appends: bool) {
        let copies = self.begin_part(part);
        self.end_part(part, &copies, appends);
    }

    fn copies_last_page(&self, sequence: usize, tokens: usize) -> bool {
        let Sequence { extent, pages } = &self.sequences[sequence];
        tokens > 0
            && !extent.slots(&self.config).is_multiple_of(self.config.page_size)
            && pages.last().is_some_and(|&last| self.owners[last as usize] > 1)
    }

    fn taken_by(&self, sequence: usize, tokens: usize) -> usize {
        let slots = self.extent(sequence).slots(&self.config) + tokens;
        let added = slots.div_ceil(self.config.page_size) - self.pages_of(sequence).len();
        added + usize::from(self.copies_last_page(sequence, tokens))
    }

    fn set_page_count(&mut self, sequence: usize, count: usize) {
        while self.pages_of(sequence).len() > count {
            let page = self.sequences[sequence].pages.pop().expect("just counted");
            self.release(page);
        }
        while self.pages_of(sequence).len() < count {
            let page = self.take_page();
            self.sequences[sequence].pages.push(page);
        }
    }

    fn take_page(&mut self) -> u32 {
        let page = self.free.pop().unwrap_or_else(|| {
            self.owners.push(0);
            self.owners.len() as u32 - 1
        });
        self.owners[page as usize] = 1;
        page
    }

    fn release(&mut self, page: u32) {
        self.owners[page as usize] -= 1;
        if self.owners[page as usize] == 0 {
            self.free.push(page);
        }
    }
}
