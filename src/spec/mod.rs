//! What to compute, as plain data, and every check on it. No backend is known here.

mod attention;
mod cache;
mod chunk;
mod dropout;
mod dtype;
mod gradients;
mod head_totals;
mod inputs;
mod keys;
mod layout;
mod mask;
mod measure;
mod output;
mod packing;
mod partial;
mod partial_bytes;
mod problem;
pub(crate) mod record;
mod rope;
mod rope_scaling;
mod stats;
mod summary;
mod tensor;
mod values;
mod variants;

pub use attention::Attention;
pub use cache::{CacheConfig, CacheType};
pub use dtype::{DType, Element, Float};
pub use gradients::Gradients;
pub use head_totals::{HeadTotals, RowFigures};
pub use inputs::Inputs;
pub use layout::Layout;
pub use mask::Mask;
pub use measure::{Measure, Temperatures};
pub use output::{Output, PassedOver};
pub use partial::Partial;
pub use rope::Rope;
pub use rope_scaling::{Llama3Scaling, YarnScaling};
pub use stats::Stats;
pub use summary::HeadSummary;
pub use tensor::Tensor;

pub(crate) use attention::MAX_POSITION;
pub(crate) use chunk::{Arrival, Chunk, Step};
pub(crate) use dropout::Dropout;
pub(crate) use gradients::{Backward, PairTensor};
pub(crate) use keys::{KeyPlaces, SCALED_FEATURES};
pub(crate) use measure::{CheckedMeasure, search};
pub(crate) use output::Span;
pub(crate) use packing::Packing;
pub(crate) use problem::{Operation, Problem};
pub(crate) use tensor::{Data, each_array};
pub(crate) use values::Request;

/// A bias this far below the largest that its query otherwise sees hides its key.
pub(crate) const HIDING_GAP: f32 = 9000.0;

/// A bias or a given score of this type hides its key at or below this, whatever the others are.
pub(crate) fn hiding_value(dtype: DType) -> f32 {
    if dtype == DType::F16 { half::f16::MIN.to_f32() } else { -1e8 }
}
