//! Launches `shaders/cache/edit.wgsl`.

use crate::gpu::dispatch::{Dispatch, Grid, Output, choices, interface};
use crate::gpu::kernels::common::{CacheMemory, CacheState};
use crate::gpu::shader::source;
use crate::paging::{Change, Extent};

choices! {
    pub enum Edit {
        Truncate,
        /// These two give the sequence the source's extent, on the same pages or on new ones.
        Share,
        Copy,
        Resume,
    }
}

interface! {
    struct EditSequence {
        bindings {
            state: Output,
        }
        params {
            edit: Edit,
            sequence: usize,
            source: usize,
            /// The tokens to keep, or those of a resumed sequence's dropped pages.
            tokens_low: u32,
            tokens_high: u32,
            /// Of a resumed sequence.
            slots: usize,
            evicted_slots: usize,
            /// The slots that the next token needs, once the window is full.
            most_seen: usize,
        }
        shared {
            books: CacheState,
        }
    }
}

/// Of any change but a step.
pub fn dispatch(memory: &CacheMemory<'_>, change: &Change) -> Dispatch {
    let (config, none) = (memory.config, Extent::default());
    let (edit, sequence, source, tokens, extent) = match *change {
        Change::Truncate { sequence, tokens } => (Edit::Truncate, sequence, 0, tokens, none),
        Change::Fork { from, to } if config.keep_heavy.is_some() => (Edit::Copy, to, from, 0, none),
        Change::Fork { from, to } => (Edit::Share, to, from, 0, none),
        Change::Resume { sequence, extent } => {
            (Edit::Resume, sequence, 0, extent.dropped(config), extent)
        }
        Change::Step { .. } => unreachable!("`advance` takes those"),
    };
    let kernel = EditSequence {
        state: Output::of_rows(memory.state).atomic(),
        edit,
        sequence,
        source,
        tokens_low: tokens as u32,
        tokens_high: (tokens >> 32) as u32,
        slots: extent.slots(config),
        evicted_slots: (extent.evicted - extent.dropped(config)) as usize,
        most_seen: config.most_seen(0).unwrap_or(0),
        books: CacheState::new(memory, true),
    };
    Dispatch::new(source!("cache/edit"), Grid::ONE_WORKGROUP, &kernel)
}
