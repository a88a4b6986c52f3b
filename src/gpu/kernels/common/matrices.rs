//! What `shaders/common/matrices.wgsl` takes: a tile, and the layout of its workgroup memory.

use super::TileSize;
use crate::gpu::dispatch::{Arguments, Interface, interface};
use crate::gpu::hardware::Hardware;
use crate::spec::DType;

/// Even a tile of one strip needs this many threads, to keep enough loads in flight.
const FEWEST_THREADS: usize = 128;
/// Alarms and each row's `argmax`.
const OTHER_BYTES: usize = 1024;

/// The cooperative matrices that all the passes of one call use.
#[derive(Clone, Copy, Debug)]
pub struct Matrices {
    pub size: usize,
    /// f16 or f32.
    pub element: DType,
    /// Whether the tensors are bf16, and scaled into f16's range.
    pub is_scaled: bool,
    /// Whether the queries are f32, as a cache's rotated ones are, and each is held as two in f16.
    pub splits_queries: bool,
}

/// What a pass multiplies and sums.
#[derive(Clone, Copy)]
pub struct Vectors {
    pub keys_are_outer: bool,
    pub head_dim: usize,
    pub value_dim: usize,
    pub summed: Summed,
}

/// Summing the inner items' qk vectors gives `d_q` or `d_k`, and their value vectors `out` or `d_v`.
#[derive(Clone, Copy, PartialEq)]
pub enum Summed {
    Nothing,
    QkVectors,
    ValueVectors,
}

/// Turns on WGSL's extension for matrices.
#[derive(Clone, Debug)]
pub struct Extension;

impl Interface for Extension {
    fn add_to(&self, arguments: &mut Arguments) {
        arguments.has_matrices = true;
    }
}

interface! {
    /// Blocks are whole matrices. Places and strides count quads, and passes count a thread's loads.
    pub struct MatrixTile {
        constants {
            matrix_size: usize,
            is_16_by_16: bool,
            halves: bool,
            scaled: bool,
            splits_queries: bool,
            keys_are_outer: bool,
            sums_value_vectors: bool,
            /// Whether workgroup memory is declared in elements, and not in quads.
            scalar_memory: bool,
            spare_subgroups: bool,
            /// Whether the outer vectors are held there, and not in workgroup memory.
            in_registers: bool,

            pair_rows: usize,
            pair_quads: usize,
            pair_lanes: usize,
            lane_quads: usize,

            qk_blocks: usize,
            value_blocks: usize,
            outer_blocks: usize,
            sum_blocks: usize,
            chunks: usize,
            chunk_blocks: usize,
            padded_sum_blocks: usize,

            qk_outer_passes: usize,
            value_outer_passes: usize,
            qk_passes: usize,
            value_passes: usize,

            outer_stride: usize,
            qk_stride: usize,
            value_stride: usize,
            summed_stride: usize,
            multiplier_stride: usize,
            value_at: usize,
            summed_at: usize,
            qk_outer_at: usize,
            value_outer_at: usize,
            operand_quads: usize,
            product_quads: usize,
        }
        shared {
            size: TileSize,
            extension: Extension,
        }
    }
}

impl MatrixTile {
    pub fn threads(&self) -> usize {
        self.pair_rows * self.pair_lanes
    }

    /// The most inner items that one workgroup may take.
    pub fn most_items(&self) -> usize {
        // f32 results are held to more digits than one long chain of additions keeps.
        if self.halves { 16_384 } else { 2048 }
    }
}

impl Matrices {
    /// The largest tile that fits, of `outer` items if that is given.
    pub fn tile(
        self,
        hardware: &Hardware,
        vectors: Vectors,
        outer: Option<usize>,
    ) -> Option<MatrixTile> {
        let heights = outer.map_or(vec![64, 32, 16], |outer| vec![outer]);
        // The next tile waits in registers, so longer vectors get fewer items.
        let most_inner = match vectors.head_dim.max(vectors.value_dim) {
            // A software driver compiles a wide tile for half a minute. It keeps those of 16 x 16
            // matrices at real head sizes, since it stands in for AMD's there.
            features if hardware.is_software && (self.size == 8 || features < 64) => 16,
            ..=64 => 64,
            65..=128 => 32,
            _ => 16,
        };
        let tiles = heights
            .into_iter()
            .filter(|outer| [16, 32, 64, 128].contains(outer))
            .flat_map(|outer| [64, 32, 16].map(|inner| [outer, inner]))
            .filter(|&[_, inner]| inner <= most_inner);
        let first_fit = |in_registers| {
            tiles.clone().find_map(|tile| self.lay_out(hardware, vectors, tile, in_registers))
        };
        // AMD's subgroups of 64 keep four copies of each operand, which would spill.
        let has_registers = self.size == 8 || hardware.matrix_subgroup(self.size) < 64;
        first_fit(has_registers).or_else(|| first_fit(true))
    }

