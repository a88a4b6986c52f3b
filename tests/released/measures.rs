//! Views of the weights, and a target entropy.

use crate::{ENTROPY, LN_3, assert_near};
use attnscope::ndarray::Array2;
use attnscope::{Attention, Cpu, Inputs, Mask, Measure, Result, Temperatures};
use pollster::block_on;

#[test]
fn measures() -> Result<()> {
    let x = Array2::<f32>::zeros((2, 1));
    let (causal, inputs) = (Attention::new().mask(Mask::causal()), Inputs::from_qk(&x, &x));
    let own_key = Attention::new().mask(Mask::causal().window(1));
    for (measure, expected) in [
        (Measure::Weights { heads: 0..1, queries: 1..2 }, [0.5, 0.5]),
        (Measure::PooledWeights { rows: 1, columns: 2 }, [0.75, 0.25]),
        (Measure::TotalVariation(own_key), [0.0, 0.5]),
    ] {
        assert_near(&causal.measure(&Cpu, &inputs, &measure)?, &expected);
        assert_near(&block_on(causal.measure_async(&Cpu, &inputs, &measure))?, &expected);
    }
    Ok(())
}

#[test]
fn a_target_entropy() -> Result<()> {
    let (attention, inputs) = (Attention::new(), Inputs::from_scores(vec![0.0, 2.0 * LN_3]));
    let solved: Temperatures = attention.solve_temperature(&Cpu, &inputs, ENTROPY)?;
    assert_near(&solved.temperature, &[2.0]);
    assert_near(&solved.entropy, &[ENTROPY]);
    // Two keys cannot pass ln 2.
    let too_high = block_on(attention.solve_temperature_async(&Cpu, &inputs, 1.0))?;
    assert_eq!((solved.unreached, too_high.unreached), (0, 1));
    Ok(())
}
