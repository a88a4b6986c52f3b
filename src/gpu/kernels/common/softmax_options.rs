//! What `shaders/common/softmax_options.wgsl` takes.

use crate::gpu::dispatch::{Block, Call, PackedList, PackedView, interface};

interface! {
    /// Each row's temperature and sink.
    pub struct SoftmaxOptions {
        params {
            temperatures: PackedView,
            /// Used without `temperatures`.
            temperature: f32,
            sinks: PackedList,
            /// Used without `sinks`; -inf for none.
            sink: f32,
        }
    }
}

impl SoftmaxOptions {
    pub fn new(call: &Call<'_>, block: &Block) -> Self {
        let options = &call.problem.options;
        Self {
            temperatures: block.packed_rows(call.packed.temperature),
            temperature: options.temperature.unwrap_or(1.0),
            sinks: PackedList(call.packed.sink),
            sink: options.sink(),
        }
    }
}
