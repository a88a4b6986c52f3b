//! Many calls of unequal lengths in one submission.

use crate::support::Owned;
use crate::support::backends::{backends, default_backends, gpu};
use crate::support::inputs::{Shape, WITH_WEIGHTS, every_option, plain};
use crate::support::runs::{assert_passes, assert_same_bits};
use attnscope::{Attention, DType, Expected, Output};

const LENGTHS: [(usize, usize); 7] =
    [(5, 5), (1, 1100), (0, 9), (130, 131), (3, 0), (1, 8200), (17, 40)];

fn requests(make: impl Fn(Shape) -> Owned) -> Vec<Owned> {
    let shapes =
        LENGTHS.map(|(queries, keys)| Shape::new(queries, keys).heads(4, 2).seed(keys as u64));
    shapes.map(make).into()
}

/// On hardware a call alone splits even a window's keys, to fill the device, which a batch does already.
pub fn is_split_alike_in_a_batch(output: &Output, inputs: &Owned) -> bool {
    let is_long = |x: &attnscope::Tensor<'_>| x.shape()[2] >= 128;
    output.backend() != "gpu"
        || gpu().is_software()
        || !inputs.q.iter().chain(&inputs.k).any(is_long)
}

#[test]
fn a_batch_of_unequal_lengths_equals_single_calls() {
    let attn = every_option();
    for batch in [
        requests(|shape| shape.every_tensor()),
        requests(|shape| shape.with_every_tensor(shape.scores())),
    ] {
        for (name, backend) in backends(&attn, &batch[0]) {
            let outputs = attn.run_batch(&*backend, &batch).unwrap();
            assert_eq!(outputs.len(), batch.len(), "{name}");
            for (index, (inputs, output)) in batch.iter().zip(&outputs).enumerate() {
                let label = format!("{name}, request {index}");
                assert_passes(&label, output, &Expected::strict(&attn, inputs).unwrap());
                if is_split_alike_in_a_batch(output, inputs) {
                    assert_same_bits(&label, output, &attn.run(&*backend, inputs).unwrap());
                }
            }
        }
    }
}

#[test]
fn a_batch_may_mix_types_and_operations() {
    let (attn, shape) = (Attention::new().stats(WITH_WEIGHTS), Shape::new(9, 70));
    let batch = [shape.qkv(), shape.scores(), shape.dtype(DType::F16).qkv(), shape.seed(1).qkv()];
    for (name, backend) in default_backends() {
        let outputs = attn.run_batch(&*backend, &batch).unwrap();
        assert_eq!(outputs.len(), batch.len(), "{name}");
        for (inputs, output) in batch.iter().zip(&outputs) {
            assert_passes(&name, output, &Expected::strict(&attn, inputs).unwrap());
        }
    }
}

#[test]
fn an_empty_batch_has_no_results() {
    for (name, backend) in default_backends() {
        assert!(plain().run_batch(&*backend, &[]).unwrap().is_empty(), "{name}");
    }
}

#[test]
fn an_error_says_which_request_is_at_fault() {
    let mut batch = requests(|shape| shape.qkv());
    batch[3].key_lengths = Some(vec![132].into());
    for (name, backend) in default_backends() {
        let message = plain().run_batch(&*backend, &batch).unwrap_err().to_string();
        assert!(
            message.contains("`key_lengths`") && message.contains("request 3"),
            "{name}: {message}"
        );
    }
}
