//! The same input, device and kernel give the same bits.

use crate::support::backends::backends;
use crate::support::inputs::{Shape, every_option, weights};
use crate::support::runs::assert_same_bits;
use attnscope::{Attention, DType, Inputs};

#[test]
fn every_run_gives_the_same_bits_even_beside_other_threads() {
    let (tiled, split) = (Shape::new(131, 203).heads(4, 2), Shape::new(2, 9000).heads(4, 2));
    for (attn, inputs) in [
        (every_option(), tiled.every_tensor()),
        (every_option(), tiled.dtype(DType::F16).every_tensor()),
        (every_option(), split.every_tensor()),
        (every_option(), split.with_every_tensor(split.scores())),
        (Attention::new(), Inputs::from_weights(weights(1, &[3, 9000], 1.0))),
    ] {
        for (name, backend) in backends(&attn, &inputs) {
            let run = || attn.run(&*backend, &inputs).unwrap();
            let first = run();
            std::thread::scope(|scope| {
                for _ in 0..3 {
                    scope.spawn(|| assert_same_bits(&name, &run(), &first));
                }
            });
        }
    }
}
