//! Keys that share a large offset cost no accuracy, wherever and however they are stored. Centring
//! adds four features, so with 12 the GPU runs the shaders of other tests.

use super::places::shards;
use super::{assert_passes_as_dense, widened};
use crate::support::Owned;
use crate::support::backends::default_backends;
use crate::support::gradients::with_gradients;
use crate::support::inputs::{normal, plain};
use crate::support::runs::{assert_close, assert_passes};
use crate::support::serving::{batch, packed, paged, ragged};
use attnscope::ndarray::{arr0, s};
use attnscope::{Attention, Cpu, DType, Expected, Mask, Measure, Reference, Tensor, finish};

fn causal() -> Attention {
    plain().mask(Mask::causal())
}

/// Each sequence and KV head has an offset of its own, but for the keys that two of them share.
fn with_offsets(size: f32) -> Owned {
    let mut inputs = batch().features(12, 16).qkv();
    let k = inputs.k.unwrap().to_f32() + normal(20, &[6, 2, 1, 12]) * size;
    inputs.k = Some(k.into());
    ragged(inputs)
}

#[test]
fn packed_and_paged_calls_keep_the_accuracy_table() {
    let dense = with_offsets(3000.0);
    let expected = Expected::strict(&causal(), &dense).unwrap();
    for served in [paged(dense.clone(), 5), packed(dense.clone()), packed(paged(dense.clone(), 5))]
    {
        for (name, backend) in default_backends() {
            let output = causal().run(&*backend, &served).unwrap();
            assert_passes_as_dense(&name, &output, &served, &expected);
        }
        let partial = |(part, first, total)| causal().partial(&Cpu, &part, first, total).unwrap();
        let parts: Vec<_> = shards(&served, 5).into_iter().map(partial).collect();
        assert_passes_as_dense("in parts", &finish(&Cpu, &parts).unwrap(), &served, &expected);
    }
}

#[test]
fn so_do_scaled_keys_and_their_measures() {
    let mut dense = batch().features(12, 16).qkv();
    let mut k = dense.k.unwrap().to_f32() * 2.0;
    // Half of the features are the offset, and only those meet large queries.
    k.slice_mut(s![.., .., .., ..6]).fill(101.0);
    let mut q = dense.q.unwrap().to_f32();
    q.slice_mut(s![.., .., .., ..6]).mapv_inplace(|x| 300.0 * x);
    (dense.q, dense.k) = (Some(q.into()), Some(Tensor::from(k).cast(DType::I8)));
    let dense = ragged(dense.k_scale(arr0(0.75f32)));
    let (served, wide) = (paged(dense.clone(), 16), widened(dense));
    let expected = Expected::strict(&causal(), &wide).unwrap();
    assert_passes("i8", &causal().run(&Cpu, &served).unwrap(), &expected);

    let measure = Measure::Weights { heads: 0..4, queries: 0..36 };
    let exact = causal().measure(&Reference, &wide, &measure).unwrap().mapv(f64::from);
    assert_close(
        "weights",
        &causal().measure(&Cpu, &served, &measure).unwrap().into(),
        &exact,
        1e-5,
    );
}

#[test]
fn so_do_the_gradients_of_mixed_types() {
    let mut inputs = with_offsets(300.0);
    (inputs.k, inputs.v) =
        (inputs.k.map(|k| k.cast(DType::F16)), inputs.v.map(|v| v.cast(DType::BF16)));
    let inputs = with_gradients(inputs);
    let output = causal().run(&Cpu, &inputs).unwrap();
    let types = ["out", "d_q", "d_k", "d_v"].map(|name| output.get(name).unwrap().dtype());
    assert_eq!(types, [DType::F32, DType::F32, DType::F16, DType::BF16]);
    assert_passes("mixed types", &output, &Expected::strict(&causal(), &inputs).unwrap());
}
