//! Work on device tensors, which stands or falls together.

use crate::driver::{assert_is_lost, dropping, on_dropping_driver, plain_gpu, sweep};
use crate::support::inputs::{Shape, plain};
use crate::support::runs::assert_passes;
use attnscope::ndarray::{Array4, array};
use attnscope::{
    Bound, CacheConfig, DType, Expected, Gpu, Inputs, KvCache, Outputs, Plan, Result, wgpu,
};
use std::thread;

fn encoder(gpu: &Gpu) -> wgpu::CommandEncoder {
    gpu.device().create_command_encoder(&Default::default())
}

fn submit(gpu: &Gpu, record: impl FnOnce(&mut wgpu::CommandEncoder)) {
    let mut encoder = encoder(gpu);
    record(&mut encoder);
    gpu.queue().submit([encoder.finish()]);
}

fn shape() -> Shape {
    Shape::new(5, 5).features(4, 4)
}

fn prepare(gpu: &Gpu) -> (Plan, Outputs, Bound) {
    let inputs = shape().qkv().try_map(|_, tensor| gpu.upload(tensor)).unwrap();
    let plan = gpu.plan(&plain(), &inputs).unwrap();
    let outputs = plan.allocate_outputs().unwrap();
    let bound = plan.bind(&inputs, &outputs).unwrap();
    (plan, outputs, bound)
}

/// Tokens whose scores are all 0, so that a query gets the mean of the cached values.
fn feed_cache(gpu: &Gpu, is_recorded: bool) -> Result<()> {
    let mut cache = KvCache::new(gpu, &CacheConfig::new(DType::F32, 1, 4))?;
    let push = |cache: &mut KvCache, value: f32| {
        let [zeros, v] =
            [0.0, value].map(|x| gpu.upload(Array4::from_elem((1, 1, 40, 4), x)).unwrap());
        let inputs = Inputs::new(&zeros, &zeros, &v);
        let mut step =
            cache.bind(&plain(), &inputs, &cache.allocate_outputs(&plain(), &inputs)?)?;
        if is_recorded {
            submit(gpu, |encoder| cache.record(&mut step, encoder).unwrap());
        } else {
            cache.submit(&mut step)?;
        }
        Result::Ok(step)
    };
    push(&mut cache, 100.0)?;
    submit(gpu, |encoder| cache.reset(0, encoder).unwrap());
    push(&mut cache, 1.0)?;
    // The cache grows for this one.
    let mean = push(&mut cache, 5.0)?.read()?.out::<f32>()?[[0, 0, 39, 0]];
    assert!((mean - 3.0).abs() < 1e-5, "{mean}");
    Ok(())
}

#[test]
fn a_step_that_the_cache_submitted_is_not_lost_unnoticed() {
    on_dropping_driver(|| assert_eq!(sweep(|| feed_cache(&plain_gpu(), false)), 5));
}

#[test]
fn a_step_that_the_caller_recorded_is_not_lost_unnoticed() {
    on_dropping_driver(|| assert_eq!(sweep(|| feed_cache(&plain_gpu(), true)), 5));
}

#[test]
fn a_move_that_is_made_again_is_not_lost_unnoticed() {
    on_dropping_driver(|| {
        sweep(|| {
            let gpu = plain_gpu();
            let mut cache = KvCache::new(&gpu, &CacheConfig::new(DType::F32, 1, 4))?;
            let ones = gpu.upload(Array4::<f32>::ones((1, 1, 40, 4)))?;
            let inputs = Inputs::new(&ones, &ones, &ones).query_lengths(gpu.upload(vec![40])?);
            let mut step =
                cache.bind(&plain(), &inputs, &cache.allocate_outputs(&plain(), &inputs)?)?;
            cache.submit(&mut step)?;
            // The cache grows in an encoder that is dropped.
            cache.record(&mut step, &mut encoder(&gpu))?;
            submit(&gpu, |encoder| cache.record(&mut step, encoder).unwrap());
            let output = step.read()?;
            assert_eq!(output.visible_keys()?[[0, 0, 39]], 80.0);
            assert!((output.out::<f32>()?[[0, 0, 39, 0]] - 1.0).abs() < 1e-5);
            Ok(())
        });
    });
}

#[test]
fn no_upload_or_download_is_lost_unnoticed() {
    on_dropping_driver(|| {
        sweep(|| {
            let gpu = plain_gpu();
            // More than the ledger has marks for.
            let tensors: Result<Vec<_>> = (0..70).map(|x| gpu.upload(array![x as f32])).collect();
            // Each download finds the last one's value in its buffer.
            for (x, tensor) in tensors?.iter().enumerate().step_by(23) {
                assert_eq!(gpu.download(tensor)?.to_f32()[0], x as f32);
            }
            Ok(())
        });
    });
}

#[test]
fn one_lost_run_among_many_ends_device_tensors_but_not_host_calls() {
    on_dropping_driver(|| {
        let (gpu, inputs) = (plain_gpu(), shape().qkv());
        let (plan, outputs, bound) = prepare(&gpu);
        let run = || submit(&gpu, |encoder| bound.record(encoder));
        run();
        assert_is_lost("a host call", dropping("all", || plain().run(&gpu, &inputs)).0);
        gpu.check_jobs().unwrap();

        dropping("submission 2", || (0..3).for_each(|_| run()));
        assert_is_lost("the check", gpu.check_jobs());
        run();
        assert_is_lost("a read", plan.read(&outputs));
        assert_is_lost("a download", gpu.download(outputs.out.as_ref().unwrap()));
        let expected = Expected::strict(&plain(), &inputs).unwrap();
        assert_passes("a host call", &plain().run(&gpu, &inputs).unwrap(), &expected);
    });
}

#[test]
fn threads_and_encoders_that_are_late_or_dropped_raise_no_alarm() {
    on_dropping_driver(|| {
        let (gpu, inputs) = (plain_gpu(), shape().qkv());
        let (plan, outputs, bound) = prepare(&gpu);
        let mut late = encoder(&gpu);
        bound.record(&mut late);
        let tasks: [&(dyn Fn() + Sync); _] = [
            &|| submit(&gpu, |encoder| (0..3).for_each(|_| bound.record(encoder))),
            &|| bound.record(&mut encoder(&gpu)),
            &|| gpu.submit(&bound).unwrap(),
            &|| drop(gpu.upload(array![1.0f32]).unwrap()),
            &|| drop(plain().run(&gpu, &inputs).unwrap()),
            &|| gpu.check_jobs().unwrap(),
            &|| drop(plan.read(&outputs).unwrap()),
        ];
        thread::scope(|scope| {
            for task in tasks {
                scope.spawn(move || (0..200).for_each(|_| task()));
            }
        });
        gpu.check_jobs().unwrap();
        // Nor have they left signatures over, which would hide a loss.
        dropping("all", || gpu.queue().submit([late.finish()]));
        assert_is_lost("the late encoder", gpu.check_jobs());
    });
}
