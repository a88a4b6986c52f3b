//! Every kernel and operation at WebGPU's default limits, with no optional feature.

use crate::device::engine_gpu;
use crate::support::default_limits::calls;
use crate::support::default_limits::operations::{
    OPERATIONS, mask_tiles_of_a_plan, on_every_kernel, operation,
};
use crate::support::inputs::{Shape, every_option};
use attnscope::Stats;
use pollster::block_on;

#[test]
fn every_kind_of_call_is_right_on_every_kernel() {
    for (name, attn, inputs) in calls::calls() {
        block_on(on_every_kernel(engine_gpu(), &attn, &inputs))
            .unwrap_or_else(|error| panic!("{name}: {error}"));
    }
}

#[test]
fn every_other_operation_is_right() {
    for name in OPERATIONS {
        block_on(operation(name, engine_gpu())).unwrap_or_else(|error| panic!("{name}: {error}"));
    }
    block_on(mask_tiles_of_a_plan(engine_gpu())).unwrap();
}

/// Past the sizes that a software driver unrolls, the per-key pass is the one that hardware gets.
#[test]
fn per_key_statistics_fit_at_head_size_512() {
    let inputs = Shape::new(9, 40).features(512, 512).every_tensor();
    block_on(on_every_kernel(engine_gpu(), &every_option().stats(Stats::all()), &inputs)).unwrap();
}
