//! Chooses a matrix kernel's tile, and lays out the memory of `shaders/common/matrices.wgsl`.

use super::Matrices;
use crate::DType;
use crate::gpu::kernels::{Hardware, Launcher};
use crate::gpu::shader::Source;

/// Even a tile of one strip needs this many threads, to keep enough loads in flight.
const FEWEST_THREADS: usize = 128;
/// Alarms and each row's `argmax`.
const OTHER_BYTES: usize = 1024;

/// What a pass multiplies and sums. The lengths are those of the walked items' vectors.
#[derive(Clone, Copy)]
pub struct Vectors {
    pub by_key: bool,
    pub first: usize,
    pub second: usize,
    pub summed: Summed,
}

/// Summing the first vectors gives `d_q` or `d_k`, and the second `out` or `d_v`.
#[derive(Clone, Copy, PartialEq)]
pub enum Summed {
    Nothing,
    First,
    Second,
}

impl Matrices {
    /// With the largest tile that fits, of `held` items if that is given.
    pub(super) fn launcher(
        self,
        hardware: &Hardware,
        source: Source,
        vectors: Vectors,
        held: Option<usize>,
    ) -> Option<Launcher> {
        let heights = held.map_or(vec![64, 32, 16], |held| vec![held]);
        // The next tile waits in registers, so longer vectors get fewer items.
        let most_walked = match vectors.first.max(vectors.second) {
            // A software driver compiles a wide tile for half a minute. It keeps those of 16 x 16
            // matrices at real head sizes, since it stands in for AMD's there.
            features if hardware.is_software && (self.size == 8 || features < 64) => 16,
            ..=64 => 64,
            65..=128 => 32,
            _ => 16,
        };
        let tiles = heights
            .into_iter()
            .filter(|held| [16, 32, 64, 128].contains(held))
            .flat_map(|held| [64, 32, 16].map(|walked| [held, walked]))
            .filter(|&[_, walked]| walked <= most_walked);
        let first_fit = |in_registers| {
            (tiles.clone())
                .find_map(|tile| self.with_tile(hardware, source, vectors, tile, in_registers))
        };
        // AMD's subgroups of 64 keep four copies of each operand, which would spill.
        let has_registers = self.size == 8 || hardware.matrix_subgroup(self.size) < 64;
        first_fit(has_registers).or_else(|| first_fit(true))
    }

    fn with_tile(
        self,
        hardware: &Hardware,
        source: Source,
        Vectors { by_key, first, second, summed }: Vectors,
        [held, walked]: [usize; 2],
        in_registers: bool,
    ) -> Option<Launcher> {
        let Self { size, element, is_scaled, splits_queries } = self;
        let pair_quads = held * walked / 4;
        let of_strips = held / size * hardware.matrix_subgroup(size);
        let threads = of_strips.max(FEWEST_THREADS.min(pair_quads));
        let [pair_rows, pair_keys] = if by_key { [walked, held] } else { [held, walked] };

        // Rows are padded by 16 bytes, which spreads them over the banks.
        let stride = |elements: usize| elements.next_multiple_of(size) / 4 + 4 / element.size();
        let multiplies_second = summed == Summed::First && second > 0;
        let second_stride = if multiplies_second { stride(second) } else { 0 };
        let sum_blocks = match summed {
            Summed::Nothing => 0,
            Summed::First => first.div_ceil(size),
            Summed::Second => second.div_ceil(size),
        };
        let held_features = first.next_multiple_of(size) * if splits_queries { 2 } else { 1 };
        let second_at = walked * stride(first);
        let summed_at = (second_at + walked * second_stride).max(pair_rows * stride(pair_keys));
        let walked_quads = summed_at + sum_blocks * size * stride(walked);
        let [first_held, second_held] =
            [stride(held_features), second_stride].map(|stride| held * stride);
        let (held_at, operand_quads) = if in_registers {
            ([0; 2], walked_quads.max(first_held).max(second_held))
        } else {
            ([walked_quads, walked_quads + first_held], walked_quads + first_held + second_held)
        };
        let product_quads = ((1 + usize::from(multiplies_second)) * (pair_quads + pair_rows))
            .max(pair_quads + held);

        let bytes = 4 * element.size() * operand_quads + 16 * product_quads + OTHER_BYTES;
        if threads > pair_quads.min(hardware.most_threads()) || bytes > hardware.matrix_memory(size)
        {
            return None;
        }

        // f32 results are held to more digits than one long chain of additions keeps.
        let most_keys = if element == DType::F16 { 16_384 } else { 2048 };
        let chunks = sum_blocks.div_ceil(walked / size);
        let passes = |items: usize, features: usize| {
            (items * features.next_multiple_of(size) / 4).div_ceil(threads)
        };
        let launcher = Launcher::tiled(source, threads, [held, walked], most_keys).with([
            ("SIZE", size),
            ("PAIR_QUADS", pair_keys / 4),
            ("PAIR_ROWS", pair_rows),
            ("PAIR_LANES", threads / pair_rows),
            ("LANE_QUADS", pair_quads / threads),
            ("FIRST_BLOCKS", first.div_ceil(size)),
            ("HELD_BLOCKS", held_features / size),
            ("HELD_STRIDE", stride(held_features)),
            ("SECOND_BLOCKS", if multiplies_second { second.div_ceil(size) } else { 0 }),
            ("SECOND_QUADS", second.div_ceil(4)),
            ("SUM_BLOCKS", sum_blocks),
            ("CHUNKS", chunks),
            ("CHUNK_BLOCKS", walked / size),
            ("PADDED_SUM_BLOCKS", chunks * walked / size),
            ("FIRST_HELD_PASSES", passes(held, held_features)),
            ("SECOND_HELD_PASSES", passes(held, second)),
            ("FIRST_PASSES", passes(walked / 4, first)),
            ("SECOND_PASSES", passes(walked / 4, second)),
            ("FIRST_STRIDE", stride(first)),
            ("SECOND_STRIDE", second_stride),
            ("SUMMED_STRIDE", stride(walked)),
            ("MULTIPLIER_STRIDE", stride(pair_keys)),
            ("SECOND_AT", second_at),
            ("SUMMED_AT", summed_at),
            ("FIRST_HELD_AT", held_at[0]),
            ("SECOND_HELD_AT", held_at[1]),
            ("OPERAND_QUADS", operand_quads),
            ("PRODUCT_QUADS", product_quads),
        ]);
        let launcher = launcher
            .with_flag("SIZE_16", size == 16)
            // Metal, which needs it, has only these. So lavapipe runs Metal's shaders too.
            .with_flag("SCALAR_MEMORY", size == 8)
            .with_flag("HALVES", element == DType::F16)
            .with_flag("SPARE_SUBGROUPS", threads > of_strips)
            .with_flag("IN_REGISTERS", in_registers)
            .with_flag("SCALED", is_scaled)
            .with_flag("SPLITS_QUERIES", splits_queries)
            .with_flag("BY_KEY", by_key)
            .with_flag("SUMS_SECOND_VECTORS", summed == Summed::Second);
        Some(Launcher { matrices: Some(self), ..launcher })
    }
}
