//! Launches `shaders/measures/summarise.wgsl`.

use crate::gpu::dispatch::{Call, Dispatch, Input, Operand, Output, interface};
use crate::gpu::kernels::common::{Lanes, Sequence, SoftmaxOptions, StatisticsTable};
use crate::gpu::shader::source;
use crate::spec::{HeadSummary, Stats};

interface! {
    struct Summarise {
        bindings {
            statistics: Input,
            summary: Output,
        }
        params {
            /// The columns of `statistics`.
            computed: Stats,
        }
        constants {
            by_position: bool,
            least_share: f32,
        }
        shared {
            sequence: Sequence,
            options: SoftmaxOptions,
            table: StatisticsTable,
            lanes: Lanes,
        }
    }
}

/// `summary` has a row for each head: its `HeadSummary`, or its width at each position.
pub fn dispatch(
    call: &Call<'_>,
    statistics: Operand,
    summary: Operand,
    by_position: bool,
) -> Dispatch {
    let [batch, heads, queries, _] = call.block.shape(1);
    let (items, rows) = if by_position {
        (heads * queries, call.problem.sequences())
    } else {
        (heads, batch * queries)
    };
    let kernel = Summarise {
        statistics: Input::of_rows(statistics),
        summary: Output::of_rows(summary),
        computed: call.wanted,
        by_position,
        least_share: HeadSummary::LEAST_SHARE,
        sequence: Sequence::new(&call.without_keys().pass(&call.block, &call.problem.held_keys, 1)),
        options: SoftmaxOptions::new(call, &call.block),
        table: StatisticsTable,
        lanes: Lanes::sharing(rows),
    };
    Dispatch::new(source!("measures/summarise"), kernel.lanes.grid(items), &kernel)
}
