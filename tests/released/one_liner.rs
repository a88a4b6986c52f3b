//! The calls that need no options.

use crate::{ENTROPY, LN_3, assert_near};
use attnscope::ndarray::{Array2, array};
use attnscope::{Attention, Cpu, Inputs, Result};

#[test]
fn attention() -> Result<()> {
    let (q, k, v) = (array![[1.0]], array![[0.0], [LN_3]], array![[4.0], [8.0]]);
    let out: Array2<f32> = attnscope::attention(&q, &k, &v)?;
    assert_near(&out, &[7.0]);
    Ok(())
}

#[test]
fn softmax_and_entropy() -> Result<()> {
    let softmax = Attention::new().softmax(&Cpu, vec![0.0, LN_3])?;
    assert_near(softmax.weights()?, &[0.25, 0.75]);
    assert_near(&attnscope::row_entropy(&Cpu, softmax.weights()?)?, &[ENTROPY]);

    let given = Attention::default().run(&Cpu, &Inputs::from_weights(vec![0.75f32, 0.25]))?;
    assert_near(given.entropy()?, &[ENTROPY]);
    Ok(())
}
