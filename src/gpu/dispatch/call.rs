//! One problem with its tensors in place. The kernels take their arguments from it.

use super::{Block, CacheSlots, Input, Operand, PackedView, Pool, Scales, Starts};
use crate::functions::TileGrid;
use crate::spec::{Inputs, Problem, Stats, record};
use std::ops::Range;

/// Scores with several batch axes make one call for each index of all but the last.
#[derive(Clone)]
pub struct Call<'a> {
    pub problem: &'a Problem,
    /// The rows to work on.
    pub block: Block,
    /// The `b` of its first sequence.
    pub first_sequence: usize,

    pub q: Option<Operand>,
    pub k: Option<Operand>,
    pub v: Option<Operand>,
    /// Given scores. A softmax without them works in place, on `weights`.
    pub scores: Option<Operand>,
    /// Weights whose entropy is wanted.
    pub given_weights: Option<Operand>,
    pub mask: Option<Operand>,
    pub bias: Option<Operand>,
    /// The small tensors, where they lie in the packed inputs.
    pub packed: Inputs<Operand>,
    pub starts: Option<Starts>,
    pub pool: Option<Pool>,
    pub scales: Scales,
    pub cache: Option<CacheSlots>,
    /// `[batch, kv_heads, 1, 6]` in the packed inputs, where bf16 runs on f16 matrices.
    pub bf16_ranges: Option<Operand>,
    pub findings: MaskFindings,
    pub mask_tiles: Option<Tiles>,

    pub out: Option<Operand>,
    pub weights: Option<Operand>,
    pub stats: Option<Operand>,
    /// `top_keys` and `top_weights`. With them, records have room for a list of keys.
    pub top: Option<[Operand; 2]>,
    /// Whether `stats` gets one record a row, to be merged with others, in place of results.
    pub keeps_record: bool,
    /// Where to leave each row's largest logit and that key's weight as well, for a second pass.
    pub normalisers: Option<Operand>,
    /// 0 where no values are summed.
    pub value_dim: usize,
    /// What to keep track of. The in-place softmax after attention needs none.
    pub wanted: Stats,
    /// The most products that each feature of `k` and `v` takes part in.
    pub products: u64,
}

/// What `mask_scan` found, in the packed inputs. Each broadcasts to `[batch, heads, queries, 1]`.
#[derive(Clone, Copy, Default)]
pub struct MaskFindings {
    /// As ranks, which `shaders/common/floats.wgsl` defines.
    pub bias_cutoffs: Option<Operand>,
    /// How many of a sequence's keys follow its left padding.
    pub keys_after_padding: Option<Operand>,
}

/// The table of a mask function's tiles.
#[derive(Clone, Copy)]
pub struct Tiles {
    /// In the packed inputs, broadcast to all sequences and KV heads.
    pub words: Operand,
    pub grid: TileGrid,
    /// From the first to the last that a workgroup's rows may see.
    pub most_keys: usize,
}

/// Some of a call's rows against some of its keys.
#[derive(Clone)]
pub struct Pass<'a> {
    pub call: &'a Call<'a>,
    pub block: &'a Block,
    pub keys: Range<usize>,
    /// Those of a pool that it binds. Keys in other pages are left to other passes.
    pub pages: Range<usize>,
    /// How many workgroups share each row's keys.
    pub splits: usize,
}

impl Call<'_> {
    /// The same logits, with nothing yet asked of them.
    pub fn without_results(&self) -> Self {
        Self {
            v: None,
            out: None,
            weights: None,
            stats: None,
            top: None,
            normalisers: None,
            value_dim: 0,
            wanted: Stats::empty(),
            ..self.clone()
        }
    }

    /// The same call, leaving each row's record in `records` and no results.
    pub fn recording(&self, records: Operand) -> Self {
        Self {
            stats: Some(records),
            keeps_record: true,
            wanted: self.wanted | Stats::ENTROPY,
            // The softmax kernel binds its weights even while it writes none.
            weights: self.scores.map(|_| Operand::unwritten()),
            ..self.clone()
        }
    }

    pub fn is_softmax(&self) -> bool {
        self.k.is_none() && self.weights.is_some()
    }

    pub fn record_words(&self) -> usize {
        record::WORDS + self.value_dim + 2 * self.top_keys()
    }

    /// How many each row lists.
    pub fn top_keys(&self) -> usize {
        self.top.map_or(0, |[keys, _]| keys.shape[3])
    }

    pub fn pass<'a>(&'a self, block: &'a Block, keys: &Range<usize>, splits: usize) -> Pass<'a> {
        Pass { call: self, block, keys: keys.clone(), pages: self.held_pages(), splits }
    }

    /// Without a pool, all the keys count as one page.
    pub fn held_pages(&self) -> Range<usize> {
        self.pool.as_ref().map_or(0..1, |pool| pool.held_pages.clone())
    }

    /// For a kernel that reads neither `q` nor `k`.
    pub fn without_keys(&self) -> Self {
        let (q, k, pool, mask_tiles) = (None, None, None, None);
        Self { q, k, pool, mask_tiles, scales: Scales::default(), ..self.clone() }
    }
}

impl Pass<'_> {
    /// Its part of a tensor that has an element for each query and key.
    pub fn pairs_of(&self, tensor: Operand) -> Operand {
        tensor.part(self.block.query_rows(self.keys.clone()))
    }

    /// The sequences that its rows may belong to.
    pub fn sequences(&self) -> Range<usize> {
        self.call.starts.map_or(self.block.batch.clone(), |_| 0..self.call.problem.sequences())
    }

    /// Its part of a tensor in the packed inputs that has sequences along its first axis.
    pub fn of_sequences(&self, tensor: Option<Operand>) -> PackedView {
        PackedView(tensor.map(|tensor| tensor.batch(self.sequences())))
    }

    /// [`keys_of`](Self::keys_of), to be bound.
    pub fn key_input(&self, tensor: Operand) -> Input {
        let input = if self.call.pool.is_some() { Input::of_pages } else { Input::of_keys };
        input(self.keys_of(tensor))
    }

    /// Its part of `k`, `v` or a scale, which start at the call's first held key or page.
    pub fn keys_of(&self, tensor: Operand) -> Operand {
        if let Some(Pool { held_pages, .. }) = &self.call.pool {
            let pages = self.pages.start - held_pages.start..self.pages.end - held_pages.start;
            return tensor.batch(pages).heads(self.block.kv_heads());
        }
        let first = self.call.problem.held_keys.start;
        let held = self.keys.start - first..self.keys.end - first;
        tensor.part(self.block.key_rows(held, tensor.shape[3]))
    }
}
