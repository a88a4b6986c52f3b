//! Pages, packed sequences, stored types and wide heads in plain calls. Each is held to the
//! reference's results for a dense batch that has the same sequences.

mod errors;
mod measures;
mod offsets;
mod places;
mod types;

use crate::support::Owned;
use crate::support::inputs::every_option;
use crate::support::runs::run_everywhere;
use crate::support::serving::{KEY_LENGTHS, QUERY_LENGTHS, batch, packed_rows, ragged};
use attnscope::ndarray::{ArrayD, Axis, s};
use attnscope::{Attention, Expected, Output, Stats, Tensor};

const EVERY_STATISTIC: Stats = Stats::all().difference(Stats::WEIGHTS);

/// Every option, and the statistics that every kernel gives for packed sequences too.
fn per_row() -> Attention {
    every_option().stats(Stats::all().per_row())
}

/// With every tensor that packed sequences may have.
fn packable(main: Owned) -> Owned {
    let mut inputs = ragged(batch().with_every_tensor(main));
    (inputs.mask, inputs.bias) = (None, None);
    inputs
}

/// Runs `served` on every backend and kernel.
#[track_caller]
fn assert_like_dense(attn: &Attention, served: &Owned, dense: &Owned) {
    let expected = Expected::strict(attn, dense).unwrap();
    for (label, output) in run_everywhere(attn, served).0 {
        assert_passes_as_dense(&label, &output, served, &expected);
    }
}

#[track_caller]
fn assert_passes_as_dense(label: &str, output: &Output, served: &Owned, expected: &Expected<'_>) {
    let results = output.iter().map(|(name, found)| {
        let exact = expected.get(name).unwrap().mapv(|x| x as f32);
        let values = match (name, served.query_starts.is_some()) {
            (_, false) | ("head_summary", _) => found.to_f32(),
            ("key_mass" | "visible_queries", _) if served.page_table.is_some() => found.to_f32(),
            ("key_mass" | "visible_queries", _) => unpacked(&found.to_f32(), KEY_LENGTHS, exact),
            ("width_by_position", _) => {
                let (found, queries) = (found.to_f32(), batch().queries);
                assert!(found.slice(s![.., queries..]).iter().all(|&x| x == 0.0), "{label}");
                found.slice(s![.., ..queries]).into_dyn().to_owned()
            }
            _ => unpacked(&found.to_f32(), QUERY_LENGTHS, exact),
        };
        (name, Tensor::from(values).cast(found.dtype()))
    });
    let validation = expected.check(results).unwrap();
    assert!(validation.passed(), "{label}\n{validation}");
}

/// Puts each packed row in its place in `dense`, whose other rows are all padding.
#[track_caller]
fn unpacked(packed: &ArrayD<f32>, lengths: [usize; 6], mut dense: ArrayD<f32>) -> ArrayD<f32> {
    let rows = packed_rows(lengths);
    assert_eq!(packed.len_of(Axis(1)), rows.len());
    for (found, (sequence, row)) in packed.axis_iter(Axis(1)).zip(rows) {
        dense.index_axis_mut(Axis(0), sequence).index_axis_mut(Axis(1), row).assign(&found);
    }
    dense
}

/// With the f32 values that `k` and `v` stand for.
fn widened(mut inputs: Owned) -> Owned {
    for (tensor, scale) in
        [(&mut inputs.k, inputs.k_scale.take()), (&mut inputs.v, inputs.v_scale.take())]
    {
        let mut values = tensor.as_ref().unwrap().to_f32();
        if let Some(scale) = scale.map(|scale| scale.to_f32()) {
            let mut blocks = values.shape().to_vec();
            blocks[3] = blocks[3].div_ceil(32);
            let scale = scale.broadcast(blocks).unwrap();
            for (at, value) in values.indexed_iter_mut() {
                *value *= scale[[at[0], at[1], at[2], at[3] / 32]];
            }
        }
        *tensor = Some(values.into());
    }
    inputs
}
