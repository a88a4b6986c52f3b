//! What a private change could take away unseen: `Send`, `Sync` and the derived traits.

use crate::assert_near;
use attnscope::analysis::*;
use attnscope::*;
use std::fmt::Debug;
use std::hash::Hash;

macro_rules! all_are {
    ($bounds:path: $($type:ty),*) => {
        const _: () = {
            const fn check<T: $bounds + Debug + Send + Sync>() {}
            $(check::<$type>();)*
        };
    };
}

all_are!(Sized: Stream, KvCache, CacheStep, Expected<'static>, Box<dyn Backend>);
all_are!(Clone: Gpu, Plan, Bound, DeviceTensor, Outputs, Output, Partial, Temperatures, Validation);
all_are!(Clone: Attention, CacheConfig, Rope, Measure, Layout, Tensor<'static>, Inputs<Layout>);
all_are!(Clone: Error, Check, CollapseMonitor, CollapseRule, SinkRule);
all_are!(Copy: Cpu, Reference, SimdLevel, Kernel, Mask, Stats, DType, HeadSummary);
all_are!(Copy: Alert, AlertKind, Sink, Span, TemperatureRule);
all_are!(PartialEq: Attention, CacheConfig, Rope, Measure, CollapseRule, SinkRule, Sink, Alert);
all_are!(Eq: Error, Mask, Stats, DType, Layout, Kernel, SimdLevel, TemperatureRule);
all_are!(Hash: Stats, DType, Layout, Kernel, SimdLevel);
all_are!(Default: Cpu, Reference, Stats, CollapseMonitor, CollapseRule, SinkRule);

#[test]
fn a_call_can_move_to_another_thread() -> Result<()> {
    let call = async {
        let inputs = Inputs::from_scores(vec![0.0f32; 2]);
        Attention::new().run_async(&Cpu, &inputs).await
    };
    let result = std::thread::spawn(|| pollster::block_on(call)).join().unwrap()?;
    assert_near(result.weights()?, &[0.5, 0.5]);
    Ok(())
}

/// It only has to compile.
fn _every_future_is_send(
    gpu: &Gpu,
    plan: &Plan,
    step: &CacheStep,
    stream: &mut Stream,
    tensor: &DeviceTensor,
) {
    fn is_send(_: impl Send) {}
    let (attn, inputs, outputs) = (Attention::new(), Inputs::default(), Outputs::default());
    is_send(attn.run_batch_async(gpu, &[]));
    is_send(attn.measure_async(gpu, &inputs, &Measure::PooledWeights { rows: 1, columns: 1 }));
    is_send(attn.solve_temperature_async(gpu, &inputs, 1.0));
    is_send(attn.partial_async(gpu, &inputs, 0, 1));
    is_send((merge_async(gpu, &[]), finish_async(gpu, &[])));
    is_send((
        Gpu::new_async(),
        Gpu::adapters_async(),
        Gpu::from_adapter_async(&Gpu::adapters()[0]),
    ));
    is_send((gpu.download_async(tensor), step.read_async()));
    is_send((plan.read_async(&outputs), plan.read_head_summaries_async(&outputs)));
    is_send(stream.push_async(&attn, &inputs));
}
