//! Reads single keys of one sequence, wherever they lie.

use crate::cpu::View;
use crate::spec::{KeyPlaces, Request, SCALED_FEATURES, Tensor};
use std::ops::Range;

/// The rows of `k` or `v` at one index of their first axis, which is a page or a sequence.
#[derive(Clone, Copy)]
pub(super) struct Page<'a> {
    numbers: View<'a>,
    scales: Option<View<'a>>,
}

impl<'a> Page<'a> {
    pub fn new(tensor: &'a Tensor<'_>, scale: Option<&'a Tensor<'_>>, index: usize) -> Self {
        let pages = [if let [pages, _, _, _] = tensor.shape() { *pages } else { 1 }];
        let view = |tensor| View::new(tensor, &pages, index);
        Self { numbers: view(tensor), scales: scale.map(view) }
    }

    /// The stored numbers times their scales.
    pub fn read(&self, head: usize, slot: usize, to: &mut [f32]) {
        self.numbers.read(head, slot, 0, to);
        let Some(scales) = self.scales else { return };
        for (block, features) in to.chunks_mut(SCALED_FEATURES).enumerate() {
            let scale = scales.at(head, slot, block);
            features
                .iter_mut()
                .for_each(|x| *x *= if scale.is_finite() { scale } else { f32::NAN });
        }
    }
}

/// Keys count from the start of their sequence.
pub struct SequenceKeys<'a> {
    request: &'a Request<'a>,
    sequence: usize,
    /// The real keys that the call holds: all of them, unless its result is partial.
    pub held: Range<usize>,
    /// Without a page table, all the keys are in this one.
    only_page: Option<Page<'a>>,
}

impl<'a> SequenceKeys<'a> {
    pub fn new(request: &'a Request<'a>, sequence: usize) -> Self {
        let (start, length) = (request.key_rows(sequence).start, request.key_length(sequence));
        let (shard, _) = request.problem.shard_keys();
        let own = |row: usize| row.saturating_sub(start).min(length);
        let mut keys =
            Self { request, sequence, held: own(shard.start)..own(shard.end), only_page: None };
        keys.only_page = match request.problem.key_places {
            KeyPlaces::Dense => Some(keys.page(sequence)),
            KeyPlaces::Packed { .. } => Some(keys.page(0)),
            KeyPlaces::Paged { .. } => None,
        };
        keys
    }

    /// Where a held key lies along the first axis of `k`, and along its token axis.
    pub fn place(&self, key: usize) -> [usize; 2] {
        let (Request { problem, inputs }, sequence) = (self.request, self.sequence);
        let row = self.request.key_rows(sequence).start + key - problem.shard_keys().0.start;
        match problem.key_places {
            KeyPlaces::Dense => [sequence, row],
            KeyPlaces::Packed { .. } => [0, row],
            KeyPlaces::Paged { page_size, .. } => {
                let table =
                    inputs.page_table.as_ref().and_then(|table| table.as_array::<i32>().ok());
                [table.expect("checked")[[sequence, row / page_size]] as usize, row % page_size]
            }
        }
    }

    pub fn read(&self, kv_head: usize, key: usize, to: &mut [f32]) {
        let [page, slot] = self.place(key);
        self.only_page.unwrap_or_else(|| self.page(page)).read(kv_head, slot, to);
    }

    /// Starts to fetch a key that will soon be read, unless finding its page would cost as much.
    pub fn ask_for(&self, kv_head: usize, key: usize) {
        if let Some(page) = &self.only_page {
            page.numbers.ask_for(kv_head, self.place(key)[1]);
        }
    }

    fn page(&self, index: usize) -> Page<'a> {
        let inputs = &self.request.inputs;
        Page::new(inputs.k.as_ref().expect("attention"), inputs.k_scale.as_ref(), index)
    }
}
