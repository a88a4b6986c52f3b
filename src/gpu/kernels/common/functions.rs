//! What `shaders/common/functions.wgsl` and `mask_tiles.wgsl` take, and a function's own WGSL.

use super::function_text;
use crate::functions::{Leaf, TABLE_NAMES};
use crate::gpu::dispatch::{
    Arguments, Call, Interface, PackedTable, PackedView, Param, Pass, interface,
};
use std::sync::Arc;

interface! {
    /// A call's mask function, and the tables that either function reads.
    pub struct Functions {
        params {
            /// The `b` of the call's first sequence.
            first_sequence: usize,
        }
        constants {
            has_functions: bool,
            has_mask_function: bool,
        }
        shared {
            tables: Tables,
            mask: Option<Text>,
        }
    }
}

impl Functions {
    pub fn new(call: &Call<'_>) -> Self {
        let options = &call.problem.options;
        let mask = options.mask_function.as_deref().map(function_text::of_mask);
        let table = |name| Some((name, PackedTable(*call.packed.get(name)?)));
        Self {
            first_sequence: call.first_sequence,
            has_functions: options.functions().next().is_some(),
            has_mask_function: mask.is_some(),
            tables: Tables(TABLE_NAMES.into_iter().filter_map(table).collect()),
            mask: mask.map(|text| Text(text.into())),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Tables(Vec<(&'static str, PackedTable)>);

impl Interface for Tables {
    fn add_to(&self, arguments: &mut Arguments) {
        self.0.iter().for_each(|(name, table)| table.add_to(name, arguments));
    }
}

/// A function's WGSL.
#[derive(Clone, Debug)]
pub struct Text(Arc<str>);

impl Text {
    pub fn of_score(call: &Call<'_>, leaf: Option<Leaf>) -> Option<Self> {
        let score = call.problem.options.score_function.as_deref()?;
        Some(Self(function_text::of_score(score, leaf).into()))
    }

    pub fn of_counted_bias(call: &Call<'_>) -> Option<Self> {
        let score =
            call.problem.options.score_function.as_deref().filter(|_| call.bias.is_some())?;
        Some(Self(function_text::of_counted_bias(score).into()))
    }
}

impl Interface for Text {
    fn add_to(&self, arguments: &mut Arguments) {
        arguments.generated.push(self.0.clone());
    }
}

interface! {
    pub struct MaskTiles {
        params {
            mask_tiles: PackedView,
            mask_tile_rows: usize,
            mask_tile_columns: usize,
            /// A tile's side is 2 to this power.
            mask_tile_shift: u32,
        }
    }
}

impl MaskTiles {
    pub fn new(pass: &Pass<'_>) -> Option<Self> {
        let tiles = pass.call.mask_tiles?;
        let [mask_tile_rows, mask_tile_columns] = tiles.grid.tiles();
        Some(Self {
            mask_tiles: pass.of_sequences(Some(tiles.words.heads(pass.block.kv_heads()))),
            mask_tile_rows,
            mask_tile_columns,
            mask_tile_shift: tiles.grid.side.ilog2(),
        })
    }
}
