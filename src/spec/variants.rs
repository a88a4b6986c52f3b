//! A call's score and mask functions: the checks on them and their tables, and their tiles.

use super::problem::require_float;
use super::{Attention, DType, Inputs, Layout, Problem, Request, Stats, Tensor};
use crate::error::{Error, Result};
use crate::functions::graph::{Kind, TableUse};
use crate::functions::lanes::{TableWords, Tables};
use crate::functions::{
    FloatRead, Function, MOST_FLOAT_READS, MOST_OPERATIONS, MaskTiles, TABLE_NAMES, TABLES,
    TileGrid,
};

impl Attention {
    /// Evaluates the [mask function](Self::mask_mod) on the host, for these shapes and tables. Give
    /// the result to [`mask_tiles`](Self::mask_tiles). No other tensor's values matter to it.
    pub fn find_mask_tiles(&self, inputs: &Inputs<Tensor<'_>>) -> Result<MaskTiles> {
        let options = Self { mask_tiles: None, ..self.clone() }.stats(Stats::ENTROPY);
        let tiles = Request::new(&options, inputs)?.problem.mask_tiles;
        tiles.ok_or_else(|| match self.mask_function {
            Some(_) => Error::argument("q", "no pair of a query and a key", "at least one"),
            None => Error::argument("mask_mod", "none", "a mask function to find the tiles of"),
        })
    }

    /// Each with the name of its option.
    pub(crate) fn functions(&self) -> impl Iterator<Item = (&'static str, &Function)> {
        let score = self.score_function.as_ref().map(|score| ("score_mod", &score.function));
        score.into_iter().chain(self.mask_function.as_deref().map(|mask| ("mask_mod", mask)))
    }

    /// The score function's reads of one float table.
    pub(crate) fn reads_of(&self, table: usize) -> impl Iterator<Item = FloatRead> {
        let reads = self.score_function.iter().flat_map(|score| &score.float_reads);
        reads.copied().filter(move |read| read.table == table)
    }

    /// Whether a function reads the tensor of this name.
    pub(crate) fn reads_table(&self, name: &str) -> bool {
        let mut uses = self.functions().flat_map(|(_, function)| &function.graph.table_uses);
        uses.any(|read| TABLE_NAMES[read.table] == name)
    }

    pub(super) fn check_functions(&self) -> Result<()> {
        if self.mask_tiles.is_some() && self.mask_function.is_none() {
            let expected = "the mask function that `mask_tiles` were found for";
            return Err(Error::argument("mask_mod", "none", expected));
        }
        for (name, function) in self.functions() {
            let (what, size) =
                (format!("the number of operations in `{name}`"), function.steps.len());
            Error::check_limit(what, size as u64, "MOST_OPERATIONS", MOST_OPERATIONS as u64)?;
            if let Some(last) = function.graph.table_uses.last().filter(|last| last.table >= TABLES)
            {
                let found = format!("a read of table {}", last.table);
                return Err(Error::argument(name, found, format!("tables 0 to {}", TABLES - 1)));
            }
        }
        let reads = self.score_function.as_ref().map_or(0, |score| score.float_reads.len());
        let what = "the number of reads of float tables in `score_mod`";
        Error::check_limit(what, reads as u64, "MOST_FLOAT_READS", MOST_FLOAT_READS as u64)
    }

    pub(super) fn check_tables(&self, inputs: &Inputs<Layout>) -> Result<()> {
        for (reader, function) in self.functions() {
            for &TableUse { table, kind, rank } in &function.graph.table_uses {
                let name = TABLE_NAMES[table];
                let Some(layout) = inputs.get(name) else {
                    let expected = format!("a table, since `{reader}` reads it");
                    return Err(Error::argument(name, "none", expected));
                };
                if kind == Kind::Real {
                    require_float(name, layout)?;
                } else if !matches!(layout.dtype(), DType::I32 | DType::Bool) {
                    let expected = format!("i32 or bool, since `{reader}` reads integers");
                    return Err(Error::argument(name, layout, expected));
                }
                if layout.shape().len() != rank || layout.shape().contains(&0) {
                    let expected =
                        format!("rank {rank}, as `{reader}` reads it, and no empty axis");
                    return Err(Error::argument(name, layout, expected));
                }
                let len =
                    layout.shape().iter().fold(1, |len: u64, &x| len.saturating_mul(x as u64));
                Error::check_limit(format!("`{name}`"), len, "table_elements", i32::MAX as u64)?;
            }
        }
        Ok(())
    }
}

impl Problem {
    /// How a table of tiles would divide the pairs, where no sequence has more than `queries`.
    pub fn tile_grid(&self, queries: usize) -> Option<TileGrid> {
        let lengths = [self.sequences(), self.kv_heads, queries, self.keys];
        let function = self.options.mask_function.as_ref().filter(|_| self.heads > 0)?;
        (!lengths.contains(&0)).then(|| TileGrid::new(function, lengths, self.group()))
    }

    /// For a plan, which sees neither a table's values nor how long a packed sequence is.
    pub fn find_mask_tiles_from_shapes(&mut self) -> Result<()> {
        let Some(grid) = self.tile_grid(self.queries).filter(|_| self.packing.is_none()) else {
            return Ok(());
        };
        let function = self.options.mask_function.as_ref().expect("it has a grid");
        let made = || MaskTiles::new(function, Tables::default(), grid, self.first_sequence);
        self.mask_tiles = self.given_tiles(grid)?.or_else(|| (!function.reads_tables()).then(made));
        Ok(())
    }

    fn given_tiles(&self, grid: TileGrid) -> Result<Option<MaskTiles>> {
        match (&self.options.mask_tiles, &self.options.mask_function) {
            (Some(tiles), Some(function)) if !tiles.is_of(function, grid) => Err(Error::argument(
                "mask_tiles",
                "those of another mask function or of other shapes",
                "what `find_mask_tiles` gives for this call",
            )),
            (tiles, _) => Ok(tiles.clone()),
        }
    }
}

impl Request<'_> {
    /// The tables that one of its functions reads.
    pub fn tables_of(&self, function: &Function) -> Tables {
        std::array::from_fn(|table| {
            let is_read = function.graph.table_uses.iter().any(|read| read.table == table);
            let tensor = self.inputs.get(TABLE_NAMES[table]).filter(|_| is_read);
            tensor.map_or_else(TableWords::default, words_of)
        })
    }

    /// Given tiles serve only if they are those of these very tables.
    pub fn with_mask_tiles(mut self) -> Result<Self> {
        let problem = &self.problem;
        let Some(function) = &problem.options.mask_function else { return Ok(self) };
        let rows = (0..problem.packing.map_or(1, |packing| packing.sequences))
            .map(|sequence| self.query_rows(sequence).len());
        let Some(grid) = problem.tile_grid(rows.max().unwrap_or(0)) else { return Ok(self) };
        let tables = self.tables_of(function);
        let given = problem.given_tiles(grid)?.filter(|tiles| *tiles.tables() == tables);
        let made = || MaskTiles::new(function, tables, grid, problem.first_sequence);
        self.problem.mask_tiles = Some(given.unwrap_or_else(made));
        Ok(self)
    }
}

fn words_of(table: &Tensor<'_>) -> TableWords {
    let words = match table.dtype() {
        DType::I32 => {
            table.as_array::<i32>().expect("its type").iter().map(|x| x.cast_unsigned()).collect()
        }
        DType::Bool => table.to_f32().iter().map(|&x| x as u32).collect(),
        _ => table.to_f32().iter().map(|x| x.to_bits()).collect(),
    };
    TableWords { shape: table.shape().to_vec(), words }
}
