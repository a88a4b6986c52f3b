//! Keys in shards.

use crate::{LN_3, assert_near};
use attnscope::ndarray::array;
use attnscope::{Attention, Cpu, Inputs, Partial, Reference, Result, Stats};
use pollster::block_on;

#[test]
fn shards_from_two_backends() -> Result<()> {
    let attention = Attention::new().softmax_1().stats(Stats::SINK_MASS);
    let shard = |k: f32, v: f32| Inputs::new(array![[1.0f32]], array![[k]], array![[v]]);
    let first: Partial = attention.partial(&Cpu, &shard(0.0, 5.0), 0, 2)?;
    let second = block_on(attention.partial_async(&Reference, &shard(LN_3, 10.0), 1, 2))?;
    assert!(second.keys().iter().cloned().flatten().eq([1]));

    let parts = [second, first];
    let merged = [attnscope::merge(&Cpu, &parts)?, block_on(attnscope::merge_async(&Cpu, &parts))?];
    for result in [
        attnscope::finish(&Cpu, &parts)?,
        attnscope::finish(&Cpu, &merged[..1])?,
        block_on(attnscope::finish_async(&Cpu, &merged[1..]))?,
    ] {
        // The keys weigh 1/5 and 3/5, and the sink joins once.
        assert_near(result.out::<f32>()?, &[7.0]);
        assert_near(result.sink_mass()?, &[0.2]);
    }
    Ok(())
}
