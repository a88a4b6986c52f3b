//! In a cache, functions and dropout are given the tokens' places in their streams.

use super::variants_alone;
use crate::cache::{SHAPE, config, feed};
use crate::support::backends::default_backends;
use crate::support::inputs::normal;
use crate::support::variants::with_tables;
use attnscope::ndarray::Axis;
use attnscope::{Expected, Mask, Reference, Stream};

#[test]
fn a_window_gives_the_results_of_a_plain_call() {
    let (shape, attn) = (SHAPE(150), variants_alone());
    let inputs = with_tables(shape, 60, shape.qkv());
    let plain = attn.clone().mask(Mask::causal().window(21).keep_first(3));
    let expected = Expected::strict(&plain, &inputs).unwrap();
    for (name, backend) in default_backends() {
        for size in [1, 37] {
            let results = feed(&*backend, &config().window(21).keep_first(3), &attn, &inputs, size);
            let validation = expected.check(results).unwrap();
            assert!(validation.passed(), "{name}, chunks of {size}\n{validation}");
        }
    }
}

#[test]
fn heavy_keys_and_a_bias_follow_the_reference() {
    let (shape, attn) = (SHAPE(96), variants_alone());
    let inputs = with_tables(shape, 70, shape.qkv()).bias(normal(1, &[12]) * 2.0);
    let config = config().window(6).keep_first(2).keep_heavy(9);
    let exact = feed(&Reference, &config, &attn, &inputs, 8);
    for (name, backend) in default_backends().into_iter().skip(1) {
        for ((result, found), (_, exact)) in
            feed(&*backend, &config, &attn, &inputs, 8).iter().zip(&exact)
        {
            let errors = found.to_f32() - exact.to_f32();
            assert!(errors.iter().all(|error| error.abs() < 3e-5), "{name}: `{result}`");
        }
    }
}

#[test]
fn a_packed_step_gives_each_sequence_its_own_number() {
    let (shape, attn) = (SHAPE(20), variants_alone());
    let inputs = with_tables(shape, 7, shape.qkv());
    let second = inputs.try_map(|name, tensor| {
        let second = || tensor.to_f32().index_axis_move(Axis(0), 1).into();
        Ok::<_, ()>(if matches!(name, "q" | "k" | "v") { second() } else { tensor.clone() })
    });
    let whole = attn.clone().mask(Mask::causal()).run(&Reference, &inputs).unwrap();
    let exact = whole.into_out::<f32>().unwrap().index_axis_move(Axis(0), 1);
    for (name, backend) in default_backends() {
        let mut stream = Stream::new(&*backend, &config()).unwrap();
        let output = stream.push_packed(&attn, second.as_ref().unwrap(), &[(1, 20)]).unwrap();
        let errors = &output.out::<f32>().unwrap() - &exact;
        assert!(errors.iter().all(|error| error.abs() < 1e-5), "{name}");
    }
}
