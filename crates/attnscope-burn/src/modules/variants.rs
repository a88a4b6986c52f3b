//! Joins a layer's relative bias and a pass's documents to the user's own score and mask functions.

use crate::AttentionInput;
use attnscope::Attention;
use attnscope::functions::{Bool, Int, Real, Table, documents, t5_bucket};
use burn::backend::DispatchTensor;
use burn::tensor::Tensor;
use std::fmt;
use std::sync::Arc;

/// The tables before these are the user's.
pub const OWN_TABLES: usize = 2;
const RELATIVE_BIAS: usize = 2;
/// Documents need as many queries as keys, so they never need the offset too.
const DOCUMENTS_OR_OFFSET: usize = 3;

type ScoreMod =
    dyn for<'a> Fn(Real<'a>, Int<'a>, Int<'a>, Int<'a>, Int<'a>) -> Real<'a> + Send + Sync;
type MaskMod = dyn for<'a> Fn(Int<'a>, Int<'a>, Int<'a>, Int<'a>) -> Bool<'a> + Send + Sync;

/// What one pass adds to its layer. Indices leave out the sink tokens and the registers.
#[derive(Clone, Default)]
pub struct Variants {
    pub score_mod: Option<Arc<ScoreMod>>,
    pub mask_mod: Option<Arc<MaskMod>>,
    pub tables: Vec<(usize, DispatchTensor)>,
    pub documents: Option<Tensor<2, burn::tensor::Int>>,
}

/// A layer's T5 buckets.
pub struct RelativeBias {
    /// `[buckets, n_heads]`.
    pub table: Tensor<2>,
    pub max_distance: usize,
    pub bidirectional: bool,
    /// How many more keys there are than queries.
    pub offset: i32,
}

impl Variants {
    /// The first `registers` queries and `first_keys` keys are no function's concern: such a key is
    /// always seen, and under a mask such a query sees nothing else.
    pub fn add_to(
        self,
        (mut options, mut input): (Attention, AttentionInput),
        relative: Option<RelativeBias>,
        [registers, first_keys]: [i32; 2],
    ) -> (Attention, AttentionInput) {
        for (number, table) in self.tables {
            input = input.any_table(number, table);
        }
        if self.mask_mod.is_some() || self.documents.is_some() {
            options = options.mask_mod(|b, h, i, j| {
                let (i, j) = (i - registers, j - first_keys);
                let ids = Table::integers(DOCUMENTS_OR_OFFSET);
                let by_document = self.documents.as_ref().map(|_| documents(ids, b, i, j));
                let rules = self.mask_mod.iter().map(|own| own(b, h, i, j)).chain(by_document);
                let allows = rules.reduce(|one, other| one & other).expect("there is a rule");
                if first_keys == 0 { allows } else { j.lt(0) | (i.ge(0) & allows) }
            });
        }
        if self.score_mod.is_some() || relative.is_some() {
            options = options.score_mod(|score, b, h, i, j| {
                let (i, j) = (i - registers, j - first_keys);
                let mut changed =
                    self.score_mod.as_ref().map_or(score, |own| own(score, b, h, i, j));
                if let Some(relative) = &relative {
                    changed = changed + relative.at(h, i, j);
                }
                if first_keys == 0 { changed } else { (i.lt(0) | j.lt(0)).select(score, changed) }
            });
        }

        if let Some(ids) = self.documents {
            input = input.int_table(DOCUMENTS_OR_OFFSET, ids);
        }
        if let Some(RelativeBias { table, offset, .. }) = relative {
            // In a table, so that another length compiles nothing.
            if offset != 0 {
                let offset = Tensor::<1, burn::tensor::Int>::full([1], offset, &table.device());
                input = input.int_table(DOCUMENTS_OR_OFFSET, offset);
            }
            input = input.table(RELATIVE_BIAS, table);
        }
        (options, input)
    }
}

impl RelativeBias {
    fn at<'a>(&self, h: Int<'a>, i: Int<'a>, j: Int<'a>) -> Real<'a> {
        let i = if self.offset == 0 { i } else { i + Table::integers(DOCUMENTS_OR_OFFSET).at([h]) };
        let [buckets, far] = [self.table.dims()[0], self.max_distance].map(|count| count as i32);
        Table::floats(RELATIVE_BIAS).at([t5_bucket(buckets, far, self.bidirectional, i, j), h])
    }
}

impl fmt::Debug for Variants {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Variants")
            .field("has_score_mod", &self.score_mod.is_some())
            .field("has_mask_mod", &self.mask_mod.is_some())
            .field("tables", &self.tables)
            .field("documents", &self.documents)
            .finish()
    }
}