    fn lay_out(
        self,
        hardware: &Hardware,
        Vectors { keys_are_outer, head_dim, value_dim, summed }: Vectors,
        [outer, inner]: [usize; 2],
        in_registers: bool,
    ) -> Option<MatrixTile> {
        let Self { size, element, is_scaled, splits_queries } = self;
        let tile_quads = outer * inner / 4;
        let of_strips = outer / size * hardware.matrix_subgroup(size);
        let threads = of_strips.max(FEWEST_THREADS.min(tile_quads));
        let [pair_rows, pair_keys] = if keys_are_outer { [inner, outer] } else { [outer, inner] };

        // Rows are padded by 16 bytes, which spreads them over the banks.
        let stride = |elements: usize| elements.next_multiple_of(size) / 4 + 4 / element.size();
        let multiplies_values = summed == Summed::QkVectors && value_dim > 0;
        let value_stride = if multiplies_values { stride(value_dim) } else { 0 };
        let sum_blocks = match summed {
            Summed::Nothing => 0,
            Summed::QkVectors => head_dim.div_ceil(size),
            Summed::ValueVectors => value_dim.div_ceil(size),
        };
        let outer_features = head_dim.next_multiple_of(size) * if splits_queries { 2 } else { 1 };
        let value_at = inner * stride(head_dim);
        let summed_at = (value_at + inner * value_stride).max(pair_rows * stride(pair_keys));
        let inner_quads = summed_at + sum_blocks * size * stride(inner);
        let [outer_qk, outer_values] =
            [stride(outer_features), value_stride].map(|stride| outer * stride);
        let ([qk_outer_at, value_outer_at], operand_quads) = if in_registers {
            ([0; 2], inner_quads.max(outer_qk).max(outer_values))
        } else {
            ([inner_quads, inner_quads + outer_qk], inner_quads + outer_qk + outer_values)
        };
        let product_quads = ((1 + usize::from(multiplies_values)) * (tile_quads + pair_rows))
            .max(tile_quads + outer);

        let bytes = 4 * element.size() * operand_quads + 16 * product_quads + OTHER_BYTES;
        if threads > tile_quads.min(hardware.most_threads()) || bytes > hardware.matrix_memory(size)
        {
            return None;
        }

        let chunks = sum_blocks.div_ceil(inner / size);
        let passes = |items: usize, features: usize| {
            (items * features.next_multiple_of(size) / 4).div_ceil(threads)
        };
        Some(MatrixTile {
            matrix_size: size,
            is_16_by_16: size == 16,
            halves: element == DType::F16,
            scaled: is_scaled,
            splits_queries,
            keys_are_outer,
            sums_value_vectors: summed == Summed::ValueVectors,
            // Metal, which needs it, has only these. So lavapipe runs Metal's shaders too.
            scalar_memory: size == 8,
            spare_subgroups: threads > of_strips,
            in_registers,
            pair_rows,
            pair_quads: pair_keys / 4,
            pair_lanes: threads / pair_rows,
            lane_quads: tile_quads / threads,
            qk_blocks: head_dim.div_ceil(size),
            value_blocks: if multiplies_values { value_dim.div_ceil(size) } else { 0 },
            outer_blocks: outer_features / size,
            sum_blocks,
            chunks,
            chunk_blocks: inner / size,
            padded_sum_blocks: chunks * inner / size,
            qk_outer_passes: passes(outer, outer_features),
            value_outer_passes: passes(outer, value_dim),
            qk_passes: passes(inner / 4, head_dim),
            value_passes: passes(inner / 4, value_dim),
            outer_stride: stride(outer_features),
            qk_stride: stride(head_dim),
            value_stride,
            summed_stride: stride(inner),
            multiplier_stride: stride(pair_keys),
            value_at,
            summed_at,
            qk_outer_at,
            value_outer_at,
            operand_quads,
            product_quads,
            size: TileSize { tile_rows: outer, tile_keys: inner },
            extension: Extension,
        })
    }
}
