//! Launches `shaders/cache/list_keys.wgsl`.

use crate::gpu::dispatch::{Block, Call, Dispatch, Grid, Input, Operand, Output, interface};
use crate::gpu::kernels::common::{KeyTokens, Sequence};
use crate::gpu::shader::source;
use crate::spec::CacheConfig;

interface! {
    struct ListKeys {
        bindings {
            key_sums: Input,
            key_stats: Output,
            key_tokens: Output,
        }
        params {
            /// How many columns `key_stats` has, if any rows.
            statistics: usize,
            has_sums: bool,
            whole_group: usize,
            /// How many tokens the window keeps between steps.
            recent: usize,
        }
        shared {
            sequence: Sequence,
            tokens: Option<KeyTokens>,
        }
    }
}

/// The block has a row for each column of the results. `key_sums` has the same statistics as
/// `key_stats`, for each slot. It is absent if the step has no queries.
pub fn dispatch(
    config: &CacheConfig,
    part: &Call<'_>,
    block: &Block,
    key_sums: Option<Operand>,
    [key_stats, key_tokens]: [Operand; 2],
) -> Dispatch {
    let by_sequence = Call { starts: None, pool: None, ..part.clone() };
    let pass = by_sequence.pass(block, &part.problem.held_keys, 1);
    let absent = Operand::absent(key_stats.dtype, 0);
    let own_sums = |sums: Operand| sums.batch(block.batch.clone()).heads(block.heads.clone());
    let has_heads = part.problem.heads > 0;
    let kernel = ListKeys {
        key_sums: Input::of_heads(key_sums.map_or(absent, own_sums)),
        key_stats: Output::of_rows(if has_heads { block.rows_of(key_stats) } else { absent }),
        key_tokens: Output::of_rows(key_tokens.part(block.key_rows(block.queries.clone(), 1))),
        statistics: if has_heads { key_stats.shape[3] } else { 0 },
        has_sums: key_sums.is_some(),
        whole_group: block.group,
        recent: config.window.map_or(1 << 31, |window| window - 1),
        sequence: Sequence::new(&pass),
        tokens: KeyTokens::new(&pass),
    };
    Dispatch::new(source!("cache/list_keys"), Grid::of_items(block.rows()), &kernel)
}
