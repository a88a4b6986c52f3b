//! Calls on host tensors. Each fails alone, so every case here goes on with the same `Gpu`.

use crate::driver::{assert_is_lost, dropping, on_dropping_driver, plain_gpu, sweep};
use crate::support::inputs::{Shape, plain, weights};
use crate::support::runs::{assert_close, assert_passes};
use attnscope::{
    Attention, Backend, CacheConfig, Cpu, DType, Expected, Gpu, Inputs, Layout, Measure, Output,
    Reference, Result, Stream,
};
use std::cell::Cell;

fn small(tokens: usize) -> Shape {
    Shape::new(tokens, tokens).features(4, 4)
}

fn assert_agrees(found: &Output, expected: &Output) {
    for (name, expected) in expected.iter() {
        assert_close(name, &found.get(name).unwrap(), &expected.to_f32().mapv(f64::from), 1e-4);
    }
}

/// Binds a job that is long enough to have the device timed, and does not run it.
fn submissions(gpu: &Gpu, tokens: usize) -> Result<usize> {
    let x = gpu.zeros(Layout::new(DType::F32, &[1, 1, tokens, 4]))?;
    let inputs = Inputs::new(&x, &x, &x);
    let plan = gpu.plan(&plain(), &inputs)?;
    Ok(plan.bind(&inputs, &plan.allocate_outputs()?)?.submissions().len())
}

const TOKENS_TO_BE_TIMED: usize = 1 << 15;

#[test]
fn every_call_is_an_error_while_all_jobs_are_dropped() {
    on_dropping_driver(|| {
        let (gpu, attn, inputs) = (plain_gpu(), plain(), small(5).qkv());
        let any_kernel = Gpu::from_wgpu(gpu.device().clone(), gpu.queue().clone()).unwrap();
        let part = [attn.partial(&Cpu, &inputs, 0, 5).unwrap()];
        let (cache, rows) = (CacheConfig::new(DType::F32, 1, 4), weights(1, &[3, 5], 1.0));
        let pooled = Measure::PooledWeights { rows: 2, columns: 2 };
        let calls: [(&str, &dyn Fn() -> Result<()>); _] = [
            ("run", &|| attn.run(&gpu, &inputs).map(drop)),
            ("batch", &|| attn.run_batch(&gpu, &[inputs.clone(), inputs.clone()]).map(drop)),
            ("gradients", &|| {
                attn.run(&gpu, &inputs.clone().d_out(inputs.q.clone().unwrap())).map(drop)
            }),
            ("softmax", &|| attn.softmax(&any_kernel, &rows).map(drop)),
            ("row entropy", &|| attnscope::row_entropy(&any_kernel, &rows).map(drop)),
            ("measure", &|| attn.measure(&any_kernel, &inputs, &pooled).map(drop)),
            ("search", &|| attn.solve_temperature(&gpu, &inputs, 1.0).map(drop)),
            ("partial", &|| attn.partial(&gpu, &inputs, 0, 5).map(drop)),
            ("merge", &|| attnscope::merge(&gpu, &part).map(drop)),
            ("finish", &|| attnscope::finish(&gpu, &part).map(drop)),
            ("stream", &|| Stream::new(&gpu, &cache)?.push(&attn, &inputs).map(drop)),
        ];
        // The pool then holds this call's right results, and its ledger.
        attn.run(&gpu, &inputs).unwrap();
        for (name, call) in calls {
            assert_is_lost(name, dropping("all", call).0);
        }
        let expected = Expected::strict(&attn, &inputs).unwrap();
        assert_passes("afterwards", &attn.run(&gpu, &inputs).unwrap(), &expected);
    });
}

#[test]
fn a_lost_trial_is_not_held_against_its_feature() {
    on_dropping_driver(|| {
        let gpu = Gpu::new().unwrap();
        let softmax = || Attention::new().softmax(&gpu, vec![1.0f32, 1.0]);
        assert_is_lost("a first call", dropping("submission 1", softmax).0);
        assert_is_lost("the check", dropping("all", || gpu.check_kernels()).0);
        assert_eq!(gpu.passed_over(), []);
        let output = softmax().unwrap();
        assert!((output.weights().unwrap()[0] - 0.5).abs() < 1e-6);
        assert_eq!(output.passed_over(), []);
    });
}

#[test]
fn no_part_of_a_long_job_or_of_its_timing_is_lost_unnoticed() {
    on_dropping_driver(|| {
        let gpu = plain_gpu();
        // The fifth is the first that holds any work. A rate from it would be kept for good.
        for order in ["all", "submission 5"] {
            assert_is_lost(order, dropping(order, || submissions(&gpu, TOKENS_TO_BE_TIMED)).0);
        }
        submissions(&gpu, TOKENS_TO_BE_TIMED).unwrap();

        let mut tokens = 256;
        while submissions(&gpu, tokens).unwrap() < 3 {
            tokens += tokens / 8;
        }
        let seed = Cell::new(0);
        let submitted = sweep(|| {
            // So that what the last call left in the pool is wrong for this one.
            let inputs = small(tokens).seed(seed.replace(seed.get() + 10)).qkv();
            assert_agrees(&plain().run(&gpu, &inputs)?, &plain().run(&Cpu, &inputs).unwrap());
            Ok(())
        });
        assert!(submitted >= 3, "{submitted} submissions");
    });
}

#[test]
fn a_stream_never_goes_on_from_a_lost_step() {
    on_dropping_driver(|| {
        let (gpu, config) = (plain_gpu(), CacheConfig::new(DType::F32, 1, 4));
        // The second chunk makes the cache grow, and the last follows a reset.
        let chunks = [1, 2, 3, 4].map(|seed| small(40).seed(10 * seed).qkv());
        let feed = |backend: &dyn Backend| {
            let mut stream = Stream::new(backend, &config).unwrap();
            let mut outputs = Vec::from_iter(chunks[..3].iter().map(|x| stream.push(&plain(), x)));
            stream.reset(0).unwrap();
            outputs.push(stream.push(&plain(), &chunks[3]));
            outputs
        };
        let expected = feed(&Reference);
        let submitted = sweep(|| {
            let outputs = feed(&gpu);
            assert!(outputs.is_sorted_by_key(Result::is_err), "a result came after an error");
            for (found, expected) in outputs.into_iter().zip(&expected) {
                assert_agrees(&found?, expected.as_ref().unwrap());
            }
            Ok(())
        });
        assert_eq!(submitted, 5);
    });
}
