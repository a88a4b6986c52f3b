//! Where a browser differs: it reports errors late, and is stricter about shared buffers.

use attnscope::{Attention, DeviceTensor, Error, Expected, Gpu, Inputs, Layout, Output, Stats};
use attnscope_test_support::Owned;
use attnscope_test_support::default_limits::calls::tiled;
use attnscope_test_support::default_limits::operations::{Verdict, passes};
use attnscope_test_support::inputs::{every_option, weights};

pub const FAULTS: [&str; 5] = [
    "tensors apart in one buffer run",
    "tensors side by side in one buffer are refused",
    "a late validation error comes with the results",
    "a destroyed device is an error",
    "a device destroyed during a call is an error",
];

pub async fn fault(name: &str, gpu: &Gpu) -> Verdict {
    match FAULTS.iter().position(|known| *known == name) {
        Some(0) => in_one_buffer(gpu, 256).await,
        Some(1) => match in_one_buffer(gpu, 0).await {
            Err(error) if error.to_string().contains("buffers of their own") => Ok(()),
            other => Err(format!("expected advice on buffers, found {other:?}").into()),
        },
        Some(2) => late_error(gpu).await,
        Some(3) => destroyed(false).await,
        Some(4) => destroyed(true).await,
        _ => Err(format!("no fault is named {name:?}").into()),
    }
}

/// Every input is then declared writable, which WGSL counts as not uniform.
async fn in_one_buffer(gpu: &Gpu, gap: u64) -> Verdict {
    let (attn, host) = (every_option().stats(Stats::all().per_row()), tiled().every_tensor());
    let expected = Expected::strict(&attn, &host)?;
    let pool = gpu.zeros(Layout::new(attnscope::DType::F32, &[1 << 16]))?;
    let mut end = 16;
    let mut place = |layout: &Layout| {
        let offset = end;
        end += layout.bytes().next_multiple_of(16) + gap;
        DeviceTensor::new(pool.buffer().clone(), offset, layout.clone())
    };
    let mut encoder = gpu.device().create_command_encoder(&Default::default());
    let inputs = host.try_map(|_, tensor| {
        let from = gpu.upload(tensor)?;
        let (to, bytes) = (place(from.layout())?, from.layout().bytes().next_multiple_of(4));
        encoder.copy_buffer_to_buffer(
            from.buffer(),
            from.offset(),
            to.buffer(),
            to.offset(),
            bytes,
        );
        Ok::<_, Error>(to)
    })?;
    gpu.queue().submit([encoder.finish()]);

    let mut outputs = gpu.plan(&attn, &inputs)?.allocate_outputs()?;
    outputs.out = outputs.out.map(|out| place(out.layout())).transpose()?;
    for name in ["prefill", "decode"] {
        let plan = gpu.with_kernel(name.parse()?).plan(&attn, &inputs)?;
        gpu.submit(&plan.bind(&inputs, &outputs)?)?;
        passes(&plan.read_async(&outputs).await?, &expected)?;
    }
    Ok(())
}

async fn late_error(gpu: &Gpu) -> Verdict {
    let (attn, host) = (Attention::new(), quick_to_compile());
    let upload = || host.try_map(|_, tensor| gpu.upload(tensor));
    let run = async |inputs: &Inputs<DeviceTensor>| {
        let plan = gpu.plan(&attn, inputs)?;
        let outputs = plan.allocate_outputs()?;
        gpu.submit(&plan.bind(inputs, &outputs)?)?;
        plan.read_async(&outputs).await
    };
    let broken = upload()?;
    broken.weights.as_ref().ok_or("weights")?.buffer().destroy();
    is_device_error(run(&broken).await, "destroyed")?;
    passes(&run(&upload()?).await?, &Expected::strict(&attn, &host)?)
}

async fn destroyed(during_the_call: bool) -> Verdict {
    let (attn, host, gpu) = (Attention::new(), quick_to_compile(), super::open().await?);
    if during_the_call {
        // This runs once the call first waits.
        let device = gpu.device().clone();
        wasm_bindgen_futures::spawn_local(async move { device.destroy() });
    } else {
        gpu.device().destroy();
    }
    for _ in 0..2 {
        is_device_error(attn.run_async(&gpu, &host).await, "lost")?;
    }
    passes(&attn.run_async(&super::open().await?, &host).await?, &Expected::strict(&attn, &host)?)
}

fn quick_to_compile() -> Owned {
    Inputs::from_weights(weights(1, &[3, 5], 1.0))
}

fn is_device_error(result: attnscope::Result<Output>, word: &str) -> Verdict {
    match result {
        Err(error @ Error::Device { .. }) if error.to_string().contains(word) => Ok(()),
        other => Err(format!("expected a device error that says {word:?}, found {other:?}").into()),
    }
}
