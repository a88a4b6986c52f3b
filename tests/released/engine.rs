//! An engine with its own device, buffer and encoder.

use crate::{ENTROPY, LN_3, assert_near};
use attnscope::{
    Attention, Bound, DType, DeviceTensor, Gpu, Inputs, Kernel, Layout, Outputs, Plan, Result,
    Stats, wgpu,
};
use pollster::block_on;
use wgpu::util::DeviceExt;

#[test]
fn on_a_borrowed_device() -> Result<()> {
    let adapter: wgpu::Adapter = Gpu::adapters().remove(0);
    let (device, queue) = block_on(adapter.request_device(&Default::default())).unwrap();
    let gpu = Gpu::from_wgpu(device.clone(), queue.clone())?;
    assert!(gpu.device() == &device && gpu.queue() == &queue);

    // q, two keys, two values, and room for `out`.
    let buffer = device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
        label: None,
        contents: [1.0, 0.0, LN_3, 4.0, 8.0, 0.0].map(f32::to_ne_bytes).as_flattened(),
        usage: wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC,
    });
    let all = DeviceTensor::new(buffer.clone(), 0, Layout::new(DType::F32, &[1, 6]))?;
    let rows = |range| all.permute(&[1, 0])?.slice(0, range);
    let (inputs, out) = (Inputs::new(rows(0..1)?, rows(1..3)?, rows(3..5)?), rows(5..6)?);
    assert_eq!((out.buffer(), out.offset(), out.layout().shape()), (&buffer, 20, &[1, 1][..]));

    let attention = Attention::new().stats(Stats::ENTROPY | Stats::LSE);
    let plan: Plan = gpu.plan(&attention, &inputs)?;
    let layouts: Outputs<Layout> = plan.output_layouts();
    let mut outputs: Outputs = Outputs::default();
    outputs.out = Some(out.clone());
    outputs.stats = Some(gpu.zeros(layouts.stats.unwrap())?);
    let layer: Bound = plan.bind(&inputs, &outputs)?;

    let compiled: u64 = gpu.pipelines_compiled();
    let mut encoder = device.create_command_encoder(&Default::default());
    layer.record(&mut encoder);
    queue.submit([encoder.finish()]);
    assert_near(&gpu.download(&out)?.to_f32(), &[7.0]);
    let stats = gpu.download(outputs.stats.as_ref().unwrap())?;
    assert_near(&stats.to_f32(), &[ENTROPY, 4f32.ln()]);

    assert!(layer.submissions().into_iter().flatten().eq(0..layer.steps()));
    for steps in layer.submissions() {
        let mut encoder = device.create_command_encoder(&Default::default());
        layer.record_steps(steps, &mut encoder)?;
        queue.submit([encoder.finish()]);
    }
    let entropy = plan.statistic(&outputs, Stats::ENTROPY)?;
    assert_near(&block_on(gpu.download_async(&entropy))?.to_f32(), &[ENTROPY]);
    assert_eq!(gpu.pipelines_compiled(), compiled);
    assert!(layer.extra_bytes() < 1 << 26);
    Ok(())
}

#[test]
fn results_that_stay_on_the_device() -> Result<()> {
    let gpu = Gpu::new()?;
    let inputs = Inputs::from_scores(gpu.upload(vec![0.0, LN_3])?);
    let stats = Stats::KEY_MASS | Stats::HEAD_SUMMARY | Stats::WIDTH_BY_POSITION;
    let plan = gpu.plan(&Attention::new().stats(stats), &inputs)?;
    let outputs = plan.allocate_outputs()?;
    gpu.submit(&plan.bind(&inputs, &outputs)?)?;

    let read = |tensor: &Option<DeviceTensor>| gpu.download(tensor.as_ref().unwrap());
    assert_near(&read(&outputs.weights)?.to_f32(), &[0.25, 0.75]);
    assert_near(&read(&outputs.key_stats)?.to_f32(), &[0.25, 0.75]);
    assert_near(&read(&outputs.width_by_position)?.to_f32(), &[ENTROPY.exp()]);
    assert_eq!(read(&outputs.head_summary)?.shape(), [1, 8]);
    let heads = plan.read_head_summaries(&outputs)?;
    assert_near(&[heads[0].mean_entropy], &[ENTROPY]);
    assert_eq!(block_on(plan.read_head_summaries_async(&outputs))?, heads);
    Ok(())
}

#[test]
fn choosing_an_adapter_and_a_kernel() -> Result<()> {
    let adapter = block_on(Gpu::adapters_async()).remove(0);
    let gpu = Gpu::from_adapter(&adapter)?;
    assert_eq!(Gpu::hardware()?.is_none(), gpu.is_software());
    // SAFETY: no kernel runs on that device.
    let with_matrices = unsafe { Gpu::from_adapter_with_matrices(&adapter) }?;
    for other in
        [with_matrices, block_on(Gpu::new_async())?, block_on(Gpu::from_adapter_async(&adapter))?]
    {
        assert_eq!(other.info().name, adapter.get_info().name);
    }

    let inputs = Inputs::<Layout>::from_weights(Layout::new(DType::F32, &[2]));
    let kernel: Kernel = gpu.kernels_for(&Attention::new(), &inputs)?[0];
    assert!(gpu.kernels().contains(&kernel) && !kernel.summary().is_empty());
    let plan = gpu.with_kernel(kernel).plan(&Attention::new(), &inputs)?;
    assert_eq!(plan.kernel().parse::<Kernel>()?, kernel);
    let shaders: Vec<(String, String)> = plan.wgsl();
    assert!(shaders[0].1.contains("@compute"));
    Ok(())
}
